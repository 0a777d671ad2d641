/* The back end's slots, with the KV pages that each holds. A slot outlives its request: it keeps the tokens, pages and
 * state for a prompt that starts the same way, until the slot or its pages are needed for something else.
 * Calls that take an `err` move state, so nothing may be in flight. */
#pragma once

#include "engine/pages.h"
#include "engine/sequence.h"

struct slot {
    int index;
    bool busy;
    struct page_table table;
    int checkpoint;         /* the position at which checkpoint_state was saved, or 0 */
    char *checkpoint_state; /* [size.state], on the host */

    /* While it is idle. */
    int *tokens; /* [n_tokens]: what its state and KV have taken in */
    int n_tokens;
    int64_t last_used; /* by slots.clock; 0 if it holds nothing */
};

struct slots {
    struct backend *backend;
    struct footprint size;
    struct page_pool pool;
    struct slot *all;
    int n;
    char *checkpoint_states; /* [n, size.state] */
    int64_t clock;
};

/* For a back end that will be compiled with these limits. */
struct slots *slots_create(struct backend *backend, const struct program *program, const struct limits *limits,
                           struct error *err);
void slots_free(struct slots *s); /* accepts NULL */

/* Whether `n` more pages could be had for running sequences, counting those of idle slots. */
bool slots_have_pages(struct slots *s, int n);

/* Gives a busy slot pages for this many positions, if they can be had. */
bool slots_extend(struct slots *s, struct slot *slot, int positions);

/* Gives a new sequence the idle slot that saves it the most work, and moves its `pos` past that work. There must be an
 * idle slot, and pages for the prompt. */
bool slots_start(struct slots *s, struct sequence *q, struct error *err);

/* Gives a sequence the idle slot that is missed least, emptied, with pages for this many positions. */
void slots_take_empty(struct slots *s, struct sequence *q, int positions);

/* Saves the state if the sequence stands at its request's checkpoint. */
bool slots_checkpoint(struct slots *s, const struct sequence *q, struct error *err);

/* A sequence leaves its slot: for good, handing its tokens over, or for a while, leaving nothing. */
void slots_release(struct slots *s, struct sequence *q);
void slots_vacate(struct slots *s, struct sequence *q);
