/* Measures the CPU's roofline: memory bandwidth, which limits decode, and matmul throughput, which limits prefill. Both
 * probes multiply matrices of ones, laid out as weights are, and check their sums. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "base/platform.h"

enum { PASSES = 4 };

static double best_seconds(struct team *team, int tasks, team_body *body, void *context) {
    double best = INFINITY;
    for (int pass = 0; pass < PASSES; pass++) {
        double start = clock_seconds();
        team_run(team, tasks, body, context);
        best = fmin(best, clock_seconds() - start);
    }
    return best;
}

/* 525 MB of bf16, to be well past most caches. Streams that lie a power of two apart would contend for it. */
enum { COLS = 1024, ROWS = 250 * 1024 + 128 };

struct read_probe {
    const struct kernels *kernels;
    struct panels ones;
    float x[COLS];
    atomic_long sum;
};

static void fill(void *context, int first, int end, int thread) {
    uint16_t *halves = (uint16_t *)((struct read_probe *)context)->ones.data;
    for (size_t i = (size_t)first * COLS; i < (size_t)end * COLS; i++) halves[i] = bf16_narrow(1);
}

static void add_up(void *context, int first, int end, int thread) {
    struct read_probe *p = context;
    float sums[BUNDLE_PANELS * MAX_HEIGHT] = {0}; /* exact: none passes 2^24 */
    for (int i = first; i < end; i++)
        p->kernels->multiply_floats(p->ones.layout, panels_bundle(&p->ones, i), p->x, 0, 1, (struct sums){.at = sums});
    long sum = 0;
    for (int i = 0; i < COUNT(sums); i++) sum += (long)sums[i];
    p->sum += sum;
}

double cpu_read_bandwidth(struct backend *b) {
    const struct cpu *c = (struct cpu *)b;
    const struct matrix *shape = &(struct matrix){ROWS, COLS, .layout = layout_default(16)};
    struct read_probe p = {c->kernels, .ones = panels_shape(&shape, 1, c->kernels->panel)};
    size_t bytes = panels_bytes(&p.ones);
    struct error ignored;
    p.ones.data = platform_free_memory() > 2 * bytes ? memory_map(bytes, "the probe", &ignored) : NULL;
    if (!p.ones.data) return 0;
    memory_prefer_huge_pages(p.ones.data, bytes);
    memory_interleave(p.ones.data, bytes, platform_numa_nodes());
    team_run(c->team, ROWS, fill, &p);
    for (int i = 0; i < COLS; i++) p.x[i] = 1;
    double seconds = best_seconds(c->team, p.ones.bundles, add_up, &p);
    memory_unmap(p.ones.data, bytes);
    return p.sum == (long)PASSES * ROWS * COLS ? (double)bytes / seconds : 0;
}

/* One bundle of 4-bit weights and its inputs, which stay in each core's cache. */
enum { PROBE_ROWS = 4 * WHOLE_TILES, PROBE_COLS = 512, MATMULS_A_THREAD = 128 };

struct matmul_probe {
    const struct kernels *kernels;
    struct panels ones;
    struct quantized x;
    atomic_bool wrong;
};

static void multiply(void *context, int first, int end, int thread) {
    struct matmul_probe *p = context;
    float sums[PROBE_ROWS][BUNDLE_PANELS * MAX_HEIGHT];
    for (int i = first; i < end; i++) {
        p->kernels->multiply_codes(p->ones.layout, panels_bundle(&p->ones, 0), p->x, PROBE_ROWS,
                                   (struct sums){sums[0], COUNT(sums[0])});
        if (fabsf(sums[i % PROBE_ROWS][0] - PROBE_COLS) > 1) p->wrong = true;
    }
}

/* Makes every weight 1: the codes stay 0, and every scale and bias becomes 1. */
static void fill_with_ones(const struct panels *ones) {
    size_t halves = 2 * (size_t)ones->height, group_bytes = ones->step / (ones->cols / ones->layout.group);
    for (size_t at = 0; at < panels_bytes(ones); at += group_bytes)
        for (size_t i = 0; i < halves; i++) ((uint16_t *)(ones->data + at))[i] = bf16_narrow(1);
}

double cpu_multiply_rate(struct backend *b) {
    const struct cpu *c = (struct cpu *)b;
    const struct matrix *shape =
        &(struct matrix){BUNDLE_PANELS * c->kernels->panel, PROBE_COLS, .layout = layout_default(4)};
    struct matmul_probe p = {c->kernels, panels_shape(&shape, 1, c->kernels->panel)};
    p.ones.data = allocate(panels_bytes(&p.ones), 1);
    fill_with_ones(&p.ones);
    p.x = quantized_for(c->kernels, shape->layout, shape->layout, PROBE_COLS);
    char *room = allocate(PROBE_ROWS * p.x.stride + CACHE_LINE, 1);
    p.x.at = room + -(uintptr_t)room % CACHE_LINE;
    for (int row = 0; row < PROBE_ROWS; row++) {
        float x[PROBE_COLS];
        for (int i = 0; i < PROBE_COLS; i++) x[i] = 1;
        c->kernels->quantize(quantized_from(p.x, row), x, PROBE_COLS);
    }
    int matmuls = MATMULS_A_THREAD * c->threads;
    double seconds = best_seconds(c->team, matmuls, multiply, &p);
    free(room);
    free(p.ones.data);
    return p.wrong ? 0 : 2.0 * matmuls * PROBE_ROWS * PROBE_COLS * shape->rows / seconds;
}
