#include "backend/check/driver.h"

#include <stdlib.h>
#include <string.h>

#include "backend/ref/ref.h"

enum { MAX_SPANS = 64, RESERVE_STEP = 3, INPUTS_PER_SPAN = 5 };

struct sequence {
    int slot;   /* or -1 */
    int pos;    /* of its next span */
    int *pages; /* [n_pages] */
    int n_pages;
    struct sampling sampling;
    int mask_tokens;
};

/* A span from its making until its results are in. It owns its arrays. */
struct flight {
    int sequence;
    int kept_end; /* the position of the first rejected draft, or after the span */
    bool chained;
    int *tokens; /* from position 0, rejected drafts included */
    uint32_t *masks;
    struct sampling sampling;
    struct span span; /* without its inputs */
};

struct queued {
    struct flight flights[MAX_SPANS];
    int n, rows;
};

/* The slots or pages that no sequence holds. */
struct pool {
    int *free;
    int n;
};

struct driver {
    const struct run *run;
    struct backend *backend;
    struct limits limits;
    struct footprint size;
    struct sequence *sequences;
    struct pool slots, pages;
    int reserved;
    struct queued queue[BACKEND_QUEUE + 1]; /* a ring: those submitted, then the one being made */
    int submitted, waited;
    uint64_t draws;
    struct trace *trace;
    bool ok;
    struct error *err;
};

/* Copies of a batch's inputs, which are spoiled as soon as submit() returns. */
struct loans {
    void *copies[MAX_SPANS * INPUTS_PER_SPAN + 1];
    size_t bytes[MAX_SPANS * INPUTS_PER_SPAN + 1];
    int n;
};

int drive_random(struct driver *d, int n) {
    return (int)(random_bits(3, d->draws++) % (uint64_t)n);
}

int drive_position(const struct driver *d, int sequence) {
    return d->sequences[sequence].pos;
}

int drive_letter(const struct driver *d, int letter) {
    return (int)((int64_t)letter * (d->trace->n_tokens - 1) / (d->run->workload->alphabet - 1));
}

static int token_of(const struct driver *d, uint64_t bits) {
    int alphabet = d->run->workload->alphabet;
    return alphabet ? drive_letter(d, (int)(bits % (uint64_t)alphabet)) : (int)(bits % (uint64_t)d->trace->n_tokens);
}

static int text_at(const struct driver *d, int sequence, int pos) {
    return token_of(d, random_bits(random_bits(4, (uint64_t)sequence), (uint64_t)pos));
}

static int take(struct driver *d, struct pool *pool) {
    int at = drive_random(d, pool->n), taken = pool->free[at];
    pool->free[at] = pool->free[--pool->n];
    return taken;
}

static int take_page(struct driver *d) {
    if (!d->pages.n) {
        for (int i = 0; i < RESERVE_STEP; i++) d->pages.free[d->pages.n++] = d->reserved++;
        d->ok = d->ok && d->backend->calls->reserve(d->backend, d->reserved, d->err);
    }
    return take(d, &d->pages);
}

static size_t mask_words(const struct driver *d) {
    return DIV_UP((size_t)d->trace->n_tokens, 32);
}

static int first_out(const struct span *s) {
    return s->pos + s->n_rows - s->n_out;
}

static uint32_t *make_masks(struct driver *d, int sequence, const struct span *s) {
    uint32_t *masks = allocate(s->n_out * mask_words(d), sizeof *masks);
    for (int row = 0; row < s->n_out; row++) {
        for (int i = 0; i < d->sequences[sequence].mask_tokens; i++) {
            int token = i ? drive_random(d, d->trace->n_tokens) : text_at(d, sequence, first_out(s) + row + 1);
            masks[row * mask_words(d) + token / 32] |= 1u << token % 32;
        }
    }
    return masks;
}

static void *poisoned(size_t count, size_t size) {
    return memset(allocate(count, size), 0xff, count * size); /* NaN as floats, -1 as ints */
}

static struct flight *add_span(struct driver *d, int sequence, struct span s, int n_kept) {
    struct sequence *seq = &d->sequences[sequence];
    struct queued *batch = &d->queue[d->submitted % COUNT(d->queue)];
    int end = seq->pos + s.n_rows;
    assert(batch->n < MAX_SPANS && end <= d->limits.context);
    if (seq->slot < 0) seq->slot = take(d, &d->slots);
    while (seq->n_pages < DIV_UP(end, PAGE_TOKENS)) seq->pages[seq->n_pages++] = take_page(d);

    s.slot = seq->slot;
    s.pos = seq->pos;
    s.sampled = poisoned(s.n_out, sizeof *s.sampled);
    if (!d->run->without_logits) s.logits = poisoned((size_t)s.n_out * d->trace->n_tokens, sizeof *s.logits);
    d->trace->lengths[sequence] = seq->pos += n_kept;

