/* Hands a kernel's body to Metal or to CUDA. */
#include "backend/mlx/own_kernel.h"

/* Metal passes a scalar by reference, and CUDA by pointer. */
mx::fast::CustomKernelFunction own_kernel(const std::string &name, Names arrays, const Names &scalars,
                                          const Names &outputs, std::string body) {
    if (!on_cuda()) {
        arrays.insert(arrays.end(), scalars.begin(), scalars.end());
        return mx::fast::metal_kernel(name, arrays, outputs, body);
    }
    for (const std::string &scalar : scalars) {
        arrays.push_back(scalar + "_pointer");
        body.insert(0, "const auto " + scalar + " = *" + arrays.back() + ";\n");
    }
    return mx::fast::cuda_kernel(name, arrays, outputs, body,
#include "metal_in_cuda.cuh.inc"
    );
}
