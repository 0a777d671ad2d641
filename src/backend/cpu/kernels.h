/* The inner loops, in one set for each family of processors. All sets are compiled from the same source, in simd/.
 * Within a set, a row's result has the same bits however many other rows share the call. */
#pragma once

#include "backend/program.h"
#include "base/error.h"

enum { BLOCK = 32, MAX_PANEL = 32, STRIP = 32 };

/* Activations for a product with 4- or 8-bit weights: x = scale * code. */
struct block {
    int8_t codes[BLOCK];
    float scale;
    float sum; /* of x as rounded, from the start of the weights' group to the end of this block */
};

/* One row's change to a strip of DeltaNet state: S = decay * S + key change'. */
struct state_update {
    float decay;
    const float *key;    /* [key_dim] */
    const float *change; /* [STRIP] */
};

struct kernels {
    const char *name;
    int panel; /* rows of weights that are interleaved (panels.h): two vectors' worth, up to MAX_PANEL */

    /* sums[rows, panel] += x[rows, cols] times one panel. Strides are in floats. */
    void (*multiply_floats)(enum dtype type, const void *panel, int cols, const float *x, size_t x_stride, int rows,
                            float *sums, size_t sums_stride);
    void (*multiply_codes)(struct layout layout, const void *panel, int cols, const struct block *x, int rows,
                           float *sums);
    void (*quantize)(struct block *out, const float *x, int n, int group);

    float (*dot)(const float *a, const float *b, int n);
    float (*largest)(const float *x, int n); /* skips NaNs; -inf if none is left */
    float (*exponentials)(float *out, const float *x, float top, float by, int n); /* exp((x - top) * by); their sum */
    void (*gate)(float *out, const float *x, const float *gates, int n);           /* x * sigmoid(gates) */
    void (*swiglu)(float *out, const float *x, const float *gates, int n);         /* x * silu(gates) */

    /* out = silu(the sum over t of taps[t * stride + i] * inputs[t][i]) */
    void (*convolve)(float *out, const float *const inputs[CONV_TAPS], const float *taps, size_t stride, int n);

    /* One pass over a strip of state, [key_dim, STRIP]: to = from with the update made; then out[0] = to' key and
     * out[1] = to' query. */
    void (*recur)(float *to, const float *from, int key_dim, struct state_update update, const float *key,
                  const float *query, float out[2][STRIP]);
};

extern const struct kernels portable_kernels, avx2_kernels, avx512_kernels;

/* The set of that name, or for NULL the best that this processor runs. */
const struct kernels *kernels_choose(const char *name, struct error *err);
