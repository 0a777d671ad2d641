/* How fast the team reads memory, which is the limit on decode. */
#include <math.h>
#include <stdatomic.h>

#include "backend/cpu/cpu.h"
#include "base/platform.h"

/* 512 MB in all, to be well past any cache. A piece's sum is exact in f32. */
enum { PIECE_FLOATS = 1 << 18, PIECES = 512, PASSES = 4 };

struct probe {
    const struct kernels *kernels;
    float (*pieces)[PIECE_FLOATS];
    atomic_long sum;
};

static void fill(void *context, int first, int end, int thread) {
    struct probe *p = context;
    for (int piece = first; piece < end; piece++)
        for (int i = 0; i < PIECE_FLOATS; i++) p->pieces[piece][i] = 1;
}

static void add_up(void *context, int first, int end, int thread) {
    struct probe *p = context;
    for (int i = first; i < end; i++) p->sum += (long)p->kernels->dot(p->pieces[i], p->pieces[i], PIECE_FLOATS);
}

double cpu_read_bandwidth(struct backend *b) {
    const struct cpu *c = (struct cpu *)b;
    size_t bytes = sizeof(float) * PIECE_FLOATS * PIECES;
    struct error ignored;
    struct probe p = {c->kernels,
                      .pieces = platform_free_memory() > 2 * bytes ? memory_map(bytes, "", &ignored) : NULL};
    if (!p.pieces) return 0;
    memory_prefer_huge_pages(p.pieces, bytes);
    team_run(c->team, PIECES, fill, &p);
    double best = INFINITY;
    for (int pass = 0; pass < PASSES; pass++) {
        double start = clock_seconds();
        team_run(c->team, PIECES, add_up, &p);
        best = fmin(best, clock_seconds() - start);
    }
    memory_unmap(p.pieces, bytes);
    return p.sum == (long)PASSES * PIECES * PIECE_FLOATS ? (double)bytes / best : 0;
}
