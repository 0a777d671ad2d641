/* As much of Metal as the back end's kernels use, in CUDA, for MLX to put before their bodies. A SIMD group is a warp.
 * Matrices are multiplied with shuffles, in float32. */
typedef unsigned short ushort;

namespace metal {
enum class mem_flags { mem_threadgroup };

template <class T, int N>
struct alignas(N * sizeof(T)) vec {
    T elements[N];
    T operator[](int i) const { return elements[i]; }
};

template <class T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
    T own[2];
    simdgroup_matrix() = default;
    explicit simdgroup_matrix(T zero) : own{zero, zero} {}
    auto &thread_elements() { return own; }
};

/* clang-format off */
inline float exp(float x) { return expf(x); }
inline float log(float x) { return logf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline int min(int a, int b) { return a < b ? a : b; }
namespace fast { inline float exp(float x) { return __expf(x); } }
/* clang-format on */
} // namespace metal

inline float simd_shuffle(float value, int lane) {
    return __shfl_sync(~0u, value, lane);
}

inline float simd_shuffle_xor(float value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}

inline float simd_sum(float value) {
    for (int mask = 16; mask; mask /= 2) value += simd_shuffle_xor(value, mask);
    return value;
}

/* With b0 to b4 the bits of its number, a lane holds row 4 b4 + 2 b2 + b1 of a matrix, and two columns from 4 b3 + 2
 * b0. */
constexpr int lane_of(int row, int column) {
    return (row & 4) << 2 | (column & 4) << 1 | (row & 3) << 1 | (column & 2) >> 1;
}

using Matrix = metal::simdgroup_matrix<float, 8, 8>;

__forceinline__ void simdgroup_multiply_accumulate(Matrix &out, Matrix a, Matrix b, Matrix c) {
    const int of_row = threadIdx.x & lane_of(7, 0), of_column = threadIdx.x & lane_of(0, 7);
#pragma unroll
    for (int k = 0; k < 8; k++) {
        const float left = simd_shuffle(a.own[k % 2], of_row | lane_of(0, k));
        for (int i = 0; i < 2; i++) c.own[i] += left * simd_shuffle(b.own[i], lane_of(k, 0) | of_column);
    }
    out = c;
}

inline void threadgroup_barrier(metal::mem_flags) {
    __syncthreads();
}

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define threadgroup_position_in_grid blockIdx
#define simdgroup_index_in_threadgroup __shfl_sync(~0u, threadIdx.x / 32, 0) /* so that it is known to be uniform */
#define thread_index_in_simdgroup (threadIdx.x % 32)
#define threadgroup __shared__
#define device
