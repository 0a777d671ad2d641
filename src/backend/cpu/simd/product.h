/* Products with one panel of weights (panels.h). A lane is an output, so there are no sums across lanes, and each
 * output adds its columns in order whatever the size of the tile that it is in: decode and prefill agree to the bit.
 * The tiles are inlined with constant sizes, which turns their small arrays into registers. */
#pragma once

#include "backend/cpu/simd/vector.h"

enum { PREFETCH_BYTES = 2048, SLICE_COLS = 16384 / PANEL, UNPACK_ROWS = 3 * CODE_TILE };

INLINE struct sums skip(struct sums sums, int rows) {
    return (struct sums){sums.at + rows * sums.stride, sums.stride};
}

/* A tile is two vectors for each row. */
INLINE void load_tile(floats *tile, struct sums sums, int rows) {
    UNROLLED for (int i = 0; i < 2 * rows; i++) tile[i] = load(skip(sums, i / 2).at + i % 2 * LANES);
}

INLINE void store_tile(struct sums sums, const floats *tile, int rows) {
    UNROLLED for (int i = 0; i < 2 * rows; i++) store(skip(sums, i / 2).at + i % 2 * LANES, tile[i]);
}

INLINE void float_tile(enum dtype type, const char *panel, int cols, const float *x, size_t x_stride, int rows,
                       struct sums sums) {
    floats tile[2 * FLOAT_TILE];
    load_tile(tile, sums, rows);
    _Pragma("GCC unroll 2") for (int col = 0; col < cols; col++, panel += 2 * PANEL) {
        floats weights[2];
        __builtin_prefetch(panel + PREFETCH_BYTES);
        widen_panel(type, panel, weights);
        UNROLLED for (int row = 0; row < rows; row++) {
            floats input = splat(x[row * x_stride + col]);
            tile[2 * row] = fused(weights[0], input, tile[2 * row]);
            tile[2 * row + 1] = fused(weights[1], input, tile[2 * row + 1]);
        }
    }
    store_tile(sums, tile, rows);
}

INLINE void float_tiles(enum dtype type, const char *panel, int cols, const float *x, size_t x_stride, int rows,
                        struct sums sums) {
    static const int sizes[] = {FLOAT_TILE, 4, 3, 2, 1};
    UNROLLED for (int i = 0; i < COUNT(sizes); i++) {
        for (int n = sizes[i]; rows >= n; rows -= n, x += n * x_stride, sums = skip(sums, n))
            float_tile(type, panel, cols, x, x_stride, n, sums);
    }
}

static void multiply_floats(enum dtype type, const void *panel, int cols, const float *x, size_t x_stride, int rows,
                            struct sums sums) {
    if (type == DTYPE_F16) float_tiles(DTYPE_F16, panel, cols, x, x_stride, rows, sums);
    else float_tiles(DTYPE_BF16, panel, cols, x, x_stride, rows, sums);
}

enum codes {
    NIBBLES,  /* a 4-bit panel */
    UNPACKED, /* 4-bit codes laid out as an 8-bit panel */
    BYTES,    /* an 8-bit panel */
};

enum { FACTOR_BYTES = 2 * 2 * PANEL }; /* a group's scales and biases */

/* Four columns of every row. Returns where the next four are. */
INLINE const char *load_codes(enum codes form, const char *at, words out[2]) {
    words first = (words)load(at);
    out[0] = form == NIBBLES ? first & 0x0f0f0f0f : first;
    out[1] = form == NIBBLES ? first >> 4 & 0x0f0f0f0f : (words)load(at + sizeof first);
    return at + (form == NIBBLES ? 1 : 2) * sizeof first;
}

/* The integer sums over one block of columns. Returns where the next block's codes are. */
INLINE const char *dot_block(enum codes form, const char *at, const struct block *x, size_t stride, int rows,
                             ints dots[][2]) {
    UNROLLED for (int row = 0; row < rows; row++) dots[row][0] = dots[row][1] = (ints){0};
    UNROLLED for (int col = 0; col < BLOCK; col += 4) {
        words codes[2];
        if (form != UNPACKED && col * PANEL / (form == NIBBLES ? 2 : 1) % CACHE_LINE == 0)
            __builtin_prefetch(at + PREFETCH_BYTES);
        at = load_codes(form, at, codes);
        UNROLLED for (int row = 0; row < rows; row++) {
            uint32_t four;
            memcpy(&four, x[row * stride].codes + col, sizeof four);
            UNROLLED for (int i = 0; i < 2; i++) {
                if (form == BYTES) dots[row][i] = dot_bytes(dots[row][i], codes[i], four + (words){0});
                else dots[row][i] = dot_nibbles(dots[row][i], codes[i], four + (words){0});
            }
        }
    }
    return at;
}

