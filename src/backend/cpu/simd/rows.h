/* The SIMD kernels other than matmuls: reductions, softmax's exponentials, gates, the short convolution and DeltaNet's
 * recurrence. They take arrays of any length, and `out` may be one of the inputs. */
#pragma once

#include "backend/cpu/simd/vector.h"

enum { CHAINS = 4 };                     /* independent running results, to cover an instruction's latency */
enum { STATE_AHEAD = 12 * STATE_BLOCK }; /* in decode the state comes from memory */

static float dot(const float *a, const float *b, int n) {
    floats sums[CHAINS] = {0};
    for (; n >= CHAINS * LANES; n -= CHAINS * LANES)
        UNROLLED for (int i = 0; i < CHAINS; i++, a += LANES, b += LANES) sums[i] = fused(load(a), load(b), sums[i]);
    floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (int i = 0; i < n; i += LANES) sum = fused(load_some(a + i, n - i, 0), load_some(b + i, n - i, 0), sum);
    return lane_sum(sum);
}

static float largest(const float *x, int n) {
    floats top = splat(-INFINITY), tops[CHAINS] = {top, top, top, top};
    for (; n >= CHAINS * LANES; n -= CHAINS * LANES)
        UNROLLED for (int i = 0; i < CHAINS; i++, x += LANES) tops[i] = larger(load(x), tops[i]);
    top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    for (int i = 0; i < n; i += LANES) top = larger(load_some(x + i, n - i, -INFINITY), top);
    return lane_max(top);
}

static float exponentials(float *out, const float *x, float top, float by, int n) {
    floats sum = {0};
    for (int i = 0; i < n; i += LANES) {
        floats e = exponential((load_some(x + i, n - i, -INFINITY) - top) * by);
        store_some(out + i, n - i, e);
        sum += e;
    }
    return lane_sum(sum);
}

static void gate(float *out, const float *x, const float *gates, int n) {
    for (int i = 0; i < n; i += LANES)
        store_some(out + i, n - i, times_sigmoid(load_some(x + i, n - i, 0), load_some(gates + i, n - i, 0)));
}

static void swiglu(float *out, const float *x, const float *gates, int n) {
    for (int i = 0; i < n; i += LANES) {
        floats g = load_some(gates + i, n - i, 0);
        store_some(out + i, n - i, load_some(x + i, n - i, 0) * times_sigmoid(g, g));
    }
}

static void convolve(float *out, const float *const inputs[CONV_TAPS], const float *taps, size_t stride, int n) {
    for (int i = 0; i < n; i += LANES) {
        floats sum = {0};
        UNROLLED for (int t = 0; t < CONV_TAPS; t++) sum =
            fused(load_some(taps + t * stride + i, n - i, 0), load_some(inputs[t] + i, n - i, 0), sum);
        store_some(out + i, n - i, times_sigmoid(sum, sum));
    }
}

static void recur(float *to, const float *from, int key_dim, struct state_update update, const float *key,
                  const float *query, float out[2][STATE_BLOCK]) {
    floats by_key[STATE_BLOCK / LANES] = {0}, by_query[STATE_BLOCK / LANES] = {0};
    floats change[STATE_BLOCK / LANES];
    UNROLLED for (int i = 0; i < STATE_BLOCK / LANES; i++) change[i] = load(update.change + i * LANES);
    for (int row = 0; row < key_dim; row++, from += STATE_BLOCK, to += STATE_BLOCK) {
        floats old_key = splat(update.key[row]), k = splat(key[row]), q = splat(query[row]);
        UNROLLED for (int i = 0; i < STATE_BLOCK / LANES; i++) {
            if (i * sizeof k % CACHE_LINE == 0) __builtin_prefetch(from + i * LANES + STATE_AHEAD);
            floats s = fused(old_key, LANES > 8 ? change[i] : load(update.change + i * LANES),
                             load(from + i * LANES) * update.decay);
            store(to + i * LANES, s);
            by_key[i] = fused(s, k, by_key[i]);
            by_query[i] = fused(s, q, by_query[i]);
        }
    }
    UNROLLED for (int i = 0; i < STATE_BLOCK / LANES; i++) {
        store(out[0] + i * LANES, by_key[i]);
        store(out[1] + i * LANES, by_query[i]);
    }
}