    struct flight *f = &batch->flights[batch->n++];
    *f = (struct flight){.sequence = sequence, .kept_end = seq->pos, .sampling = seq->sampling, .span = s};
    if (seq->mask_tokens) f->masks = make_masks(d, sequence, &s);
    f->tokens = allocate(end, sizeof *f->tokens);
    for (int pos = 0; pos < end; pos++)
        f->tokens[pos] = pos < f->kept_end ? text_at(d, sequence, pos) : token_of(d, random_bits(5, d->draws++));
    batch->rows += s.n_rows;
    return f;
}

void drive_prompt(struct driver *d, int sequence, int n_rows, int n_out) {
    add_span(d, sequence, (struct span){.n_rows = n_rows, .n_out = n_out}, n_rows);
}

void drive_verify(struct driver *d, int sequence, int n_draft, int n_accepted) {
    struct span s = {.n_rows = 1 + n_draft, .n_draft = n_draft, .n_out = 1 + n_draft};
    add_span(d, sequence, s, 1 + n_accepted);
}

void drive_chained(struct driver *d, int sequence) {
    assert(d->sequences[sequence].mask_tokens == 1);
    add_span(d, sequence, (struct span){.n_rows = 1, .n_out = 1}, 1)->chained = true;
}

void drive_sampling(struct driver *d, int sequence, struct sampling sampling, int mask_tokens) {
    d->sequences[sequence].sampling = sampling;
    d->sequences[sequence].mask_tokens = mask_tokens;
}

static void check_token(struct driver *d, const struct flight *f, int row) {
    struct trace *t = d->trace;
    const struct span *s = &f->span;
    const uint32_t *mask = f->masks ? f->masks + row * mask_words(d) : NULL;
    int pos = first_out(s) + row;
    int wanted = ref_sample(s->logits + (size_t)row * t->n_tokens, t->n_tokens, &f->sampling, mask, f->tokens, pos);
    if (s->sampled[row] == wanted || t->wrong_tokens++) return;
    error_set(&t->first_wrong, "sequence %d, position %d (row %d of %d sampled): drew token %d, but its logits give %d",
              f->sequence, pos, row, s->n_out, s->sampled[row], wanted);
}

static void record(struct driver *d, const struct flight *f, int row, int batch_rows) {
    struct trace *t = d->trace;
    const struct span *s = &f->span;
    struct trace_row *kept = &t->rows[f->sequence * t->context + first_out(s) + row];
    *kept = (struct trace_row){.token = s->sampled[row],
                               .span = {.pos = s->pos, .n_rows = s->n_rows, .n_draft = s->n_draft},
                               .batch_rows = batch_rows};
    if (!s->logits) return;
    size_t bytes = sizeof(float) * t->n_tokens;
    kept->logits = memcpy(allocate(bytes, 1), s->logits + (size_t)row * t->n_tokens, bytes);
}

static void wait_oldest(struct driver *d) {
    struct queued *batch = &d->queue[d->waited++ % COUNT(d->queue)];
    d->ok = d->ok && d->backend->calls->wait(d->backend, d->err);
    for (struct flight *f = batch->flights; f < batch->flights + batch->n; f++) {
        for (int row = 0; d->ok && row < f->span.n_out; row++) {
            if (f->span.logits && !d->run->lengths) check_token(d, f, row);
            if (first_out(&f->span) + row < f->kept_end) record(d, f, row, batch->rows);
        }
        free(f->tokens);
        free(f->masks);
        free(f->span.sampled);
        free(f->span.logits);
    }
    batch->n = batch->rows = 0;
}

static void *lend(struct loans *loans, const void *items, size_t count, size_t size) {
    if (!items) return NULL;
    loans->bytes[loans->n] = count * size;
    return loans->copies[loans->n++] = memcpy(allocate(count, size), items, count * size);
}

static struct span with_inputs(const struct driver *d, const struct flight *f, struct loans *loans) {
    struct span s = f->span;
    s.pages = lend(loans, d->sequences[f->sequence].pages, DIV_UP(s.pos + s.n_rows, PAGE_TOKENS), sizeof *s.pages);
    if (!f->chained) s.tokens = lend(loans, f->tokens + s.pos, s.n_rows, sizeof *s.tokens);
    if (!s.n_out) return s;
    struct sampling sampling = f->sampling;
    sampling.biases = lend(loans, sampling.biases, sampling.n_biases, sizeof *sampling.biases);
    s.sampling = lend(loans, &sampling, 1, sizeof sampling);
    s.masks = lend(loans, f->masks, s.n_out * mask_words(d), sizeof *s.masks);
    return s;
}

