#include "engine/swap.h"

#include <string.h>

#include "base/platform.h"

/* It heads one mapping that holds all three parts. */
struct swap {
    size_t bytes;
    int checkpoint, n_pages;
    char *state, *checkpoint_state; /* [size.state] */
    char *kv;                       /* [n_pages, size.page] */
};

static struct swap *swap_create(struct footprint size, int checkpoint, int n_pages, struct error *err) {
    size_t head = ROUND_UP(sizeof(struct swap), 64), bytes = head + 2 * size.state + size.page * n_pages;
    struct swap *swap = memory_map(bytes, "a preempted request", err);
    if (!swap) return NULL;
    char *state = (char *)swap + head;
    *swap = (struct swap){bytes, checkpoint, n_pages, state, state + size.state, state + 2 * size.state};
    return swap;
}

void swap_free(struct swap *swap) {
    if (swap) memory_unmap(swap, swap->bytes);
}

static bool save(struct slots *s, const struct slot *slot, struct swap *swap, struct error *err) {
    struct backend *b = s->backend;
    if (swap->checkpoint) memcpy(swap->checkpoint_state, slot->checkpoint_state, s->size.state);
    for (int i = 0; i < swap->n_pages; i++)
        if (!b->calls->page_save(b, slot->table.pages[i], swap->kv + s->size.page * i, err)) return false;
    return b->calls->seq_save(b, slot->index, swap->state, err);
}

bool swap_out(struct slots *s, struct sequence *q, struct error *err) {
    if (q->pos) {
        q->swap = swap_create(s->size, q->slot->checkpoint, DIV_UP(q->pos, PAGE_TOKENS), err);
        if (!q->swap || !save(s, q->slot, q->swap, err)) return false;
    }
    slots_vacate(s, q);
    return true;
}

bool swap_in(struct slots *s, struct sequence *q, int positions, struct error *err) {
    slots_take_empty(s, q, positions);
    struct backend *b = s->backend;
    struct slot *slot = q->slot;
    struct swap *swap = q->swap;
    slot->checkpoint = swap->checkpoint;
    if (swap->checkpoint) memcpy(slot->checkpoint_state, swap->checkpoint_state, s->size.state);
    for (int i = 0; i < swap->n_pages; i++)
        if (!b->calls->page_load(b, slot->table.pages[i], swap->kv + s->size.page * i, err)) return false;
    if (!b->calls->seq_load(b, slot->index, swap->state, q->tokens, q->pos, err)) return false;
    swap_free(swap);
    q->swap = NULL;
    return true;
}
