#include "backend/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/platform.h"
#include "base/shared.h"

enum { CHUNK_ROWS = 256 }; /* weights are read once for each patch of rows, so longer chunks save nothing */

static const struct op_calls *const op_calls[] = {
    [OP_EMBED] = &cpu_embed,       [OP_LINEAR] = &cpu_linear, [OP_ATTENTION] = &cpu_attention,
    [OP_DELTANET] = &cpu_deltanet, [OP_SELECT] = &cpu_select, [OP_SAMPLE] = &cpu_sample,
};

static void add_needs(struct needs *total, const struct cpu *c, const struct op *op) {
    struct needs more = op_calls[op->kind]->needs ? op_calls[op->kind]->needs(c, op) : (struct needs){0};
    *total = (struct needs){total->weights + more.weights, total->page + more.page, total->state + more.state,
                            MAX(total->shared, more.shared), MAX(total->own, more.own)};
}

static size_t lay_out_scratch(struct cpu *c) {
    const struct program *p = c->program;
    const struct limits *limits = &c->limits;
    struct arena a = {.base = c->scratch.at};
    c->buffers = arena_take(&a, p->n_buffers, sizeof *c->buffers);
    for (int i = 0; i < p->n_buffers; i++) {
        size_t rows = p->buffers[i].selected ? limits->out_rows : limits->rows;
        float *buffer = arena_take(&a, rows * p->buffers[i].width, sizeof *buffer);
        if (c->buffers) c->buffers[i] = buffer;
    }
    c->shared = arena_take(&a, 1, c->needs.shared);
    c->own = arena_take(&a, c->threads, c->needs.own);
    c->rows = arena_take(&a, limits->rows, sizeof *c->rows);
    c->first_rows = arena_take(&a, limits->slots, sizeof(int));
    c->out_rows = arena_take(&a, limits->out_rows, sizeof(int));
    c->last_sampled = arena_take(&a, limits->slots, sizeof(int));
    c->tokens = arena_take(&a, (size_t)limits->slots * limits->context, sizeof(int));
    return a.used;
}

static struct footprint plan(struct cpu *c, const struct program *p, const struct limits *limits) {
    c->program = p;
    c->limits = *limits;
    for (int i = 0; i < p->n_ops; i++) add_needs(&c->needs, c, &p->ops[i]);
    return (struct footprint){c->needs.weights, lay_out_scratch(c), c->needs.state, c->needs.page};
}

static struct footprint footprint(struct backend *b, const struct program *p, const struct limits *limits) {
    const struct cpu *c = (struct cpu *)b;
    return plan(&(struct cpu){.kernels = c->kernels, .threads = c->threads}, p, limits);
}

static bool map(struct mapping *m, size_t bytes, const char *what, struct error *err) {
    *m = (struct mapping){memory_map(bytes, what, err), bytes};
    if (m->at) memory_prefer_huge_pages(m->at, bytes);
    return m->at != NULL;
}

static bool map_weights(struct cpu *c, size_t bytes, struct error *err) {
    if (!c->base.weights_file) return map(&c->weights, bytes, "weights", err);
    c->weights = (struct mapping){shared_map(c->base.weights_file, bytes, &c->repacked, err), bytes};
    return c->weights.at != NULL;
}

static bool compile(struct backend *b, const struct program *p, const struct limits *limits, struct error *err) {
    struct cpu *c = (struct cpu *)b;
    struct footprint size = plan(c, p, limits);
    if (!map_weights(c, size.weights, err) || !map(&c->scratch, size.scratch, "scratch", err) ||
        !map(&c->states, size.state * limits->slots, "recurrent state", err) ||
        !map(&c->pages, size.page * limits->pages, "KV pages", err))
        return false;
    lay_out_scratch(c);
    c->nodes = allocate(p->n_ops, sizeof *c->nodes);
    struct needs before = {0};
    for (int i = 0; i < p->n_ops; add_needs(&before, c, &p->ops[i++])) {
        const struct op *op = &p->ops[i];
        c->nodes[i] =
            (struct node){op, c->weights.at + before.weights, .page_at = before.page, .state_at = before.state};
        if (op_calls[op->kind]->load) op_calls[op->kind]->load(c, &c->nodes[i]);
    }
    return !b->weights_file || c->repacked || shared_publish(b->weights_file, c->weights.at, size.weights, err);
}

