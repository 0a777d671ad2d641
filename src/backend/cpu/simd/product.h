/* Products with a bundle of panels (panels.h). A lane is an output, so there are no sums across lanes, and each output
 * adds its columns in order whatever the shape of the tile that it is in: decode and prefill agree to the bit.
 * Tiles are inlined with constant shapes, which turns their small arrays into registers. */
#pragma once

#include "backend/cpu/simd/vector.h"

/* On Zen 3, prefetching 512 to 1,024 bytes ahead reads 10% faster than 2,048 or none, and unpacking 4-bit codes for a
 * patch of rows multiplies 7% faster than masking them in each tile. A slice is half of a first-level cache. */
enum { PREFETCH_BYTES = 768, SLICE_COLS = 16384 / PANEL, UNPACK_ROWS = 4 * CODE_TILE };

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

INLINE void float_tiles(enum dtype type, struct bundle w, const float *x, size_t x_stride, int rows, struct sums sums) {
    static const int sizes[] = {FLOAT_TILE, 4, 3, 2, 1};
    UNROLLED for (int i = 0; i < COUNT(sizes); i++) {
        struct shape s = shape_for(sizes[i]);
        for (; rows >= s.rows; rows -= s.rows, x += s.rows * x_stride, sums = skip(sums, 0, s.rows)) {
            int at = 0;
            for (; at + s.panels <= w.n; at += s.panels)
                float_tile(type, s, from_panel(w, at), x, x_stride, skip(sums, at, 0));
            for (; s.panels > 1 && at < w.n; at++)
                float_tile(type, (struct shape){1, s.rows}, from_panel(w, at), x, x_stride, skip(sums, at, 0));
        }
    }
}

static void multiply_floats(enum dtype type, struct bundle w, const float *x, size_t x_stride, int rows,
                            struct sums sums) {
    if (type == DTYPE_F16) float_tiles(DTYPE_F16, w, x, x_stride, rows, sums);
    else float_tiles(DTYPE_BF16, w, x, x_stride, rows, sums);
}

enum codes {
    NIBBLES,  /* a 4-bit panel */
    UNPACKED, /* 4-bit codes laid out as an 8-bit panel */
    BYTES,    /* an 8-bit panel */
};

enum { FACTOR_BYTES = 2 * 2 * PANEL }; /* a group's scales and biases */

INLINE int column_bytes(enum codes form) {
    return form == NIBBLES ? PANEL / 2 : PANEL;
}

/* Four columns of every row. */
INLINE void load_codes(enum codes form, const char *at, words out[2]) {
    words first = (words)load(at);
    out[0] = form == NIBBLES ? first & 0x0f0f0f0f : first;
    out[1] = form == NIBBLES ? first >> 4 & 0x0f0f0f0f : (words)load(at + sizeof first);
}

/* The integer sums over the block of columns at w.at. */
INLINE void dot_block(enum codes form, struct shape s, struct bundle w, const struct block *x, size_t stride,
                      ints *dots) {
    UNROLLED for (int i = 0; i < 2 * s.panels * s.rows; i++) dots[i] = (ints){0};
    UNROLLED for (int col = 0; col < BLOCK; col += 4) {
        UNROLLED for (int panel = 0; panel < s.panels; panel++) {
            const char *at = w.at + panel * w.stride + col * column_bytes(form);
            if (form != UNPACKED && col * column_bytes(form) % CACHE_LINE == 0) __builtin_prefetch(at + PREFETCH_BYTES);
            words codes[2];
            load_codes(form, at, codes);
            UNROLLED for (int i = 0; i < 2 * s.rows; i++) {
                uint32_t four;
                memcpy(&four, x[i / 2 * stride].codes + col, sizeof four);
                int here = 2 * panel * s.rows + i;
                if (form == BYTES) dots[here] = dot_bytes(dots[here], codes[i % 2], four + (words){0});
                else dots[here] = dot_nibbles(dots[here], codes[i % 2], four + (words){0});
            }
        }
    }
}

/* For one panel: adds scale * x.scale * (codes . x.codes), and with a group's last block also bias * x.sum. */
INLINE void add_block(enum codes form, enum dtype type, const char *factors, bool last, const struct block *x,
                      size_t stride, int rows, const ints *dots, floats *tile) {
    floats scales[2], biases[2];
    widen_panel(type, factors, scales);
    UNROLLED for (int i = 0; i < 2 * rows; i++) {
        floats dot = __builtin_convertvector(form == BYTES ? dots[i] : nibble_total(dots[i]), floats);
        tile[i] = fused(dot, scales[i % 2] * x[i / 2 * stride].scale, tile[i]);
    }
    if (!last) return;
    widen_panel(type, factors + FACTOR_BYTES / 2, biases);
    for (int i = 0; form == BYTES && BYTE_ZERO && i < 2; i++) biases[i] += scales[i] * (float)BYTE_ZERO;
    UNROLLED for (int i = 0; i < 2 * rows; i++) tile[i] = fused(biases[i % 2], splat(x[i / 2 * stride].sum), tile[i]);
}

