/* The weights of --random-weights, as pure functions that a GPU can evaluate too. Their mean is near 0 and their
 * deviation near 1/sqrt(cols), so activations keep their size through any number of layers. */
#pragma once

#include <math.h>

#include "base/random.h"
#include "weights/matrix.h"

/* Uniform weights on (-range, range) have the deviation wanted. */
PORTABLE float random_range(const struct matrix *m) {
    return sqrtf(3.0f / (float)m->cols);
}

/* 16-bit word `index` of the whole matrix's plain data: four 4-bit codes, two 8-bit codes or one float. */
PORTABLE uint16_t random_data(const struct matrix *m, size_t index) {
    if (m->layout.group) return (uint16_t)(random_bits(m->seed, index / 4) >> 16 * (index % 4));
    return dtype_narrow(m->layout.floats, (2 * random_uniform(m->seed, index) - 1) * random_range(m));
}

/* Scale and bias of group `index` of the whole matrix. Half the scales are negative, as in MLX's files. */
PORTABLE void random_factors(const struct matrix *m, size_t index, uint16_t *scale, uint16_t *bias) {
    float u = random_uniform(~m->seed, index);
    float edge = (u < 0.5f ? -0.75f - u : 0.25f + u) * random_range(m);
    *scale = dtype_narrow(m->layout.floats, -2 * edge / (float)((1 << m->layout.bits) - 1));
    *bias = dtype_narrow(m->layout.floats, edge);
}
