/* Takes a few hundred random tokens through a model, to learn how large the inputs in each column of each matrix are,
 * and so what a rounding error there costs. Weights are read as they are reached and none are kept: memory holds those
 * tokens' activations, one sequence's state, and the costs. */
#pragma once

#include "model/inventory.h"

struct rehearsal;

/* Is called before each op, with bytes of weights. False ends the rehearsal early, which is no failure. */
typedef bool rehearsal_progress(void *context, int64_t done, int64_t total);

/* The inventory must outlive the result, which does not depend on `threads`. */
struct rehearsal *rehearse(const struct inventory *inventory, int threads, rehearsal_progress *progress, void *context,
                           struct error *err);
void rehearsal_free(struct rehearsal *r);

/* [m->cols], for a matrix of the inventory. NULL if it multiplied too few rows, or ones that had overflowed. */
const float *rehearsal_costs(const struct rehearsal *r, const struct matrix *m);

/* A stored matrix, to be read as 16-bit floats. */
static inline struct matrix as_halves(struct matrix m) {
    m.layout = m.stored.group ? (struct layout){16, 0, DTYPE_F16} : layout_for(m.stored);
    return m;
}
