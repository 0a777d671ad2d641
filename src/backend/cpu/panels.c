/* Repacks matrices into panels while loading, a piece of rows at a time on each thread, and reads rows back. */
#include "backend/cpu/panels.h"

#include <stdlib.h>

#include "backend/cpu/kernels.h"
#include "base/parallel.h"

enum { PIECE_BYTES = 1 << 19 }; /* read at a time by each thread */

struct filling {
    const struct panels *panels;
    const struct matrix *const *parts;
    int piece_rows;
};

struct panels panels_shape(const struct matrix *const *parts, int n_parts, int height) {
    struct panels p = {.layout = parts[0]->layout, .cols = parts[0]->cols, .height = height};
    for (int i = 0; i < n_parts; i++) p.rows += parts[i]->rows;
    p.step = multiplies_integers(p.layout) ? code_panel_bytes(p.layout, height, p.cols)
                                           : layout_bytes(p.layout, (size_t)height * p.cols);
    p.bundles = DIV_UP(p.rows, BUNDLE_PANELS * height);
    return p;
}

/* Returns where a row's 16-bit float lies among those of its panel. */
static int half_index(const struct panels *p, int row) {
    int lanes = p->height / 2;
    return p->layout.floats == DTYPE_F16 ? row : 2 * (row % lanes) + row / lanes;
}

/* Transposes [height, n] halves into n runs of `height` halves, `stride` halves apart. */
static void interleave_halves(const struct panels *p, const uint16_t *in, int n, uint16_t *out, size_t stride) {
    size_t offsets[MAX_HEIGHT]; /* of the row that each place in a run takes */
    assert(p->height <= MAX_HEIGHT);
    for (int row = 0; row < p->height; row++) offsets[half_index(p, row)] = (size_t)row * n;
    for (int i = 0; i < n; i++)
        for (int place = 0; place < p->height; place++) out[i * stride + place] = in[offsets[place] + i];
}

static void interleave_e4m3(const struct panels *p, const uint8_t *in, uint8_t *out) {
    for (int group = 0; group < p->cols; group += p->layout.group) {
        out += 2 * p->height; /* past the scales */
        for (int col = group; col < group + p->layout.group; col++)
            for (int row = 0; row < p->height; row++) *out++ = in[row * p->cols + col];
    }
}

static void interleave(const struct panels *p, struct plain_rows in, const float *row_scales, void *panel) {
    if (multiplies_integers(p->layout)) return code_panel_pack(p->layout, p->height, p->cols, in, row_scales, panel);
    if (!p->layout.group) return interleave_halves(p, in.data, p->cols, panel, p->height);
    int groups = p->cols / p->layout.group;
    interleave_halves(p, in.scales, groups, panel, p->step / groups / 2);
    interleave_e4m3(p, in.data, panel);
}

static void fill_piece(void *context, int piece) {
    const struct filling *f = context;
    const struct panels *p = f->panels;
    int first = piece * f->piece_rows, n = MIN(f->piece_rows, p->rows - first);
    size_t padded = ROUND_UP(n, p->height), weights = padded * p->cols, cols = p->cols;
    float *row_scales = allocate(sizeof *row_scales * padded + layout_bytes(p->layout, weights), 1);
    char *data = (char *)(row_scales + padded), *scales = data + layout_data_bytes(p->layout, weights);
    struct plain_rows rows = {data, scales, scales + layout_scale_bytes(p->layout, weights)};
    if (p->layout.coding != CODING_AFFINE) rows.biases = NULL;
    for (int part = 0, start = 0; start < first + n; start += f->parts[part++]->rows) {
        const struct matrix *m = f->parts[part];
        int from = MAX(first, start), to = MIN(first + n, start + m->rows);
        for (int row = from; row < to; row++) row_scales[row - first] = matrix_row_scale(m, row - start);
        if (from < to) matrix_read(m, from - start, to - from, layout_skip(p->layout, rows, (from - first) * cols));
    }
    for (int row = 0; row < n; row += p->height)
        interleave(p, layout_skip(p->layout, rows, row * cols), row_scales + row,
                   panels_at(p, (first + row) / p->height));
    free(row_scales);
}

void panels_fill(const struct panels *p, const struct matrix *const *parts, int threads) {
    struct filling f = {p, parts, (int)DIV_UP(PIECE_BYTES, p->step) * p->height};
    parallel_for(threads, DIV_UP(p->rows, f.piece_rows), fill_piece, &f);
}

void panels_row(const struct kernels *k, const struct panels *p, int row, float *out) {
    const char *at = panels_at(p, row / p->height);
    struct layout layout = p->layout;
    int lane = row % p->height, place = half_index(p, lane);
    if (multiplies_integers(layout)) return k->dequantize_row(layout, at, p->cols, lane, out);
    if (!layout.group) {
        for (int col = 0; col < p->cols; col++) out[col] = dtype_read(layout.floats, at, col * p->height + place);
        return;
    }
    for (int group = 0; group < p->cols; group += layout.group) {
        float scale = dtype_read(layout.floats, at, place);
        at += 2 * p->height;
        for (int col = group; col < group + layout.group; col++, at += p->height)
            out[col] = scale * coding_value(CODING_E4M3, (uint8_t)at[lane]);
    }
}
