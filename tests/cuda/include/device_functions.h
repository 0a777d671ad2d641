/* CUDA's keywords, vector types and intrinsics, for the simulated GPU. */
#pragma once

#include <algorithm>
#include <climits>
#include <cstring>
#include <math.h>
#include <type_traits>
#include <utility>

#include "../simulator.h"

#define __CUDA_ARCH__ 860
#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(n) alignas(n)

#define VECTOR_TYPES(name, T)                                                                                          \
    struct name##1 {                                                                                                   \
        T x;                                                                                                           \
    };                                                                                                                 \
    struct alignas(2 * sizeof(T)) name##2 {                                                                            \
        T x, y;                                                                                                        \
    };                                                                                                                 \
    struct name##3 {                                                                                                   \
        T x, y, z;                                                                                                     \
    };                                                                                                                 \
    struct alignas(4 * sizeof(T)) name##4 {                                                                            \
        T x, y, z, w;                                                                                                  \
    };
VECTOR_TYPES(float, float)
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)

template <class To, class From>
To bits_as(From from) {
    static_assert(sizeof(To) <= sizeof from);
    To to;
    memcpy((void *)&to, &from, sizeof to);
    return to;
}

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
    if constexpr (std::is_floating_point_v<decltype(a + b)>) return fmin(a, b);
    else return std::min<std::common_type_t<A, B>>(a, b);
}

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
    if constexpr (std::is_floating_point_v<decltype(a + b)>) return fmax(a, b);
    else return std::max<std::common_type_t<A, B>>(a, b);
}

template <class T>
T __ldg(const T *p) {
    return *p;
}
template <class T>
T __ldca(const T *p) {
    return *p;
}
template <class T>
T __ldcg(const T *p) {
    return *p;
}
template <class T, class U>
T atomicAdd(T *p, U x) {
    return std::exchange(*p, *p + x);
}
template <class T, class U>
T atomicOr(T *p, U x) {
    return std::exchange(*p, *p | x);
}

#define __expf expf /* glibc declares this name */
inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}
inline float __fdividef(float a, float b) {
    return a / b;
}
inline float __fmul_rn(float a, float b) {
    return a * b;
}
inline int __float2int_rn(float x) {
    return isnan(x) ? 0 : (int)std::clamp<double>(rintf(x), INT_MIN, INT_MAX);
}
inline unsigned __float_as_uint(float x) {
    return bits_as<unsigned>(x);
}
inline float __uint_as_float(unsigned x) {
    return bits_as<float>(x);
}
inline float __int_as_float(int x) {
    return bits_as<float>(x);
}
inline int __popc(unsigned x) {
    return __builtin_popcount(x);
}
inline int __popcll(unsigned long long x) {
    return __builtin_popcountll(x);
}
inline unsigned __umulhi(unsigned a, unsigned b) {
    return (uint64_t)a * b >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) {
    return ((uint64_t)high << 32 | low) >> n % 32;
}
inline void __nanosleep(unsigned) {}

inline int __dp4a(int a, int b, int c) {
    for (int i = 0; i < 32; i += 8) c += (int8_t)(a >> i) * (int8_t)(b >> i);
    return c;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}

/* The collectives take every lane, which is the only mask that the back end uses. */
template <class T>
T __shfl_sync(unsigned, T x, int lane, int width = 32) {
    return bits_as<T>(simulator::exchange(&x, sizeof x)[threadIdx.x % 32 / width * width + (lane & (width - 1))]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int bits) {
    return __shfl_sync(mask, x, threadIdx.x ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T x, unsigned distance) {
    return __shfl_sync(mask, x, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const unsigned word = vote;
    return simulator::exchange(&word, sizeof word, simulator::combine_ballot)->words[0];
}

inline unsigned __reduce_max_sync(unsigned, unsigned x) {
    return simulator::exchange(&x, sizeof x, simulator::combine_max)->words[0];
}

inline bool __any_sync(unsigned mask, bool vote) {
    return __ballot_sync(mask, vote);
}
inline void __syncwarp() {
    __shfl_sync(~0u, 0, 0);
}
inline void __syncthreads() {
    simulator::barrier_wait(0, 0);
}
inline int __syncthreads_count(bool vote) {
    return simulator::barrier_wait(0, 0, vote);
}