static void begin_step(struct cpu *c, const struct batch *batch) {
    c->batch = batch;
    c->n_rows = c->n_out = 0;
    for (int i = 0; i < batch->n_spans; i++) {
        const struct span *s = &batch->spans[i];
        const int *tokens = s->tokens ? s->tokens : &c->last_sampled[s->slot];
        memcpy(cpu_tokens(c, s->slot) + s->pos, tokens, sizeof(int) * s->n_rows);
        c->first_rows[i] = c->n_rows;
        for (int row = 0; row < s->n_rows; row++) {
            if (row >= s->n_rows - s->n_out) c->out_rows[c->n_out++] = c->n_rows;
            c->rows[c->n_rows++] = (struct row){s, s->pos + row};
        }
    }
}

static bool submit(struct backend *b, const struct batch *batch, struct error *err) {
    struct cpu *c = (struct cpu *)b;
    batch_check(batch, c->program, &c->limits);
    if (batch->fill_masks) batch->fill_masks(batch->context);
    begin_step(c, batch);
    for (int i = 0; i < c->program->n_ops && (c->n_out || !c->program->values[i].selected); i++) {
        double start = b->op_seconds ? clock_seconds() : 0;
        op_calls[c->program->ops[i].kind]->run(&(struct job){c, &c->nodes[i]});
        if (b->op_seconds) b->op_seconds[i] += clock_seconds() - start;
    }
    return true;
}

static bool wait_done(struct backend *b, struct error *err) {
    return true;
}

/* Every page is mapped already, and takes memory when it is first written. */
static bool reserve(struct backend *b, int n, struct error *err) {
    assert(n <= ((struct cpu *)b)->limits.pages);
    return true;
}

static bool seq_save(struct backend *b, int slot, void *state, struct error *err) {
    struct cpu *c = (struct cpu *)b;
    if (c->needs.state) memcpy(state, c->states.at + c->needs.state * slot, c->needs.state);
    return true;
}

static bool seq_load(struct backend *b, int slot, const void *state, const int *tokens, int n, struct error *err) {
    struct cpu *c = (struct cpu *)b;
    if (c->needs.state) memcpy(c->states.at + c->needs.state * slot, state, c->needs.state);
    memcpy(cpu_tokens(c, slot), tokens, sizeof(int) * n);
    return true;
}

static bool page_save(struct backend *b, int page, void *kv, struct error *err) {
    struct cpu *c = (struct cpu *)b;
    memcpy(kv, c->pages.at + c->needs.page * page, c->needs.page);
    return true;
}

static bool page_load(struct backend *b, int page, const void *kv, struct error *err) {
    struct cpu *c = (struct cpu *)b;
    memcpy(c->pages.at + c->needs.page * page, kv, c->needs.page);
    return true;
}

/* Weights that another process has loaded need no more of it. */
static size_t free_memory(struct backend *b) {
    return platform_free_memory() + (b->weights_file ? shared_bytes(b->weights_file) : 0);
}

static void close_cpu(struct backend *b) {
    struct cpu *c = (struct cpu *)b;
    team_free(c->team);
    struct mapping all[] = {c->weights, c->pages, c->states, c->scratch};
    for (int i = 0; i < COUNT(all); i++) memory_unmap(all[i].at, all[i].bytes);
    free(c->nodes);
    free(c);
}

struct backend *cpu_open(const struct backend_options *options, struct error *err) {
    static const struct backend_calls calls = {close_cpu, free_memory, cpu_read_bandwidth, footprint, compile,
                                               reserve,   submit,      wait_done,          seq_save,  seq_load,
                                               page_save, page_load};
    const struct kernels *kernels = kernels_choose(options->kernels, err);
    struct team *team = kernels ? team_create(options->threads, err) : NULL;
    if (!team) return NULL;
    struct cpu *c = allocate(1, sizeof *c);
    *c = (struct cpu){{&calls, "cpu", .kv_type = "f16", .chunk_rows = CHUNK_ROWS, .shares_weights = true},
                      kernels,
                      team,
                      .threads = options->threads};
    char chip[96];
    platform_cpu_name(chip, sizeof chip);
    snprintf(c->base.description, sizeof c->base.description, "%s, %d thread%s, %s kernels", chip, c->threads,
             c->threads == 1 ? "" : "s", kernels->name);
    return &c->base;
}
