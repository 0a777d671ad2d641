/* What a step of decode rows costs by its number of rows, learned from the steps that run.
 *
 * No formula fits: a GPU's cost rises in stairs, experts pay for every row, and a CPU gets only its first few for
 * nothing. So there is a table, for each power of two of the sequences in a step. What slows all steps alike (longer
 * contexts, other programs) is kept apart from it. Untried sizes are guessed cheap so that they get tried, and old
 * figures are forgotten so that they get tried again. */
#pragma once

#include <stdbool.h>

enum { COSTS_MAX_ROWS = 256 };

struct costs;

struct costs *costs_create(void);
void costs_free(struct costs *c);

/* Fills cost[n_spans] to cost[max_rows], in plain steps, so the first is 1. Returns false, with nothing filled, while
 * it takes plain steps to know that. */
bool costs_estimate(const struct costs *c, int n_spans, int max_rows, double *cost);

/* `drafting` is what else the step did, in plain steps. */
void costs_learn(struct costs *c, int n_spans, int rows, double drafting, double seconds);