/* A group adds scale * x.scale * (codes . x.codes) for each of its blocks, and then bias * x.sum. */
INLINE void code_tile(enum codes form, struct layout layout, const char *at, int cols, const struct block *x,
                      size_t stride, int rows, struct sums sums) {
    floats tile[2 * CODE_TILE];
    load_tile(tile, sums, rows);
    const char *factors = at;
    for (int col = 0; col < cols; col += BLOCK, x++) {
        if (!(col & (layout.group - 1))) {
            if (form != UNPACKED) __builtin_prefetch(at + PREFETCH_BYTES);
            factors = at;
            at += FACTOR_BYTES;
        }
        ints dots[CODE_TILE][2];
        floats scales[2], biases[2];
        at = dot_block(form, at, x, stride, rows, dots);
        widen_panel(layout.floats, factors, scales);
        UNROLLED for (int i = 0; i < 2 * rows; i++) {
            ints dot = form == BYTES ? dots[i / 2][i % 2] : nibble_total(dots[i / 2][i % 2]);
            tile[i] = fused(__builtin_convertvector(dot, floats), scales[i % 2] * x[i / 2 * stride].scale, tile[i]);
        }
        if ((col + BLOCK) & (layout.group - 1)) continue;
        widen_panel(layout.floats, factors + FACTOR_BYTES / 2, biases);
        for (int i = 0; form == BYTES && BYTE_ZERO && i < 2; i++) biases[i] += scales[i] * (float)BYTE_ZERO;
        UNROLLED for (int i = 0; i < 2 * rows; i++) tile[i] =
            fused(biases[i % 2], splat(x[i / 2 * stride].sum), tile[i]);
    }
    store_tile(sums, tile, rows);
}

INLINE void code_tiles(enum codes form, struct layout layout, const char *at, int cols, const struct block *x,
                       size_t stride, int rows, struct sums sums) {
    UNROLLED for (int n = CODE_TILE; n; n /= 2) {
        for (; rows >= n; rows -= n, x += n * stride, sums = skip(sums, n))
            code_tile(form, layout, at, cols, x, stride, n, sums);
    }
}

static const char *unpack(const char *at, int cols, int group, char *out) {
    for (; cols; cols -= group) {
        memcpy(out, at, FACTOR_BYTES);
        at += FACTOR_BYTES, out += FACTOR_BYTES;
        for (int col = 0; col < group; col += 4, out += 4 * PANEL) {
            words codes[2];
            at = load_codes(NIBBLES, at, codes);
            store(out, (floats)codes[0]);
            store(out + sizeof *codes, (floats)codes[1]);
        }
    }
    return at;
}

/* For many rows, a whole number of tiles: unpacks a slice of the panel once, and has the next slice fetched meanwhile.
 */
static void multiply_unpacking(struct layout layout, const char *at, int cols, const struct block *x, int rows,
                               struct sums sums) {
    _Alignas(CACHE_LINE) char slice[SLICE_COLS / BLOCK * (FACTOR_BYTES + BLOCK * PANEL)];
    size_t stride = cols / BLOCK;
    for (int col = 0; col < cols; col += SLICE_COLS, x += SLICE_COLS / BLOCK) {
        int n = MIN(SLICE_COLS, cols - col);
        const char *next = unpack(at, n, layout.group, slice), *ahead = next;
        int lines = DIV_UP((int)(next - at) / CACHE_LINE, rows / CODE_TILE);
        for (int row = 0; row < rows; row += CODE_TILE) {
            for (int i = 0; i < lines; i++, ahead += CACHE_LINE) __builtin_prefetch(ahead, 0, 2);
            code_tile(UNPACKED, layout, slice, n, x + row * stride, stride, CODE_TILE, skip(sums, row));
        }
        at = next;
    }
}

INLINE void add_outliers(enum codes form, struct layout layout, const char *panel, const struct outliers *x,
                         struct sums sums) {
    size_t column_bytes = form == BYTES ? PANEL : LANES;
    floats tile[2];
    load_tile(tile, sums, 1);
    for (int i = 0; i < x->n; i++) {
        size_t col = x->cols[i], group = col >> __builtin_ctz(layout.group), within = col & (layout.group - 1);
        const char *factors = panel + group * (FACTOR_BYTES + layout.group * column_bytes);
        floats scales[2], biases[2];
        words codes[2];
        widen_panel(layout.floats, factors, scales);
        widen_panel(layout.floats, factors + FACTOR_BYTES / 2, biases);
        load_codes(form, factors + FACTOR_BYTES + within / 4 * 4 * column_bytes, codes);
        UNROLLED for (int j = 0; j < 2; j++) {
            floats code = __builtin_convertvector((ints)(codes[j] >> (int)(col % 4 * 8) & 255), floats);
            tile[j] = fused(fused(scales[j], code, biases[j]), splat(x->values[i]), tile[j]);
        }
    }
    store_tile(sums, tile, 1);
}

INLINE void multiply_form(enum codes form, struct layout layout, const void *panel, int cols, struct quantized x,
                          int rows, struct sums sums) {
    size_t stride = cols / BLOCK;
    int many = form == NIBBLES && rows >= UNPACK_ROWS ? rows - rows % CODE_TILE : 0;
    if (many) multiply_unpacking(layout, panel, cols, x.blocks, many, sums);
    code_tiles(form, layout, panel, cols, x.blocks + many * stride, stride, rows - many, skip(sums, many));
    for (int row = 0; row < rows; row++) add_outliers(form, layout, panel, &x.outliers[row], skip(sums, row));
}

static void multiply_codes(struct layout layout, const void *panel, int cols, struct quantized x, int rows,
                           struct sums sums) {
    if (layout.bits == 8) multiply_form(BYTES, layout, panel, cols, x, rows, sums);
    else multiply_form(NIBBLES, layout, panel, cols, x, rows, sums);
}
