#include "engine/slots.h"

#include <stdlib.h>

#include "base/platform.h"

struct slots *slots_create(struct backend *backend, const struct program *program, const struct limits *limits,
                           struct error *err) {
    struct footprint size = backend->calls->footprint(backend, program, limits);
    char *states = size.state ? memory_map(size.state * limits->slots, "checkpoints", err) : NULL;
    if (size.state && !states) return NULL;
    struct slots *s = allocate(1, sizeof *s);
    *s = (struct slots){.backend = backend,
                        .size = size,
                        .pool = pool_create(backend, limits->pages),
                        .all = allocate(limits->slots, sizeof *s->all),
                        .n = limits->slots,
                        .checkpoint_states = states};
    for (int i = 0; i < s->n; i++)
        s->all[i] = (struct slot){.index = i,
                                  .table.pages = allocate(DIV_UP(limits->context, PAGE_TOKENS), sizeof(int)),
                                  .checkpoint_state = states ? states + size.state * i : NULL};
    return s;
}

void slots_free(struct slots *s) {
    if (!s) return;
    int pages = s->pool.n_free;
    for (struct slot *slot = s->all; slot < s->all + s->n; slot++) {
        pages += slot->table.n;
        free(slot->table.pages);
        free(slot->tokens);
    }
    assert(pages == s->pool.reserved);
    memory_unmap(s->checkpoint_states, s->size.state * s->n);
    pool_free(&s->pool);
    free(s->all);
    free(s);
}

/* Forgets all but the first `n` positions, which only a sequence that takes the slot can then use. */
static void cut(struct slots *s, struct slot *slot, int n) {
    pool_resize(&s->pool, &slot->table, DIV_UP(n, PAGE_TOKENS));
    if (slot->checkpoint > n) slot->checkpoint = 0;
    free(slot->tokens);
    slot->tokens = NULL;
    slot->n_tokens = 0;
    slot->last_used = 0;
}

/* Of the idle slots with at least this many pages. */
static struct slot *least_recently_used(struct slots *s, int min_pages) {
    struct slot *oldest = NULL;
    for (struct slot *slot = s->all; slot < s->all + s->n; slot++)
        if (!slot->busy && slot->table.n >= min_pages && (!oldest || slot->last_used < oldest->last_used))
            oldest = slot;
    assert(oldest);
    return oldest;
}

bool slots_have_pages(struct slots *s, int n) {
    for (struct slot *slot = s->all; slot < s->all + s->n; slot++)
        if (!slot->busy) n -= slot->table.n;
    pool_grow(&s->pool, n);
    return s->pool.n_free >= n;
}

/* New memory comes first; only when there is none do idle slots lose what they hold. */
static void take_pages(struct slots *s, struct slot *slot, int positions) {
    int pages = DIV_UP(positions, PAGE_TOKENS), missing = pages - slot->table.n;
    pool_grow(&s->pool, missing);
    while (s->pool.n_free < missing) cut(s, least_recently_used(s, 1), 0);
    pool_resize(&s->pool, &slot->table, pages);
}

bool slots_extend(struct slots *s, struct slot *slot, int positions) {
    int missing = DIV_UP(positions, PAGE_TOKENS) - slot->table.n;
    if (missing <= 0) return true;
    if (!slots_have_pages(s, missing)) return false;
    take_pages(s, slot, positions);
    return true;
}

/* How much of the prompt an idle slot spares. The last token is always computed, since its logits are needed. */
static int reusable(const struct slots *s, const struct slot *slot, const struct request *r) {
    int most = r->cold ? 0 : MIN(slot->n_tokens, r->n_prompt - 1), common = 0;
    while (common < most && slot->tokens[common] == r->prompt[common]) common++;
    if (!s->size.state || common == slot->n_tokens) return common;
    return slot->checkpoint <= common ? slot->checkpoint : 0;
}

static void occupy(struct slots *s, struct slot *slot, struct sequence *q, int kept, int positions) {
    cut(s, slot, kept);
    slot->busy = true;
    q->slot = slot;
    take_pages(s, slot, positions);
}

bool slots_start(struct slots *s, struct sequence *q, struct error *err) {
    struct slot *best = least_recently_used(s, 0);
    int reused = 0;
    for (struct slot *slot = s->all; slot < s->all + s->n; slot++) {
        int n = reusable(s, slot, &q->request);
        if (n <= reused) continue;
        best = slot;
        reused = n;
    }
    bool from_checkpoint = s->size.state && reused && reused < best->n_tokens;
    occupy(s, best, q, reused, q->request.n_prompt);
    q->pos = q->timings.cache_n = reused;
    if (!from_checkpoint) return slots_checkpoint(s, q, err);
    return s->backend->calls->seq_load(s->backend, best->index, best->checkpoint_state, q->tokens, reused, err);
}

void slots_take_empty(struct slots *s, struct sequence *q, int positions) {
    occupy(s, least_recently_used(s, 0), q, 0, positions);
}

bool slots_checkpoint(struct slots *s, const struct sequence *q, struct error *err) {
    struct slot *slot = q->slot;
    if (!s->size.state || q->pos != q->request.checkpoint || q->pos == slot->checkpoint) return true;
    slot->checkpoint = q->pos;
    return s->backend->calls->seq_save(s->backend, slot->index, slot->checkpoint_state, err);
}

static struct slot *leave(struct slots *s, struct sequence *q, int kept) {
    struct slot *slot = q->slot;
    cut(s, slot, kept);
    slot->busy = false;
    q->slot = NULL;
    return slot;
}

void slots_release(struct slots *s, struct sequence *q) {
    struct slot *slot = leave(s, q, q->pos);
    slot->tokens = q->tokens;
    slot->n_tokens = q->pos;
    slot->last_used = q->pos ? ++s->clock : 0;
    q->tokens = NULL;
}

void slots_vacate(struct slots *s, struct sequence *q) {
    leave(s, q, 0);
}
