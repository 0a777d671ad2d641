/* How fast the team reads memory, which is the limit on decode. It adds up a matrix of ones, laid out as weights are.
 */
#include <math.h>
#include <stdatomic.h>

#include "backend/cpu/cpu.h"
#include "base/platform.h"

/* 525 MB of bf16, to be well past any cache. Streams that lie a power of two apart would contend for it. */
enum { COLS = 1024, ROWS = 250 * 1024 + 128, PASSES = 4 };

struct probe {
    const struct kernels *kernels;
    struct panels ones;
    float x[COLS];
    atomic_long sum;
};

static void fill(void *context, int first, int end, int thread) {
    uint16_t *halves = (uint16_t *)((struct probe *)context)->ones.data;
    for (size_t i = (size_t)first * COLS; i < (size_t)end * COLS; i++) halves[i] = bf16_narrow(1);
}

static void add_up(void *context, int first, int end, int thread) {
    struct probe *p = context;
    float sums[STREAMS * MAX_HEIGHT] = {0}; /* exact: none passes 2^24 */
    for (int i = first; i < end; i++)
        p->kernels->multiply_floats(p->ones.layout, panels_bundle(&p->ones, i), p->x, 0, 1, (struct sums){.at = sums});
    long sum = 0;
    for (int i = 0; i < COUNT(sums); i++) sum += (long)sums[i];
    p->sum += sum;
}

double cpu_read_bandwidth(struct backend *b) {
    const struct cpu *c = (struct cpu *)b;
    const struct matrix *shape = &(struct matrix){ROWS, COLS, .layout = layout_default(16)};
    struct probe p = {c->kernels, .ones = panels_shape(&shape, 1, c->kernels->panel)};
    size_t bytes = panels_bytes(&p.ones);
    struct error ignored;
    p.ones.data = platform_free_memory() > 2 * bytes ? memory_map(bytes, "the probe", &ignored) : NULL;
    if (!p.ones.data) return 0;
    memory_prefer_huge_pages(p.ones.data, bytes);
    team_run(c->team, ROWS, fill, &p);
    for (int i = 0; i < COLS; i++) p.x[i] = 1;
    double best = INFINITY;
    for (int pass = 0; pass < PASSES; pass++) {
        double start = clock_seconds();
        team_run(c->team, p.ones.bundles, add_up, &p);
        best = fmin(best, clock_seconds() - start);
    }
    memory_unmap(p.ones.data, bytes);
    return p.sum == (long)PASSES * ROWS * COLS ? (double)bytes / best : 0;
}
