/* The AVX-512 and AMX kernels, compiled through SIMDe for AVX2 so that processors without AVX-512 test them too. */
#include <immintrin.h>

#define __mmask64 __mmask64 /* or SIMDe 0.8 gives Clang a second typedef, of another type */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/shuffle.h>

#include "backend/cpu/kernels.h"
#include "simulated_amx.h"

/* What SIMDe 0.7 lacks. */
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#undef _mm512_cvtph_ps
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi8_epi32
#undef _mm512_i32gather_epi32
#define _mm512_i32gather_epi32(indexes, table, scale) gather_sixteen(indexes, table)
#define _mm512_cvtepi8_epi32 widen_sixteen
#define _mm512_reduce_add_ps reduce_add
#define _mm512_reduce_max_ps reduce_max
#define _mm512_cvtph_ps widen_halves
#define _mm512_cvtepi32_epi8 low_bytes

static float reduce_add(simde__m512 x) {
    float sum = 0;
    for (int i = 0; i < 16; i++) sum += x[i];
    return sum;
}

static float reduce_max(simde__m512 x) {
    float top = x[0];
    for (int i = 1; i < 16; i++) top = MAX(top, x[i]);
    return top;
}

static simde__m512 widen_halves(__m256i halves) {
    return simde__m512_from_private(
        (simde__m512_private){.m256 = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}});
}

static __m128i low_bytes(simde__m512i x) {
    simde__m128i_private bytes;
    for (int i = 0; i < 16; i++) bytes.i8[i] = (int8_t)simde__m512i_to_private(x).i32[i];
    return simde__m128i_from_private(bytes);
}

static __attribute__((noinline)) simde__m512i widen_sixteen(__m128i bytes) {
    simde__m512i_private wide;
    for (int i = 0; i < 16; i++) wide.i32[i] = (int32_t)simde__m128i_to_private(bytes).i8[i];
    return simde__m512i_from_private(wide);
}

static __attribute__((noinline)) simde__m512i gather_sixteen(simde__m512i indexes, const uint32_t *table) {
    simde__m512i_private found = simde__m512i_to_private(indexes);
    for (int i = 0; i < 16; i++) found.u32[i] = table[found.u32[i]];
    return simde__m512i_from_private(found);
}

/* Inlined into every tile, this is slow to compile. */
static __attribute__((noinline)) simde__m512i dot_fours(simde__m512i sums, simde__m512i a, simde__m512i b) {
    return simde_mm512_dpbusd_epi32(sums, a, b);
}
#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 dot_fours

static __attribute__((noinline)) simde__m512i dot_twos(simde__m512i sums, simde__m512i a, simde__m512i b) {
    return simde_mm512_dpwssd_epi32(sums, a, b);
}
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32 dot_twos

#define RIDGE_AMX
#define UNROLLED
#define amx_kernels simulated_amx_kernels
#define avx512_kernels simulated_avx512_kernels
#include "backend/cpu/avx512.c" /* NOLINT(bugprone-suspicious-include) */
