/* Chooses each sequence's drafts for a step: from lookup, from the model's head or none, and how many.
 *
 * A draft row is worth the chance that it and the drafts before it are right. Rows join the step in order of worth, and
 * it keeps as many as give the most expected tokens for its cost. Chances and costs are both measured. The tokens of a
 * reply never depend on its drafts, so the clock may steer all of this. */
#pragma once

#include "engine/sequence.h"

/* BPE ids run from common to rare, so while a text stays among this many, the head drafts from them alone. */
enum { COMMON_TOKENS = 1 << 16 };

struct policy;

/* `warn` may be NULL. */
struct policy *policy_create(struct draft_setup setup, const struct program *program, const struct limits *limits,
                             void (*warn)(const char *text));
void policy_free(struct policy *p);

struct draft_setup policy_setup(const struct policy *p); /* as it is now, with `max` settled */

/* Sets `draft` in each of a step's decoding sequences, and returns whether any has one. For a sequence with a row in
 * flight, that is a forecast of the choice after it. */
bool policy_choose(struct policy *p, struct sequence *const *sequences, int n);

int policy_draft_tokens(const struct policy *p); /* for the batch of the last choice */

/* Takes in a step that has run, before its sequences do. */
void policy_learn(struct policy *p, const struct span *spans, struct sequence *const *sequences, int n, double seconds);
