/* The reference back end: scalar f32 on the weights as stored, with sums in f64. It is the readable definition of
 * every op and the oracle for the other back ends, so it shares no arithmetic with them and makes no attempt at speed.
 */
#pragma once

#include "backend/backend.h"

/* `tokens` is the sequence up to and including `position`. With every token dropped, the answer is 0. */
int ref_sample(const float *logits, int n_tokens, const struct sampling *s, const uint32_t *mask, const int *tokens,
               int position);

/* How narrowly the last span's choices of experts and blocks fell: a number for each row, then one for each step of
 * the drafter. It is the least change in a router's logit, or in a block's score over sqrt(heads * dim), that would
 * have made another choice. */
const float *ref_margins(const struct backend *ref);
