/* The work of one step. Prefill, decode, batching and speculation differ only in their spans:
 *
 *     prompt chunk   any n_rows     n_draft 0   n_out 0 or 1 (all rows, to score a text)
 *     decode         one row        n_draft 0   n_out 1
 *     verify         1 + k rows     n_draft k   n_out 1 + k
 *
 * Rollback needs no call. A slot's next span starts anywhere from the first draft row of its last span to just after
 * that span, and its `pos` tells the back end how many drafts survived. Position 0 starts a new sequence. A program
 * without deltanet has only KV, which is overwritten, so there a span may go back to any earlier position. */
#pragma once

#include "backend/sampling.h"

enum { PAGE_TOKENS = 64 }; /* positions in a KV page, which holds them for all layers */

/* Consecutive rows of one sequence. */
struct span {
    int slot;    /* where the sequence's recurrent state and tokens live; at most one span a slot in a batch */
    int pos;     /* position of the first row */
    int n_rows;  /* at least 1 */
    int n_draft; /* the last n_draft rows may be rejected. Either 0 or n_rows - 1 */
    int n_out;   /* sample from the last n_out rows */

    /* [n_rows]. NULL, for one row, means the token that this slot sampled last: the host need not have seen it yet. */
    const int *tokens;
    const int *pages; /* [DIV_UP(pos + n_rows, PAGE_TOKENS)]: the page of each run of PAGE_TOKENS positions */

    const struct sampling *sampling; /* unused if n_out is 0 */
    const uint32_t *masks; /* NULL, or [n_out, DIV_UP(n_tokens, 32)]: bit t % 32 of word t / 32 allows token t */

    /* Results, valid once the batch has been waited for. */
    int *sampled;  /* [n_out] */
    float *logits; /* NULL, or [n_out, n_tokens]: the model's own logits, before step 1 of sampling.h */
};

struct batch {
    const struct span *spans;
    int n_spans;

    /* If set, submit() calls it once before it reads any mask, and as late as it can: where the device runs ahead, the
     * host then works out the masks while the model runs. */
    void (*fill_masks)(void *context);
    void *context;
};
