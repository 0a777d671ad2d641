/* Weights as the kernels read them, with the rows interleaved in panels so that each lane of a vector is one output.
 * A panel is two vectors high and is read once, from front to back:
 *
 *     floats   for each column, a half for each row
 *     E4M3     for each group, a scale for each row; then for each column, a code for each row
 *     codes    see code_panels.h
 *
 * f16 halves are in row order. bf16 halves alternate between the two vectors, so a shift or a mask widens them.
 *
 * Neighboring panels form a bundle, and are stored far apart, each in a stream that the next bundle continues. A core
 * that reads four streams at once gets more from memory: 18.6 GB/s on Zen 3, against 13.1 from one. */
#pragma once

#include "backend/cpu/code_panels.h"

struct kernels;

enum { BUNDLE_PANELS = 4, MAX_HEIGHT = 32 };

/* The weights of one kernel call: `n` panels of `cols` columns, `stride` bytes apart. */
struct bundle {
    const char *at;
    size_t stride;
    int n, cols;
};

struct panels {
    struct layout layout;
    int rows, cols;
    int height;  /* rows in a panel */
    size_t step; /* bytes in a panel */
    int bundles; /* the last is filled up with zeros */
    char *data;  /* [BUNDLE_PANELS, bundles, step] */
};

/* Returns whether a layout is multiplied as integers. The others are multiplied as floats. */
static inline bool multiplies_integers(struct layout layout) {
    return layout.group && layout.coding != CODING_E4M3;
}

/* For the rows of `parts` one after another, without data yet. That must start out zeroed. */
struct panels panels_shape(const struct matrix *const *parts, int n_parts, int height);

static inline size_t panels_bytes(const struct panels *p) {
    return p->step * p->bundles * BUNDLE_PANELS;
}

static inline char *panels_at(const struct panels *p, int panel) {
    return p->data + p->step * (panel % BUNDLE_PANELS * p->bundles + panel / BUNDLE_PANELS);
}

static inline struct bundle panels_bundle(const struct panels *p, int index) {
    return (struct bundle){p->data + p->step * index, p->step * p->bundles, BUNDLE_PANELS, p->cols};
}

void panels_fill(const struct panels *p, const struct matrix *const *parts, int threads);
void panels_row(const struct kernels *k, const struct panels *p, int row, float *out);
