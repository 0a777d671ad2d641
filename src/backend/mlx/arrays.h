/* What every file of the module starts with: MLX, the back end interface, and small helpers on arrays.
 *
 * MLX's calls only add to a lazy graph; nothing runs until an evaluation. Arrays are immutable handles that share their
 * data. Every failure is an exception, which backend.cc turns into an error. */
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cfloat>
#include <climits>
#include <cstring>
#include <deque>
#include <map>
#include <mlx/backend/metal/metal.h>
#include <mlx/compile.h>
#include <mlx/config.h>
#include <mlx/fast.h>
#include <mlx/memory.h>
#include <mlx/ops.h>
#include <mlx/primitives.h>
#include <mlx/transforms.h>
#include <mlx/version.h>
#include <span>
#include <utility>

/* These come after all of C++'s headers, which have a fail() of their own. */
extern "C" {
#include "backend/patches.h"
#include "backend/step.h"
#include "base/parallel.h"
#include "base/platform.h"
#include "base/private.h"
#include "weights/mlx_layout.h"
}

namespace mx = mlx::core;
using mx::array;
using Arrays = std::vector<array>;
using Spans = std::span<const span>;

constexpr int SIMD_LANES = 32; /* threads in one of Metal's SIMD groups */

inline bool on_gpu() {
    return mx::default_device() == mx::Device::gpu;
}

/* MLX's CUDA build is the test bed for all but Metal itself. Its GPU does not share the host's memory. */
inline bool on_cuda() {
    return on_gpu() && !mx::metal::is_available();
}

/* Returns `n` entries of one axis. It is a view: no data moves, and all of x stays in memory with it. */
inline array cut(const array &x, int axis, int first, int n) {
    mx::Shape start(x.ndim(), 0), stop = x.shape();
    start[axis] = first;
    stop[axis] = first + n;
    return mx::slice(x, start, stop);
}

inline array last_rows(const array &x, int n) {
    return cut(x, 0, x.shape(0) - n, n);
}

/* Returns x in memory of its own, as long as something else holds x's. MLX's copy() would share it. */
inline array duplicate(const array &x) {
    return mx::full(x.shape(), x);
}

/* Turns [rows, heads, 1, dim] into [1, heads, rows, dim], or back. */
inline array swap_rows_and_heads(const array &x) {
    return x.shape(0) == x.shape(2) && x.shape(0) == 1 ? x : mx::swapaxes(x, 0, 2);
}

/* Returns a scalar of x's type. A bare float would widen x. */
inline array like(const array &x, float number) {
    return array(number, x.dtype());
}

inline size_t bytes_of(const mx::Shape &shape, mx::Dtype type) {
    size_t bytes = type.size();
    for (int n : shape) bytes *= n;
    return bytes;
}

/* Returns an array for the host to fill. One that is to last comes from staging.h. */
inline array uninitialized(const mx::Shape &shape, mx::Dtype type) {
    mx::allocator::Data data = mx::allocator::malloc(bytes_of(shape, type));
    if (!data.buffer().ptr()) throw std::bad_alloc();
    return array(std::move(data), shape, type);
}

/* Waits for an array, whose elements must be contiguous, and returns its data. On CUDA its whole buffer leaves the
 * card's memory for good. */
template <class T>
T *on_host(array &x) {
    x.eval();
    return x.data<T>();
}

/* Returns numbers from -2 to 2. */
inline array random_array(const mx::Shape &shape, mx::Dtype type, uint64_t key) {
    std::vector<float> values(bytes_of(shape, mx::uint8));
    for (size_t i = 0; i < values.size(); i++) values[i] = 4 * random_uniform(key, i) - 2;
    return array(values.begin(), shape, type);
}

/* Returns the largest error in any row, as a part of that row's largest element. A NaN counts as infinity. */
inline double relative_error(const array &got, const array &wanted) {
    const array errors = mx::max(mx::abs(got - wanted), -1) / mx::max(mx::abs(wanted), -1);
    return mx::max(mx::where(mx::isnan(errors), array(INFINITY), mx::astype(errors, mx::float32))).item<float>();
}

/* A chain of elementwise ops, which MLX can compile into one kernel. */
using Formula = Arrays (*)(const Arrays &);

/* How a program is computed. */
struct ComputeMode {
    mx::Dtype type; /* of all values, and of KV that is not quantized: bfloat16 or float32 */
    bool fuses;     /* formulas are compiled, and on a GPU the back end has kernels of its own */
    bool exact;     /* no weight is rounded again, whatever memory that takes */

    array apply(Formula formula, const Arrays &inputs) const {
        return (fuses ? mx::compile(formula, /* for any shape */ true)(inputs) : formula(inputs))[0];
    }
};

inline Arrays silu(const Arrays &x) {
    return {x[0] * mx::sigmoid(x[0])};
}

inline Arrays silu_times(const Arrays &x) {
    return {silu(x)[0] * x[1]};
}

inline Arrays sigmoid_times(const Arrays &x) {
    return {mx::sigmoid(x[0]) * x[1]};
}
