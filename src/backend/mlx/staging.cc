/* Stages weights and constants on their way to a CUDA card. */
#include "backend/mlx/staging.h"

/* A buffer that is freed must not stay in MLX's cache, which would give it to an op for its output. */
array Staging::blank(const mx::Shape &shape, mx::Dtype type) {
    if (!on_cuda()) return uninitialized(shape, type);
    if (!buffers.contains(used) || buffers.at(used).nbytes() < bytes_of(shape, type)) {
        buffers.insert_or_assign(used, uninitialized(shape, type));
        mx::clear_cache();
    }
    return array(mx::allocator::Data(buffers.at(used++).buffer(), /* it is only lent */ nullptr), shape, type);
}

array Staging::upload(const array &filled) {
    if (!on_cuda()) return filled;
    array copy = duplicate(filled);
    copy.eval();
    used = 0;
    return copy;
}

array Staging::floats(const float *values, const mx::Shape &shape, mx::Dtype type) {
    if (!on_cuda()) return array(values, shape, type);
    array x = blank(shape, mx::float32);
    memcpy(x.data<float>(), values, x.nbytes());
    return upload(mx::astype(x, type));
}

void Staging::release() {
    buffers.clear();
    mx::clear_cache();
}
