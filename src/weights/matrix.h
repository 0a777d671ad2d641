/* A weight matrix [rows = outputs, cols = inputs]: where it is stored, and the layout in which it runs.
 * Back ends see files only through matrix_read(), so a new file format costs no kernel. */
#pragma once

#include "base/half.h"

enum dtype { DTYPE_BF16, DTYPE_F16, DTYPE_F32 };

/* 4 or 8 bits: weight = scale * code + bias, with an unsigned code and a scale and bias for each group of columns.
 * 16 bits, or 32 in a file: plain floats. */
struct layout {
    int bits;
    int group;         /* columns to a scale, a divisor of cols; 0 for plain floats. At run time 32 or 64 */
    enum dtype floats; /* of the scales and biases, or of the plain floats. At run time never F32 */
};

/* Rows one after another with no padding, as MLX stores them. Nothing need be aligned. */
struct plain_rows {
    void *data;            /* [rows, cols * bits / 8] bytes; of two 4-bit codes the first is the low nibble */
    void *scales, *biases; /* [rows, cols / group] floats; unused for plain floats */
};

enum matrix_source {
    MATRIX_MEMORY, /* `at` is ordinary memory */
    MATRIX_FILE,   /* `at` lies in a mapped file */
    MATRIX_RANDOM, /* computed from `seed` by random_matrix.h, directly in `layout` */
};

struct matrix {
    int rows, cols;
    struct layout layout; /* as run. Fewer bits than `stored` quantizes, which needs stored floats */
    enum matrix_source source;
    struct layout stored;
    struct plain_rows at; /* never written */
    uint64_t seed;
};

/* What --quant gives: 4 or 8 bits in groups of 64, or bf16 for 16. */
struct layout layout_default(int bits);

/* The run-time layout that keeps what is stored. Groups of 128 repeat their factors, and F32 becomes F16. */
struct layout layout_for(struct layout stored);

/* A run-time layout that holds the values of both. */
struct layout layout_widest(struct layout a, struct layout b);

bool layout_equal(struct layout a, struct layout b);

/* The size of `n` weights with their factors. */
size_t layout_bytes(struct layout layout, size_t n);

float dtype_read(enum dtype type, const void *floats, size_t index);

PORTABLE uint16_t dtype_narrow(enum dtype type, float value) {
    return type == DTYPE_F16 ? f16_narrow(value) : bf16_narrow(value);
}

/* Writes rows [first, first + n) in m->layout, then lets a file's pages for them leave resident memory: read a few
 * hundred kilobytes or more at a time. Any thread may call it. */
void matrix_read(const struct matrix *m, int first, int n, struct plain_rows out);

/* The values of one row: those stored, exactly, unless the matrix is quantized while loading. */
void matrix_row(const struct matrix *m, int row, float *out);
