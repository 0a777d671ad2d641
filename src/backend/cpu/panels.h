/* Weights as the kernels read them: the same bytes as the matrix's layout, with the rows interleaved in panels so that
 * each lane of a vector is one output. A panel is two vectors high and is read once, from front to back:
 *
 *     floats   for each column, a half for each row
 *     codes    for each group, a scale for each row, then a bias for each row; then for each four columns:
 *                  8 bits   those four codes of each row
 *                  4 bits   those of the first vector's rows in the low nibbles, and the second's in the high ones
 *
 * f16 halves are in row order. bf16 halves alternate between the two vectors, so a shift or a mask widens them. */
#pragma once

#include "weights/matrix.h"

struct panels {
    struct layout layout;
    int rows, cols;
    int height;  /* rows in a panel; the last is filled up with zeros */
    size_t step; /* bytes in a panel */
    char *data;
};

/* For the rows of `parts` one after another, without data yet. */
struct panels panels_shape(const struct matrix *const *parts, int n_parts, int height);

static inline size_t panels_bytes(const struct panels *p) {
    return p->step * DIV_UP(p->rows, p->height);
}

void panels_fill(const struct panels *p, const struct matrix *const *parts, int threads);
void panels_row(const struct panels *p, int row, float *out);
