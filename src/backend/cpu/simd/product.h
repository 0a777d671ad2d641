/* Products with a bundle of panels (panels.h). A lane is an output, so there are no sums across lanes, and each output
 * adds its columns in order whatever the shape of the tile that it is in: decode and prefill agree to the bit.
 * Tiles are inlined with constant shapes, which turns their small arrays into registers. */
#pragma once

#include "backend/cpu/simd/vector.h"

enum { PREFETCH_BYTES = 768 }; /* on Zen 3, 512 to 1,024 read 10% faster than 2,048 or none */

/* A tile is two vectors for each panel and row: tile[2 * (panel * rows + row) + half]. */
struct shape {
    int panels, rows;
};

/* A tile of few rows spans several panels, which keeps their streams coming in together. */
INLINE struct shape shape_for(int rows) {
    return (struct shape){rows <= 2 ? STREAMS / rows : 1, rows};
}

INLINE struct sums skip(struct sums sums, int panels, int rows) {
    return (struct sums){sums.at + rows * sums.stride + panels * PANEL, sums.stride};
}

INLINE struct bundle from_panel(struct bundle w, int first) {
    return (struct bundle){w.at + first * w.stride, w.stride, w.n - first, w.cols};
}

INLINE void load_tile(floats *tile, struct sums sums, struct shape s) {
    UNROLLED for (int i = 0; i < 2 * s.panels * s.rows; i++) tile[i] =
        load(skip(sums, i / 2 / s.rows, i / 2 % s.rows).at + i % 2 * LANES);
}

INLINE void store_tile(struct sums sums, const floats *tile, struct shape s) {
    UNROLLED for (int i = 0; i < 2 * s.panels * s.rows; i++)
        store(skip(sums, i / 2 / s.rows, i / 2 % s.rows).at + i % 2 * LANES, tile[i]);
}

INLINE void float_tile(enum dtype type, struct shape s, struct bundle w, const float *x, size_t x_stride,
                       struct sums sums) {
    floats tile[2 * FLOAT_TILE];
    load_tile(tile, sums, s);
    _Pragma("GCC unroll 2") for (int col = 0; col < w.cols; col++, w.at += 2 * PANEL) {
        UNROLLED for (int panel = 0; panel < s.panels; panel++) {
            floats weights[2];
            __builtin_prefetch(w.at + panel * w.stride + PREFETCH_BYTES);
            widen_panel(type, w.at + panel * w.stride, weights);
            UNROLLED for (int i = 0; i < 2 * s.rows; i++) {
                int here = 2 * panel * s.rows + i;
                tile[here] = fused(weights[i % 2], splat(x[i / 2 * x_stride + col]), tile[here]);
            }
        }
    }
    store_tile(sums, tile, s);
}

/* As many tiles of that shape as fit, from `row` on. Returns the first row that is left. */
INLINE int float_tiles(enum dtype type, struct shape s, struct bundle w, const float *x, size_t x_stride, int row,
                       int rows, struct sums sums) {
    for (; row + s.rows <= rows; row += s.rows) {
        int at = 0;
        for (; at + s.panels <= w.n; at += s.panels)
            float_tile(type, s, from_panel(w, at), x + row * x_stride, x_stride, skip(sums, at, row));
        for (struct shape one = {1, s.rows}; s.panels > 1 && at < w.n; at++)
            float_tile(type, one, from_panel(w, at), x + row * x_stride, x_stride, skip(sums, at, row));
    }
    return row;
}

INLINE void float_product(enum dtype type, struct bundle w, const float *x, size_t x_stride, int rows,
                          struct sums sums) {
    int row = float_tiles(type, shape_for(FLOAT_TILE), w, x, x_stride, 0, rows, sums);
    row = float_tiles(type, shape_for(4), w, x, x_stride, row, rows, sums);
    row = float_tiles(type, shape_for(3), w, x, x_stride, row, rows, sums);
    row = float_tiles(type, shape_for(2), w, x, x_stride, row, rows, sums);
    float_tiles(type, shape_for(1), w, x, x_stride, row, rows, sums);
}

