/* Makes MLX's custom kernels from the back end's .metal files. MLX's CUDA build compiles the same text, behind
 * metal_in_cuda.cuh, and so runs the graph that a Mac runs. */
#pragma once

#include "backend/mlx/arrays.h"

using Names = std::vector<std::string>;

inline bool has_own_kernels(const ComputeMode &mode) {
    return mode.fuses && (mx::metal::is_available() || on_cuda());
}

/* The kernel's inputs are `arrays` and then `scalars`, which have no axes. */
mx::fast::CustomKernelFunction own_kernel(const std::string &name, Names arrays, const Names &scalars,
                                          const Names &outputs, std::string body);
