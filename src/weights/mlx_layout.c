/* Chooses a matrix's layout on MLX, and writes its rows in it: by copying, by rounding its scales, or by
 * round-to-nearest requantization. */
#include "weights/mlx_layout.h"

#include <stdlib.h>

#include "weights/unpacked_row.h"

enum { LEAST_GROUP = 32, REQUANTIZED_GROUP = 64 };

/* Returns the stored layout if that is one of MLX's and can be read as it is, and otherwise the run-time one. */
static struct layout source_of(const struct matrix *m) {
    bool keeps_floats = m->stored.coding != CODING_AFFINE && m->layout.coding == m->stored.coding &&
                        (m->stored.floats == DTYPE_E4M3 || !m->packing.tiles.values);
    return layout_mlx_mode(m->stored) && (matrix_is_plain(m) || keeps_floats) ? m->stored : m->layout;
}

/* Tells whether MLX's affine codes hold the layout's. Most codebooks need 8 bits for that, which requantizing beats. */
static bool keeps_codes(struct layout from, bool exact) {
    struct layout affine = layout_as_affine(from);
    return affine.coding == CODING_AFFINE && affine.group >= LEAST_GROUP && (exact || affine.bits <= from.bits + 1);
}

/* Two more bits add a sixteenth to the variance of the error that the file's own quantization has made. */
static int requantized_bits(struct layout from) {
    return from.bits <= 3 ? 5 : from.bits == 4 ? 6 : 8;
}

/* IQ4's steps are finest where most weights lie, so even steps need its own groups to be as much finer. */
static int requantized_group(struct layout from, int cols) {
    return from.coding == CODING_IQ4 || cols % REQUANTIZED_GROUP ? LEAST_GROUP : REQUANTIZED_GROUP;
}

struct mlx_conversion mlx_conversion_for(const struct matrix *const *matrices, int n, enum dtype floats, bool exact) {
    struct layout from = source_of(matrices[0]);
    for (int i = 1; i < n; i++)
        if (!layout_equal(source_of(matrices[i]), from)) from = matrices[0]->layout;
    int cols = matrices[0]->cols;
    struct layout to = {8 * dtype_bytes(floats), 0, floats};
    if (keeps_codes(from, exact))
        to = (struct layout){layout_as_affine(from).bits, from.group, exact ? DTYPE_F32 : DTYPE_BF16};
    else if (cols % LEAST_GROUP == 0 && layout_mlx_mode(from)) to = from;
    else if (cols % LEAST_GROUP == 0 && from.group && !exact)
        to = (struct layout){requantized_bits(from), requantized_group(from, cols), DTYPE_BF16};
    return (struct mlx_conversion){from, to};
}

bool mlx_requantizes(struct mlx_conversion c) {
    return c.to.group && c.to.coding == CODING_AFFINE && !keeps_codes(c.from, c.to.floats == DTYPE_F32);
}

static void read_in(const struct matrix *m, struct layout layout, int first, int n, struct plain_rows out) {
    struct matrix in_layout = *m;
    in_layout.layout = layout;
    matrix_read(&in_layout, first, n, out);
}

/* A power of two in bf16 has E8M0's byte as its exponent. */
static void read_exponents(const struct matrix *m, int first, int n, struct plain_rows out) {
    size_t groups = (size_t)n * m->cols / m->layout.group;
    uint16_t *scales = allocate(groups, sizeof *scales);
    matrix_read(m, first, n, (struct plain_rows){out.data, scales});
    for (size_t i = 0; i < groups; i++) ((uint8_t *)out.scales)[i] = (uint8_t)(scales[i] >> 7);
    free(scales);
}

/* Keeps the codes. The bias makes up for the rounding of the scale at the middle code, where most weights lie. */
static void read_codes(const struct matrix *m, struct mlx_conversion c, int first, int n, struct plain_rows out) {
    size_t groups = (size_t)n * m->cols / c.to.group;
    float *scales = allocate(2 * groups, sizeof *scales), *biases = scales + groups;
    struct layout affine = layout_as_affine(c.from);
    if (!layout_equal(affine, c.from)) affine.floats = DTYPE_F32; /* holds d times a scale exactly */
    read_in(m, affine, first, n, (struct plain_rows){out.data, scales, biases});
    for (size_t i = 0; i < groups; i++) {
        float scale = dtype_read(affine.floats, scales, i), bias = dtype_read(affine.floats, biases, i);
        if (c.to.floats == DTYPE_F32) {
            ((float *)out.scales)[i] = scale;
            ((float *)out.biases)[i] = bias;
            continue;
        }
        uint16_t rounded = ((uint16_t *)out.scales)[i] = bf16_narrow(scale);
        ((uint16_t *)out.biases)[i] = bf16_narrow(bias + (scale - bf16_widen(rounded)) * (float)(1 << (c.to.bits - 1)));
    }
    free(scales);
}

static void write_values(const float *values, int n, struct layout to, struct plain_rows out) {
    if (to.group) {
        struct unpacked_row row;
        row_quantize(&row, to, values, n);
        row_pack(&row, to, out);
    } else if (to.floats == DTYPE_F32) {
        memcpy(out.data, values, sizeof(float) * n);
    } else {
        floats_write(to.floats, values, n, out.data);
    }
}

static void read_values(const struct matrix *m, struct layout to, int first, int n, struct plain_rows out) {
    float *values = allocate(m->cols, sizeof *values);
    for (int row = 0; row < n; row++) {
        matrix_row(m, first + row, values);
        for (int col = 0; col < m->cols; col += UNPACKED_COLS)
            write_values(values + col, MIN(UNPACKED_COLS, m->cols - col), to,
                         layout_skip(to, out, (size_t)row * m->cols + col));
    }
    free(values);
    matrix_evict(m, first, n);
}

void mlx_read(const struct matrix *m, struct mlx_conversion c, int first, int n, struct plain_rows out) {
    if (c.to.floats == DTYPE_E8M0 && !matrix_is_plain(m)) read_exponents(m, first, n, out);
    else if (layout_equal(c.from, c.to)) read_in(m, c.to, first, n, out);
    else if (c.to.group && !mlx_requantizes(c)) read_codes(m, c, first, n, out);
    else read_values(m, c.to, first, n, out);
}