static void multiply_floats(enum dtype type, struct bundle w, const float *x, size_t x_stride, int rows,
                            struct sums sums) {
    if (type == DTYPE_F16) float_product(DTYPE_F16, w, x, x_stride, rows, sums);
    else float_product(DTYPE_BF16, w, x, x_stride, rows, sums);
}

enum { FACTOR_BYTES = 2 * 2 * PANEL }; /* a group's scales and biases */

INLINE int column_bytes(int bits) {
    return PANEL * bits / 8;
}

/* Four columns of every row, as stored. */
INLINE void load_packed(int bits, const char *at, words out[2]) {
    out[0] = (words)load(at);
    out[1] = (words)load(bits == 4 ? at : at + sizeof *out);
}

INLINE void unpack(int bits, const words packed[2], words out[2]) {
    out[0] = bits == 4 ? packed[0] & 0x0f0f0f0f : packed[0];
    out[1] = bits == 4 ? (words)((bytes)packed[1] >> 4) : packed[1];
}

INLINE void load_codes(int bits, const char *at, words out[2]) {
    words packed[2];
    load_packed(bits, at, packed);
    unpack(bits, packed, out);
}

#ifdef ROW_PAIRS
/* What dot_block() gives for one panel and an even number of rows. */
INLINE void dot_pairs(int bits, int rows, const char *at, const struct block *x, size_t stride, ints *dots);
#endif

/* The integer sums over the block of columns at w.at. */
INLINE void dot_block(int bits, struct shape s, struct bundle w, const struct block *x, size_t stride, ints *dots) {
    UNROLLED for (int i = 0; i < 2 * s.panels * s.rows; i++) dots[i] = (ints){0};
#ifdef ROW_PAIRS
    if (s.rows % 2 == 0) {
        UNROLLED for (int i = 0; i < s.panels; i++)
            dot_pairs(bits, s.rows, w.at + i * w.stride, x, stride, dots + 2 * i * s.rows);
        return;
    }
#endif
    UNROLLED for (int col = 0; col < BLOCK; col += 4) {
        UNROLLED for (int panel = 0; panel < s.panels; panel++) {
            const char *at = w.at + panel * w.stride + col * column_bytes(bits);
            if (col * column_bytes(bits) % CACHE_LINE == 0) __builtin_prefetch(at + PREFETCH_BYTES);
            words codes[2];
            load_codes(bits, at, codes);
            UNROLLED for (int i = 0; i < 2 * s.rows; i++) {
                int here = 2 * panel * s.rows + i;
                if (bits == 8) dots[here] = dot_bytes(dots[here], codes[i % 2], x[i / 2 * stride].codes, col);
                else dots[here] = dot_nibbles(dots[here], codes[i % 2], x[i / 2 * stride].codes, col);
            }
        }
    }
}

/* For one panel: adds scale * x.scale * (codes . x.codes), and with a group's last block also bias * x.sum. */
INLINE void add_block(int bits, enum dtype type, const char *factors, bool last, const struct block *x, size_t stride,
                      int rows, const ints *dots, floats *tile) {
    floats scales[2], biases[2];
    widen_panel(type, factors, scales);
    UNROLLED for (int i = 0; i < 2 * rows; i++) {
        floats dot = __builtin_convertvector(bits == 8 ? dots[i] : nibble_total(dots[i]), floats);
        tile[i] = fused(dot, scales[i % 2] * x[i / 2 * stride].scale, tile[i]);
    }
    if (!last) return;
    widen_panel(type, factors + FACTOR_BYTES / 2, biases);
    for (int i = 0; bits == 8 && BYTE_ZERO != 0 && i < 2; i++) biases[i] += scales[i] * (float)BYTE_ZERO;
    UNROLLED for (int i = 0; i < 2 * rows; i++) tile[i] = fused(biases[i % 2], splat(x[i / 2 * stride].sum), tile[i]);
}

