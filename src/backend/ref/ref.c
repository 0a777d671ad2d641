#include "backend/ref/ref.h"

#include <stdlib.h>
#include <string.h>

#include "base/platform.h"

/* A slot's state starts with this. Rollback is by brute force: a whole version of the state for each draft row. */
struct state_head {
    int first_end; /* the position after the rows that version 0 has taken in */
    int n_draft;   /* how many versions follow it */
};

struct ref {
    struct backend base;
    const struct program *program;
    struct limits limits;
    struct footprint size;
    size_t state_floats; /* in one version */
    char *memory;        /* one mapping for all that follows */
    size_t memory_bytes;
    float **buffers;
    float *kv;         /* [pages, size.page] */
    char *states;      /* [slots, size.state] */
    int *tokens;       /* [slots, context] */
    int *last_sampled; /* [slots] */
};

static size_t total(const struct program *p, size_t (*floats_of)(const struct op *op)) {
    size_t sum = 0;
    for (int i = 0; i < p->n_ops; i++) sum += floats_of(&p->ops[i]);
    return sum;
}

static size_t buffer_bytes(struct buffer buffer, const struct limits *limits) {
    return sizeof(float) * buffer.width * (buffer.selected ? limits->out_rows : limits->rows);
}

static struct footprint footprint(struct backend *b, const struct program *p, const struct limits *limits) {
    size_t versions = sizeof(float) * total(p, ref_state_floats) * (1 + limits->draft);
    struct footprint size = {.weights = program_weight_bytes(p),
                             .scratch = sizeof(int) * limits->slots * (limits->context + 1),
                             .state = versions ? sizeof(struct state_head) + versions : 0,
                             .page = sizeof(float) * total(p, ref_page_floats)};
    for (int i = 0; i < p->n_buffers; i++) size.scratch += buffer_bytes(p->buffers[i], limits);
    return size;
}

static bool compile(struct backend *b, const struct program *p, const struct limits *limits, struct error *err) {
    struct ref *r = (struct ref *)b;
    r->program = p;
    r->limits = *limits;
    r->size = footprint(b, p, limits);
    r->state_floats = total(p, ref_state_floats);
    r->memory_bytes = r->size.page * limits->pages + r->size.state * limits->slots + r->size.scratch;
    r->memory = memory_map(r->memory_bytes, "KV, state and scratch", err);
    if (!r->memory) return false;
    r->kv = (float *)r->memory;
    r->states = r->memory + r->size.page * limits->pages;
    r->last_sampled = (int *)(r->states + r->size.state * limits->slots);
    r->tokens = r->last_sampled + limits->slots;
    r->buffers = allocate(p->n_buffers, sizeof *r->buffers);
    char *next = (char *)(r->tokens + (size_t)limits->slots * limits->context);
    for (int i = 0; i < p->n_buffers; next += buffer_bytes(p->buffers[i++], limits)) r->buffers[i] = (float *)next;
    return true;
}

static void run_span(struct ref *r, const struct span *s) {
    int *tokens = r->tokens + (size_t)s->slot * r->limits.context;
    memcpy(tokens + s->pos, s->tokens ? s->tokens : &r->last_sampled[s->slot], sizeof(int) * s->n_rows);
    struct ref_run run = {.program = r->program,
                          .span = s,
                          .buffers = r->buffers,
                          .tokens = tokens,
                          .kv = r->kv,
                          .page_floats = r->size.page / sizeof(float),
                          .state_floats = r->state_floats};
    if (r->size.state) {
        struct state_head *head = (struct state_head *)(r->states + r->size.state * s->slot);
        run.state = (float *)(head + 1);
        run.version = s->pos ? s->pos - head->first_end : 0;
        assert(run.version >= 0 && run.version <= head->n_draft);
        *head = (struct state_head){s->pos + s->n_rows - s->n_draft, s->n_draft};
    }
    for (int i = 0; i < r->program->n_ops; i++) {
        double start = clock_seconds();
        ref_run_op(&run, &r->program->ops[i]);
        if (r->base.op_seconds) r->base.op_seconds[i] += clock_seconds() - start;
    }
    if (s->n_out) r->last_sampled[s->slot] = s->sampled[s->n_out - 1];
}

static bool submit(struct backend *b, const struct batch *batch, struct error *err) {
    struct ref *r = (struct ref *)b;
    batch_check(batch, r->program, &r->limits);
    if (batch->fill_masks) batch->fill_masks(batch->context);
    for (int i = 0; i < batch->n_spans; i++) run_span(r, &batch->spans[i]);
    return true;
}

static bool wait_done(struct backend *b, struct error *err) {
    return true;
}

static bool reserve(struct backend *b, int n, struct error *err) {
    assert(n <= ((struct ref *)b)->limits.pages);
    return true;
}

static bool seq_save(struct backend *b, int slot, void *state, struct error *err) {
    struct ref *r = (struct ref *)b;
    if (r->size.state) memcpy(state, r->states + r->size.state * slot, r->size.state);
    return true;
}

static bool seq_load(struct backend *b, int slot, const void *state, const int *tokens, int n, struct error *err) {
    struct ref *r = (struct ref *)b;
    if (r->size.state) memcpy(r->states + r->size.state * slot, state, r->size.state);
    memcpy(r->tokens + (size_t)slot * r->limits.context, tokens, sizeof(int) * n);
    return true;
}

static bool page_save(struct backend *b, int page, void *kv, struct error *err) {
    struct ref *r = (struct ref *)b;
    memcpy(kv, (char *)r->kv + r->size.page * page, r->size.page);
    return true;
}

static bool page_load(struct backend *b, int page, const void *kv, struct error *err) {
    struct ref *r = (struct ref *)b;
    memcpy((char *)r->kv + r->size.page * page, kv, r->size.page);
    return true;
}

static size_t free_memory(struct backend *b) {
    return platform_free_memory();
}

static double read_bandwidth(struct backend *b) {
    return 0;
}

static void close_ref(struct backend *b) {
    struct ref *r = (struct ref *)b;
    memory_unmap(r->memory, r->memory_bytes);
    free(r->buffers);
    free(r);
}

struct backend *ref_open(const struct backend_options *options, struct error *err) {
    static const struct backend_calls calls = {close_ref, free_memory, read_bandwidth, footprint, compile,   reserve,
                                               submit,    wait_done,   seq_save,       seq_load,  page_save, page_load};
    struct ref *r = allocate(1, sizeof *r);
    r->base = (struct backend){
        .calls = &calls, .name = "ref", .description = "scalar reference", .kv_type = "f32", .chunk_rows = 512};
    return &r->base;
}
