/* Products with one panel of weights (panels.h). A lane is an output, so there are no sums across lanes, and each
 * output adds its columns in order whatever the size of the tile that it is in: decode and prefill agree to the bit.
 * The tiles are inlined with constant sizes, which turns their small arrays into registers. */
#pragma once

#include "backend/cpu/simd/vector.h"

enum { LINE = 64, PREFETCH_BYTES = 2048, SLICE_COLS = 16384 / PANEL, UNPACK_ROWS = 3 * CODE_TILE };

INLINE void float_tile(enum dtype type, const char *panel, int cols, const float *x, size_t x_stride, int rows,
                       float *sums, size_t sums_stride) {
    floats tile[FLOAT_TILE][2];
    UNROLLED for (int i = 0; i < 2 * rows; i++) tile[i / 2][i % 2] = load(sums + i / 2 * sums_stride + i % 2 * LANES);
    _Pragma("GCC unroll 2") for (int col = 0; col < cols; col++, panel += 2 * PANEL) {
        floats weights[2];
        __builtin_prefetch(panel + PREFETCH_BYTES);
        widen_panel(type, panel, weights);
        UNROLLED for (int row = 0; row < rows; row++) {
            floats input = splat(x[row * x_stride + col]);
            tile[row][0] = fused(weights[0], input, tile[row][0]);
            tile[row][1] = fused(weights[1], input, tile[row][1]);
        }
    }
    UNROLLED for (int i = 0; i < 2 * rows; i++) store(sums + i / 2 * sums_stride + i % 2 * LANES, tile[i / 2][i % 2]);
}

INLINE void float_tiles(enum dtype type, const char *panel, int cols, const float *x, size_t x_stride, int rows,
                        float *sums, size_t sums_stride) {
    static const int sizes[] = {FLOAT_TILE, 4, 3, 2, 1};
    UNROLLED for (int i = 0; i < COUNT(sizes); i++) {
        for (int n = sizes[i]; rows >= n; rows -= n, x += n * x_stride, sums += n * sums_stride)
            float_tile(type, panel, cols, x, x_stride, n, sums, sums_stride);
    }
}

static void multiply_floats(enum dtype type, const void *panel, int cols, const float *x, size_t x_stride, int rows,
                            float *sums, size_t sums_stride) {
    if (type == DTYPE_F16) float_tiles(DTYPE_F16, panel, cols, x, x_stride, rows, sums, sums_stride);
    else float_tiles(DTYPE_BF16, panel, cols, x, x_stride, rows, sums, sums_stride);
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
        if (form != UNPACKED && col * PANEL / (form == NIBBLES ? 2 : 1) % LINE == 0)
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
                      size_t stride, int rows, float *sums) {
    floats tile[2 * CODE_TILE];
    UNROLLED for (int i = 0; i < 2 * rows; i++) tile[i] = load(sums + i * LANES);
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
        UNROLLED for (int i = 0; i < 2 * rows; i++) tile[i] = fused(biases[i % 2], splat(x[i / 2 * stride].sum), tile[i]);
    }
    UNROLLED for (int i = 0; i < 2 * rows; i++) store(sums + i * LANES, tile[i]);
}

INLINE void code_tiles(enum codes form, struct layout layout, const char *at, int cols, const struct block *x,
                       size_t stride, int rows, float *sums) {
    UNROLLED for (int n = CODE_TILE; n; n /= 2) {
        for (; rows >= n; rows -= n, x += n * stride, sums += n * PANEL)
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
                               float *sums) {
    _Alignas(LINE) char slice[SLICE_COLS / BLOCK * (FACTOR_BYTES + BLOCK * PANEL)];
    size_t stride = cols / BLOCK;
    for (int col = 0; col < cols; col += SLICE_COLS, x += SLICE_COLS / BLOCK) {
        int n = MIN(SLICE_COLS, cols - col);
        const char *next = unpack(at, n, layout.group, slice), *ahead = next;
        int lines = DIV_UP((int)(next - at) / LINE, rows / CODE_TILE);
        for (int row = 0; row < rows; row += CODE_TILE) {
            for (int i = 0; i < lines; i++, ahead += LINE) __builtin_prefetch(ahead, 0, 2);
            code_tile(UNPACKED, layout, slice, n, x + row * stride, stride, CODE_TILE, sums + row * PANEL);
        }
        at = next;
    }
}

static void multiply_codes(struct layout layout, const void *panel, int cols, const struct block *x, int rows,
                           float *sums) {
    size_t stride = cols / BLOCK;
    int many = layout.bits == 4 && rows >= UNPACK_ROWS ? rows - rows % CODE_TILE : 0;
    if (many) multiply_unpacking(layout, panel, cols, x, many, sums);
    if (layout.bits == 8) code_tiles(BYTES, layout, panel, cols, x, stride, rows, sums);
    else code_tiles(NIBBLES, layout, panel, cols, x + many * stride, stride, rows - many, sums + many * PANEL);
}

static void quantize(struct block *out, const float *x, int n, int group) {
    float sum = 0;
    for (int at = 0; at < n; at += BLOCK, out++) {
        floats top = splat(1e-30f), total = {0}; /* a floor, so that 127 / top is finite */
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) top =
            larger((floats)((words)load(x + at + i) & INT32_MAX), top);
        float peak = lane_max(top), inverse = 127 / peak;
        words codes[BLOCK / LANES];
        UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
            floats rounded = fused(load(x + at + i * LANES), splat(inverse), splat(ROUNDER));
            codes[i] = (words)rounded;
            total += rounded - ROUNDER;
        }
        store_low_bytes(out->codes, codes);
        out->scale = peak * (1.0f / 127);
        out->sum = sum = (at & (group - 1) ? sum : 0) + out->scale * lane_sum(total);
    }
}
