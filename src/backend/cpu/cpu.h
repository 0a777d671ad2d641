/* What the files of the CPU back end share. cpu.c owns the memory and walks the program; each kind of op has a file
 * that says what it needs and runs it as a few jobs for the team. docs/cpu.md gives the reasons. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/panels.h"
#include "backend/cpu/team.h"

/* Bytes, each a multiple of CACHE_LINE. */
struct needs {
    size_t weights;
    size_t page, state; /* in each KV page and in each slot */
    size_t shared, own; /* scratch that lasts while the op runs: for the team, and for each thread */
};

/* An op as compiled. */
struct node {
    const struct op *op;
    char *weights;
    struct panels panels[2];  /* an embedding's or a linear's; SwiGLU has its gates in the first */
    size_t page_at, state_at; /* where its share starts */
};

/* A row of the batch. */
struct row {
    const struct span *span;
    int position;
};

struct cpu {
    struct backend base;
    const struct kernels *kernels;
    struct team *team;
    int threads;

    const struct program *program;
    struct limits limits;
    struct needs needs; /* of the whole program */
    struct node *nodes; /* [n_ops] */
    struct mapping {
        char *at;
        size_t bytes;
    } weights, pages, states, scratch;
    bool repacked; /* another process has filled the weights, so loading need only point into them */

    /* In the scratch. */
    float **buffers;   /* by buffer: [rows, the value's width] */
    int *tokens;       /* [slots, context] */
    int *last_sampled; /* [slots] */
    char *shared, *own;

    /* The step that is running, also in the scratch. Rows are in the order of their spans. */
    const struct batch *batch;
    struct row *rows;
    int *first_rows; /* by span */
    int *out_rows;   /* the rows that are sampled */
    int n_rows, n_out;
};

/* The context of a job. */
struct job {
    const struct cpu *cpu;
    const struct node *node;
};

/* Hands out memory by the cache line. Without a base it only counts, so one function both sizes and lays out. */
struct arena {
    char *base;
    size_t used;
};

#define ARENA_AT(memory) (assert(memory), &(struct arena){.base = (memory)})

static inline void *arena_take(struct arena *a, size_t count, size_t size) {
    size_t at = a->used;
    a->used += ROUND_UP(count * size, CACHE_LINE);
    return a->base ? a->base + at : NULL;
}

static inline char *cpu_own(const struct cpu *c, int thread) {
    return c->own + c->needs.own * thread;
}

static inline int *cpu_tokens(const struct cpu *c, int slot) {
    return c->tokens + (size_t)slot * c->limits.context;
}

static inline float *cpu_row(const struct cpu *c, int value, int row) {
    const struct value *v = &c->program->values[value];
    return c->buffers[v->buffer] + (size_t)row * v->width;
}

static inline const float *cpu_view(const struct cpu *c, struct view view, int row) {
    return cpu_row(c, view.value, row) + view.offset;
}

/* For pieces of rows, which lie too far apart for the processor to see the next one coming. */
static inline void cpu_prefetch(const float *x, int n) {
    for (int i = 0; i < n; i += CACHE_LINE / sizeof *x) __builtin_prefetch(x + i);
}

/* out = rms(x) * weight, or without a weight a plain copy. `out` may be `x` if there is a weight. */
void cpu_normalize(const struct cpu *c, float *out, const float *x, const float *weight, int n);

/* What a kind of op does. Any member may be NULL. */
struct op_calls {
    struct needs (*needs)(const struct cpu *c,
                          const struct op *op);           /* may use only the kernels, threads, program and limits */
    void (*load)(const struct cpu *c, struct node *node); /* fills node->weights */
    void (*run)(struct job *job);
};

extern const struct op_calls cpu_embed, cpu_linear, cpu_attention, cpu_deltanet, cpu_select, cpu_sample;

/* Bytes a second that the team reads from memory, or 0. */
double cpu_read_bandwidth(struct backend *b);
