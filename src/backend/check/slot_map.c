/* Hands out slots, KV pages and snapshots to the checks' sequences, and moves sequences between them. */
#include "backend/check/slot_map.h"

#include <stdlib.h>
#include <string.h>

#include "backend/split.h"

enum { RESERVE_STEP = 3 };

void *poisoned(size_t count, size_t size) {
    return memset(allocate(count, size), 0xff, count * size);
}

/* Returns a pool with capacity `room` that holds the numbers below `n`. */
static struct pool pool_of(int room, int n) {
    struct pool pool = {allocate(room, sizeof *pool.free), n};
    for (int i = 0; i < n; i++) pool.free[i] = i;
    return pool;
}

int pool_take(struct driver *d, struct pool *pool) {
    assert(pool->n > 0);
    int at = drive_random(d, pool->n), taken = pool->free[at];
    pool->free[at] = pool->free[--pool->n];
    return taken;
}

static void pool_give(struct pool *pool, int item) {
    pool->free[pool->n++] = item;
}

/* A device that kept 16 bits instead of KV_Q8's would be within the tolerance. ref keeps floats under either type. */
static void check_pages_shrink(struct driver *d, struct limits limits) {
    struct backend *b = d->slot_map.backend;
    limits.kv = KV_BF16;
    if (strcmp(b->name, "ref") != 0 && d->slot_map.size.page >= b->calls->footprint(b, d->run->program, &limits).page)
        d->ok = fail(d->err, "a page of 8-bit KV is no smaller than one of 16 bits");
}

/* A device that kept every weight resident would give the same bits. */
static void check_weights_move(struct driver *d, struct limits limits) {
    struct backend *b = d->slot_map.backend;
    limits.expert_slots = limits.streamed_ops = 0;
    if (d->slot_map.size.host <= b->calls->footprint(b, d->run->program, &limits).host)
        d->ok = fail(d->err, "no weights have moved to the host");
}

void slot_map_open(struct driver *d, struct limits limits) {
    limits.pages = limits.slots * DIV_UP(limits.context, PAGE_TOKENS) + RESERVE_STEP;
    limits.kv = d->run->kv;
    limits.expert_slots = d->run->expert_slots;
    limits.streamed_ops = d->run->streamed_ops;
    limits.pageable = d->run->pageable && limits_move_weights(&limits);
    limits.offload |= limits_move_weights(&limits) && !limits.pageable; /* as in a plan */
    const char *device = d->on_other_device ? d->run->other_device : d->run->device;
    struct backend *b = d->ok ? backend_open(device, d->run->threads, d->err) : NULL;
    d->slot_map = (struct slot_map){b,
                                    limits,
                                    .slots = pool_of(limits.slots, limits.slots),
                                    .pages = pool_of(limits.pages, 0),
                                    .snapshots = pool_of(limits.snapshots, limits.snapshots),
                                    .holders = allocate(limits.pages, sizeof(int))};
    d->ok = b != NULL;
    if (b) d->slot_map.size = b->calls->footprint(b, d->run->program, &limits);
    if (!d->slot_map.size.state != !d->slot_map.size.snapshot && limits.snapshots)
        d->ok = fail(d->err, "the footprint has state but no snapshot, or the reverse");
    if (b && limits.kv == KV_Q8) check_pages_shrink(d, limits);
    if (b && limits_move_weights(&limits)) check_weights_move(d, limits);
    if (b && d->run->other_device && !d->on_other_device && split_count_shards(d->run->program, b->split_cards) < 2)
        d->ok = fail(d->err, "the model is not split");
    CALL(d, compile, d->run->program, &limits);
    if (b && b->warning.text[0]) d->ok = fail(d->err, "%s", b->warning.text);
}

/* So would one that read every expert from the host. */
static void check_cache_was_used(struct driver *d) {
    struct link_traffic counts = d->slot_map.backend->traffic;
    if (!counts.hits || !counts.misses)
        d->ok = fail(d->err, "the expert cache had %.0f hits and %.0f misses", counts.hits, counts.misses);
}

void slot_map_close(struct driver *d) {
    if (d->ok && d->run->expert_slots) check_cache_was_used(d);
    backend_close(d->slot_map.backend);
    free(d->slot_map.slots.free);
    free(d->slot_map.pages.free);
    free(d->slot_map.snapshots.free);
    free(d->slot_map.holders);
}

static int take_page(struct driver *d) {
    struct slot_map *s = &d->slot_map;
    if (!s->pages.n) {
        for (int i = 0; i < RESERVE_STEP; i++) pool_give(&s->pages, s->reserved++);
        CALL(d, reserve, s->reserved);
    }
    int page = pool_take(d, &s->pages);
    s->holders[page] = 1;
    return page;
}