INLINE void code_tile(int bits, struct layout layout, struct shape s, struct bundle w, const struct block *x,
                      size_t stride, struct sums sums) {
    floats tile[2 * CODE_TILE];
    load_tile(tile, sums, s);
    const char *factors = w.at;
    for (int col = 0; col < w.cols; col += BLOCK, w.at += BLOCK * column_bytes(bits), x++) {
        if (!(col & (layout.group - 1))) {
            factors = w.at;
            w.at += FACTOR_BYTES;
            for (int i = 0; i < s.panels; i++) __builtin_prefetch(factors + i * w.stride + PREFETCH_BYTES);
        }
        ints dots[2 * CODE_TILE];
        dot_block(bits, s, w, x, stride, dots);
        bool last = !((col + BLOCK) & (layout.group - 1));
        UNROLLED for (int i = 0; i < s.panels; i++)
            add_block(bits, layout.floats, factors + i * w.stride, last, x, stride, s.rows, dots + 2 * i * s.rows,
                      tile + 2 * i * s.rows);
    }
    store_tile(sums, tile, s);
}

INLINE void add_outliers(int bits, struct layout layout, struct bundle w, const struct outliers *x, struct sums sums) {
    floats tile[2 * STREAMS];
    load_tile(tile, sums, shape_for(1));
    for (int i = 0; i < x->n; i++) {
        size_t col = x->cols[i], group = col >> __builtin_ctz(layout.group), four = col & (layout.group - 4);
        const char *factors = w.at + group * (FACTOR_BYTES + layout.group * column_bytes(bits));
        UNROLLED for (int panel = 0; panel < STREAMS; panel++) {
            const char *at = factors + panel * w.stride;
            floats scales[2], biases[2];
            words codes[2];
            widen_panel(layout.floats, at, scales);
            widen_panel(layout.floats, at + FACTOR_BYTES / 2, biases);
            load_codes(bits, at + FACTOR_BYTES + four * column_bytes(bits), codes);
            UNROLLED for (int j = 0; j < 2; j++) {
                floats code = __builtin_convertvector((ints)(codes[j] >> (int)(col % 4 * 8) & 255), floats);
                tile[2 * panel + j] =
                    fused(fused(scales[j], code, biases[j]), splat(x->values[i]), tile[2 * panel + j]);
            }
        }
    }
    store_tile(sums, tile, shape_for(1));
}

INLINE int code_tiles(int bits, struct layout layout, struct shape s, struct bundle w, const struct block *x, int row,
                      int rows, struct sums sums) {
    size_t stride = w.cols / BLOCK;
    for (; row + s.rows <= rows; row += s.rows)
        for (int at = 0; at < w.n; at += s.panels)
            code_tile(bits, layout, s, from_panel(w, at), x + row * stride, stride, skip(sums, at, row));
    return row;
}

/* Nibbles are unpacked anew in every tile. Unpacking a panel once for all rows was no faster on Zen 3. */
INLINE void code_product(int bits, struct layout layout, struct bundle w, struct quantized x, int rows,
                         struct sums sums) {
    int row = code_tiles(bits, layout, shape_for(CODE_TILE), w, x.blocks, 0, rows, sums);
    if (CODE_TILE > 4) row = code_tiles(bits, layout, shape_for(4), w, x.blocks, row, rows, sums);
    row = code_tiles(bits, layout, shape_for(2), w, x.blocks, row, rows, sums);
    code_tiles(bits, layout, shape_for(1), w, x.blocks, row, rows, sums);
    for (row = 0; row < rows; row++)
        if (x.outliers[row].n) add_outliers(bits, layout, w, &x.outliers[row], skip(sums, 0, row));
}

static void multiply_codes(struct layout layout, struct bundle w, struct quantized x, int rows, struct sums sums) {
    assert(w.n == STREAMS);
    if (layout.bits == 8) code_product(8, layout, w, x, rows, sums);
    else code_product(4, layout, w, x, rows, sums);
}
