/* Turns a batch into an ordered list of passes, each of which runs some of the program's stages over some spans. The
 * CPU, CUDA and MLX back ends run these passes in order, and may fuse a pass's stages.
 *
 *     draft passes   one for each depth of MTP drafts: MTP to MTP_SAMPLE, over one row of each drafting span
 *     trunk passes   EMBED to SAMPLE, as far as any result is wanted, and then MTP_KV and DFLASH_KV
 *
 * A batch of DFlash blocks is instead one pass, of DFLASH to DFLASH_TOP_K.
 */
#pragma once

#include "backend/backend.h"

/* How a back end wants its batches divided. All zero gives one pass for each depth of drafts, and one of the trunk. */
struct step_rules {
    /* 0, or the most spans in a draft pass. Each group of so many then goes through all its depths before the next
     * group starts, with its deepest spans first, so that a span keeps its row from one pass to the next. */
    int max_draft_spans;

    /* Decode and verify spans share the first trunk pass, and prefill chunks a second. */
    bool separate_prefill;
};

struct step_pass {
    unsigned stages; /* bit k is set if it runs stage k; see pass_runs() */
    const struct span *spans;
    const int *origins; /* [n_spans]: the index in the batch of the span that each one comes from */
    int n_spans;
    int n_tokens; /* it computes logits for, and samples from, only so many tokens */

    /* How many drafts its spans have already. Span i of a draft pass is the row of that depth, and samples the next
     * draft into its origin's `drafted`. Beyond depth 0 its `tokens` is NULL: the pass before it sampled that token. */
    int depth;

    struct op_range part; /* the batch's: a trunk pass skips the ops outside it */
};

struct step {
    struct step_pass *passes;     /* the draft passes come first */
    int n_passes, n_draft_passes; /* a pass of DFlash blocks does not count as a draft pass */

    const struct program *program;
    struct step_rules rules;
    struct span *spans; /* those of all passes, with their origins */
    int *origins, n_spans;
    int *drafting; /* [slots]: scratch */
};

/* Allocates room for any batch within the limits, so that step_plan() allocates nothing. */
void step_init(struct step *step, const struct program *p, const struct limits *limits, struct step_rules rules);
void step_free(struct step *step); /* accepts a zeroed step */

/* Replaces the passes with this batch's. They point to what its spans point to. */
void step_plan(struct step *step, const struct batch *batch);

static inline bool pass_runs(const struct step_pass *pass, enum stage_kind kind) {
    return pass->stages >> kind & 1;
}

/* Returns whether the span is one token and any drafts after it, rather than a prefill chunk. */
static inline bool span_is_decode(const struct span *s) {
    return s->n_rows == 1 + s->n_draft;
}
