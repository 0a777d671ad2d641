/* The reference back end: scalar f32 on the weights as stored, with sums in f64. It is the readable definition of
 * every op and the oracle for the other back ends, so it shares no arithmetic with them and makes no attempt at speed.
 */
#pragma once

#include "backend/backend.h"

/* One span on its way through the program. Spans do not interact, so a batch runs them one after another. */
struct ref_run {
    const struct program *program;
    const struct span *span;
    float **buffers;   /* by buffer: [rows, the value's width] */
    const int *tokens; /* the slot's whole sequence, this span included */
    float *kv;         /* [pages, page_floats] */
    size_t page_floats;
    float *state; /* the slot's, [versions, state_floats]: version i is that after row i of a draft span */
    size_t state_floats;
    int version; /* the one that this span starts from */
};

/* What an op keeps between steps, in floats: for each KV page, and for each version of a slot's state. */
size_t ref_page_floats(const struct op *op);
size_t ref_state_floats(const struct op *op);

/* Runs one op, and moves run->kv and run->state past its share of them. */
void ref_run_op(struct ref_run *run, const struct op *op);

/* `tokens` is the sequence up to and including `position`. With every token dropped, the answer is 0. */
int ref_sample(const float *logits, int n_tokens, const struct sampling *s, const uint32_t *mask, const int *tokens,
               int position);