void drive_queue(struct driver *d) {
    struct queued *batch = &d->queue[d->submitted % COUNT(d->queue)];
    if (!batch->n) return;
    if (d->submitted - d->waited == BACKEND_QUEUE) wait_oldest(d);
    struct loans loans = {0};
    struct span spans[MAX_SPANS];
    for (int i = 0; i < batch->n; i++) spans[i] = with_inputs(d, &batch->flights[i], &loans);
    struct batch lent = {lend(&loans, spans, batch->n, sizeof *spans), batch->n};
    d->ok = d->ok && d->backend->calls->submit(d->backend, &lent, d->err);
    d->submitted++;
    void *(*volatile spoil)(void *, int, size_t) = memset; /* or the compiler drops it, as free() follows */
    for (int i = 0; i < loans.n; i++) {
        spoil(loans.copies[i], 0, loans.bytes[i]);
        free(loans.copies[i]);
    }
}

void drive_step(struct driver *d) {
    drive_queue(d);
    while (d->waited < d->submitted) wait_oldest(d);
}

static void move_state(struct driver *d, int sequence) {
    struct sequence *seq = &d->sequences[sequence];
    int slot = take(d, &d->slots), *tokens = allocate(seq->pos, sizeof *tokens);
    for (int pos = 0; pos < seq->pos; pos++) tokens[pos] = text_at(d, sequence, pos);
    void *state = poisoned(d->size.state, 1);
    d->ok = d->ok && d->backend->calls->seq_save(d->backend, seq->slot, state, d->err) &&
            d->backend->calls->seq_load(d->backend, slot, state, tokens, seq->pos, d->err);
    free(state);
    free(tokens);
    d->slots.free[d->slots.n++] = seq->slot;
    seq->slot = slot;
}

static void move_page(struct driver *d, int *page) {
    int target = take_page(d);
    void *kv = poisoned(d->size.page, 1);
    d->ok = d->ok && d->backend->calls->page_save(d->backend, *page, kv, d->err) &&
            d->backend->calls->page_load(d->backend, target, kv, d->err);
    free(kv);
    d->pages.free[d->pages.n++] = *page;
    *page = target;
}

void drive_move(struct driver *d, int sequence) {
    struct sequence *seq = &d->sequences[sequence];
    move_state(d, sequence);
    for (int i = 0; i < seq->n_pages; i++) move_page(d, &seq->pages[i]);
}

void drive_end(struct driver *d, int sequence) {
    struct sequence *seq = &d->sequences[sequence];
    while (seq->n_pages) d->pages.free[d->pages.n++] = seq->pages[--seq->n_pages];
    d->slots.free[d->slots.n++] = seq->slot;
    seq->slot = -1;
}

static void feed_whole(struct driver *d, const int *lengths) {
    for (int i = 0; i < d->trace->sequences; i++) {
        if (!lengths[i]) continue;
        drive_prompt(d, i, lengths[i], lengths[i]);
        drive_step(d);
        drive_end(d, i);
    }
}

static void play(struct driver *d) {
    int n = d->trace->sequences;
    d->sequences = allocate(n, sizeof *d->sequences);
    for (int i = 0; i < n; i++) {
        int *pages = allocate(DIV_UP(d->limits.context, PAGE_TOKENS), sizeof *pages);
        d->sequences[i] = (struct sequence){.slot = -1, .pages = pages, .sampling = SAMPLING_GREEDY};
    }
    d->pages.free = allocate(d->limits.pages, sizeof *d->pages.free);
    d->slots.free = allocate(d->limits.slots, sizeof *d->slots.free);
    for (; d->slots.n < d->limits.slots; d->slots.n++) d->slots.free[d->slots.n] = d->slots.n;

    if (d->run->lengths) feed_whole(d, d->run->lengths);
    else d->run->workload->run(d);
    drive_step(d);

    for (int i = 0; i < n; i++) free(d->sequences[i].pages);
    free(d->sequences);
    free(d->pages.free);
    free(d->slots.free);
}

bool drive(const struct run *run, struct trace *trace, struct error *err) {
    struct limits limits = run->workload->limits;
    if (run->lengths) limits = (struct limits){1, limits.context, .rows = limits.context, .out_rows = limits.context};
    limits.pages = limits.slots * DIV_UP(limits.context, PAGE_TOKENS) + RESERVE_STEP;
    int n = run->workload->sequences;
    *trace = (struct trace){.sequences = n,
                            .context = limits.context,
                            .n_tokens = program_sampler(run->program)->n_tokens,
                            .rows = allocate((size_t)n * limits.context, sizeof *trace->rows),
                            .lengths = allocate(n, sizeof *trace->lengths)};
    struct backend *b = backend_open(run->device, run->threads, err);
    if (!b) return false;
    struct driver d = {.run = run, .backend = b, .limits = limits, .trace = trace, .err = err};
    d.size = b->calls->footprint(b, run->program, &limits);
    d.ok = b->calls->compile(b, run->program, &limits, err);
    if (d.ok) play(&d);
    backend_close(b);
    return d.ok;
}

void trace_free(struct trace *trace) {
    for (int i = 0; i < trace->sequences * trace->context; i++) free(trace->rows[i].logits);
    free(trace->rows);
    free(trace->lengths);
    *trace = (struct trace){0};
}