INLINE void code_tile(enum codes form, struct layout layout, struct shape s, struct bundle w, const struct block *x,
                      size_t stride, struct sums sums) {
    floats tile[2 * CODE_TILE];
    load_tile(tile, sums, s);
    const char *factors = w.at;
    for (int col = 0; col < w.cols; col += BLOCK, w.at += BLOCK * column_bytes(form), x++) {
        if (!(col & (layout.group - 1))) {
            factors = w.at;
            w.at += FACTOR_BYTES;
            for (int i = 0; form != UNPACKED && i < s.panels; i++)
                __builtin_prefetch(factors + i * w.stride + PREFETCH_BYTES);
        }
        ints dots[2 * CODE_TILE];
        dot_block(form, s, w, x, stride, dots);
        bool last = !((col + BLOCK) & (layout.group - 1));
        UNROLLED for (int i = 0; i < s.panels; i++)
            add_block(form, layout.floats, factors + i * w.stride, last, x, stride, s.rows, dots + 2 * i * s.rows,
                      tile + 2 * i * s.rows);
    }
    store_tile(sums, tile, s);
}

INLINE void code_tiles(enum codes form, struct layout layout, struct bundle w, const struct block *x, int rows,
                       struct sums sums) {
    static const int sizes[] = {CODE_TILE, 2, 1};
    size_t stride = w.cols / BLOCK;
    UNROLLED for (int i = 0; i < COUNT(sizes); i++) {
        struct shape s = shape_for(sizes[i]);
        for (; rows >= s.rows; rows -= s.rows, x += s.rows * stride, sums = skip(sums, 0, s.rows))
            for (int at = 0; at < w.n; at += s.panels)
                code_tile(form, layout, s, from_panel(w, at), x, stride, skip(sums, at, 0));
    }
}

/* Returns where it stopped reading. */
static const char *unpack(const char *at, int cols, int group, char *out) {
    for (; cols; cols -= group) {
        memcpy(out, at, FACTOR_BYTES);
        at += FACTOR_BYTES, out += FACTOR_BYTES;
        for (int col = 0; col < group; col += 4, at += 4 * column_bytes(NIBBLES), out += 4 * column_bytes(UNPACKED)) {
            words codes[2];
            load_codes(NIBBLES, at, codes);
            store(out, (floats)codes[0]);
            store(out + sizeof *codes, (floats)codes[1]);
        }
    }
    return at;
}

/* For one panel and many whole tiles of rows: unpacks each slice once, and has the next one fetched meanwhile. */
static void multiply_unpacking(struct layout layout, struct bundle w, const struct block *x, int rows,
                               struct sums sums) {
    _Alignas(CACHE_LINE) char room[SLICE_COLS / BLOCK * (FACTOR_BYTES + BLOCK * PANEL)];
    size_t stride = w.cols / BLOCK;
    for (int col = 0; col < w.cols; col += SLICE_COLS) {
        struct bundle slice = {room, .n = 1, .cols = MIN(SLICE_COLS, w.cols - col)};
        const char *next = unpack(w.at, slice.cols, layout.group, room), *ahead = next;
        int lines = DIV_UP((int)(next - w.at) / CACHE_LINE, rows / CODE_TILE);
        for (int row = 0; row < rows; row += CODE_TILE) {
            for (int i = 0; i < lines; i++, ahead += CACHE_LINE) __builtin_prefetch(ahead, 0, 2);
            code_tile(UNPACKED, layout, shape_for(CODE_TILE), slice, x + row * stride + col / BLOCK, stride,
                      skip(sums, 0, row));
        }
        w.at = next;
    }
}

INLINE void add_outliers(enum codes form, struct layout layout, struct bundle w, const struct outliers *x,
                         struct sums sums) {
    floats tile[2 * STREAMS];
    load_tile(tile, sums, shape_for(1));
    for (int i = 0; i < x->n; i++) {
        size_t col = x->cols[i], group = col >> __builtin_ctz(layout.group), four = col & (layout.group - 4);
        const char *factors = w.at + group * (FACTOR_BYTES + layout.group * column_bytes(form));
        UNROLLED for (int panel = 0; panel < STREAMS; panel++) {
            const char *at = factors + panel * w.stride;
            floats scales[2], biases[2];
            words codes[2];
            widen_panel(layout.floats, at, scales);
            widen_panel(layout.floats, at + FACTOR_BYTES / 2, biases);
            load_codes(form, at + FACTOR_BYTES + four * column_bytes(form), codes);
            UNROLLED for (int j = 0; j < 2; j++) {
                floats code = __builtin_convertvector((ints)(codes[j] >> (int)(col % 4 * 8) & 255), floats);
                tile[2 * panel + j] =
                    fused(fused(scales[j], code, biases[j]), splat(x->values[i]), tile[2 * panel + j]);
            }
        }
    }
    store_tile(sums, tile, shape_for(1));
}

INLINE void multiply_form(enum codes form, struct layout layout, struct bundle w, struct quantized x, int rows,
                          struct sums sums) {
    int many = form == NIBBLES && rows >= UNPACK_ROWS ? rows - rows % CODE_TILE : 0;
    for (int i = 0; many && i < w.n; i++)
        multiply_unpacking(layout, from_panel(w, i), x.blocks, many, skip(sums, i, 0));
    code_tiles(form, layout, w, x.blocks + (size_t)many * (w.cols / BLOCK), rows - many, skip(sums, 0, many));
    for (int row = 0; row < rows; row++)
        if (x.outliers[row].n) add_outliers(form, layout, w, &x.outliers[row], skip(sums, 0, row));
}

static void multiply_codes(struct layout layout, struct bundle w, struct quantized x, int rows, struct sums sums) {
    assert(w.n == STREAMS);
    if (layout.bits == 8) multiply_form(BYTES, layout, w, x, rows, sums);
    else multiply_form(NIBBLES, layout, w, x, rows, sums);
}