void slot_map_take(struct driver *d, struct sequence *seq, int end) {
    if (seq->slot < 0) seq->slot = pool_take(d, &d->slot_map.slots);
    while (seq->n_pages < DIV_UP(end, PAGE_TOKENS)) seq->pages[seq->n_pages++] = take_page(d);
}

static void release(struct driver *d, int slot, const int *pages, int n_pages) {
    for (int i = 0; i < n_pages; i++)
        if (!--d->slot_map.holders[pages[i]]) pool_give(&d->slot_map.pages, pages[i]);
    pool_give(&d->slot_map.slots, slot);
}

void drive_end(struct driver *d, int sequence) {
    struct sequence *seq = &d->sequences[sequence];
    release(d, seq->slot, seq->pages, seq->n_pages);
    seq->slot = -1;
    seq->n_pages = 0;
}

struct saved_state drive_snapshot(struct driver *d, int sequence, int pos) {
    int snapshot = pool_take(d, &d->slot_map.snapshots);
    if (d->slot_map.size.snapshot) CALL(d, snapshot_take, d->sequences[sequence].slot, pos, snapshot);
    return (struct saved_state){sequence, pos, snapshot};
}

void drive_resume(struct driver *d, struct saved_state from, int sequence) {
    const struct sequence *old = &d->sequences[from.sequence];
    struct sequence *seq = &d->sequences[sequence];
    int *text = memcpy(text_of(d->trace, sequence), text_of(d->trace, from.sequence), from.pos * sizeof *text);
    int whole = from.pos / PAGE_TOKENS;
    for (; seq->n_pages < whole; seq->n_pages++)
        d->slot_map.holders[seq->pages[seq->n_pages] = old->pages[seq->n_pages]]++;
    slot_map_take(d, seq, seq->pos = from.pos);
    if (seq->n_pages > whole) CALL(d, page_copy, old->pages[whole], seq->pages[whole]);
    CALL(d, restore, seq->slot, from.snapshot, text, from.pos);
    pool_give(&d->slot_map.snapshots, from.snapshot);
}

/* Returns the sequence's snapshot and then its pages, for swap_in() to free. */
static char *swap_out(struct driver *d, int sequence) {
    struct sequence *seq = &d->sequences[sequence];
    struct footprint size = d->slot_map.size;
    char *saved = poisoned(size.snapshot + size.page * seq->n_pages, 1);
    int snapshot = drive_snapshot(d, sequence, seq->pos).snapshot;
    if (size.snapshot) CALL(d, snapshot_save, snapshot, saved);
    pool_give(&d->slot_map.snapshots, snapshot);
    for (int i = 0; i < DIV_UP(seq->pos, PAGE_TOKENS); i++)
        CALL(d, page_save, seq->pages[i], saved + size.snapshot + size.page * i);
    seq->slot = -1;
    seq->n_pages = 0;
    return saved;
}

static void swap_in(struct driver *d, int sequence, char *saved) {
    struct sequence *seq = &d->sequences[sequence];
    struct footprint size = d->slot_map.size;
    slot_map_take(d, seq, seq->pos);
    for (int i = 0; i < seq->n_pages; i++) CALL(d, page_load, seq->pages[i], saved + size.snapshot + size.page * i);
    int snapshot = pool_take(d, &d->slot_map.snapshots);
    if (size.snapshot) CALL(d, snapshot_load, snapshot, saved);
    CALL(d, restore, seq->slot, snapshot, text_of(d->trace, sequence), seq->pos);
    pool_give(&d->slot_map.snapshots, snapshot);
    free(saved);
}

void drive_move(struct driver *d, int sequence) {
    struct sequence old = d->sequences[sequence];
    int *pages = memcpy(allocate(old.n_pages, sizeof *pages), old.pages, old.n_pages * sizeof *pages);
    swap_in(d, sequence, swap_out(d, sequence));
    release(d, old.slot, pages, old.n_pages);
    free(pages);
}

void drive_reopen(struct driver *d) {
    int n = d->trace->sequences;
    char **saved = allocate(n, sizeof *saved);
    for (int i = 0; i < n; i++)
        if (d->sequences[i].slot >= 0) saved[i] = swap_out(d, i);
    struct footprint before = d->slot_map.size;
    struct limits l = d->slot_map.limits;
    slot_map_close(d);
    d->on_other_device = d->run->other_device && !d->on_other_device;
    slot_map_open(d, (struct limits){l.slots + 2, l.context + 100, 0, l.rows + 70, l.out_rows + 9,
                                     MIN(l.draft + 11, BACKEND_MAX_DRAFT), l.snapshots + 1, .offload = !l.offload});
    if (d->ok && (before.page != d->slot_map.size.page || before.snapshot != d->slot_map.size.snapshot))
        d->ok = fail(d->err, "the size of a page or a snapshot depends on the limits");
    d->slot_map.size = before;
    for (int i = 0; i < n; i++)
        if (saved[i]) swap_in(d, i, saved[i]);
    free(saved);
}
