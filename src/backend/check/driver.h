/* The checks' driver stands in for the engine. It feeds sequences of seeded text to a back end, and keeps what comes
 * back.
 *
 * A row has one right answer, whatever spans led to it. Slots, pages and snapshots are handed out in a shuffled order
 * and reused dirty, and reserve() grows a few pages at a time. Results are poisoned before a submit and inputs after
 * it. Every token that is sampled or drafted is compared with ref_sample() of the device's own logits. After a call to
 * the back end has failed, no more are made. */
#pragma once

#include "backend/backend.h"

struct driver;

struct workload {
    void (*run)(struct driver *d);
    int sequences;
    struct limits limits; /* but for `pages`, which follows from the rest, and `kv`, which is the run's */
    int alphabet;         /* 0, or how many different tokens the text has */
};

/* A DFlash block gives this many draws at most: its hidden rows, its candidates' logits and its `projected`. */
enum { BLOCK_DRAWS = 3 };

/* Logits that came back, for the trunk or one step of the drafter. */
struct trace_draw {
    int token;
    float *logits; /* [width], or NULL if they were not asked for. With FIELDS_HIDDEN, the trunk's is a hidden row */
    int width;
    float margin; /* in a replay, from ref_margins() */
};

/* A row that was sampled from and, if it was a draft, accepted. */
struct trace_row {
    struct trace_draw *draws; /* the trunk's, then those of the drafter if it started here; NULL if there is no row */
    int n_draws;
    uint64_t seed;    /* that they were drawn with */
    struct span span; /* its counts, for reports */
    int batch_rows;
};

struct trace {
    int sequences, context, n_tokens;
    struct trace_row *rows; /* [sequences, context] */
    int *text;              /* [sequences, context + 1]: seeded, but for accepted drafts and shared prefixes */
    int *lengths;           /* [sequences]: the positions reached */
    int wrong_tokens;       /* that differ from ref_sample()'s */
    struct error first_wrong;
};

/* Who chooses drafts. A drafter takes three spans in four. */
enum drafting {
    DRAFTS_GIVEN,
    DRAFTS_BY_SAMPLING, /* the drafter, with the sequence's own settings */
    DRAFTS_BY_NOISE,    /* the drafter, at a temperature so high that every device draws the same ones */
};

/* Which of a span's optional fields a run uses. */
enum span_fields {
    FIELDS_NONE,
    FIELDS_REDUNDANT, /* tokens' own embeddings as inputs, plain positions as rope, and hidden rows that are ignored */
    FIELDS_IMAGES,    /* other rows as inputs, and positions on three axes with a shift after them */
    FIELDS_HIDDEN,    /* hidden rows, which are recorded in place of the trunk's logits. Some spans sample nothing */
};

struct run {
    const char *device;
    const char *other_device; /* NULL, or one that takes turns with it at each drive_reopen() */
    int threads;
    const struct program *program;
    const struct workload *workload;
    enum drafting drafting;
    enum span_fields fields;
    enum kv_type kv;
    int expert_slots, streamed_ops;
    bool pageable;
    bool without_logits;

    /* NULL, or for ref to pass over the workload's spans and feed this trace's texts one by one, in chunks that are cut
     * only where the drafter ran. */
    const struct trace *replay;
};

/* Opens the device for one run. Release the trace with trace_free() even after a failure. */
bool drive(const struct run *run, struct trace *trace, struct error *err);
void trace_free(struct trace *trace);

/* These add a sequence's next span to the batch. Its first takes a slot. */
void drive_prompt(struct driver *d, int sequence, int n_rows, int n_out);
void drive_verify(struct driver *d, int sequence, int n_draft, int n_accepted); /* with no drafts, a decode */
void drive_chained(struct driver *d, int sequence); /* a decode with tokens = NULL: needs masks of one token */

/* Submits the batch, if it has spans. drive_queue() waits only for room in the queue, drive_step() for everything. */
void drive_queue(struct driver *d);
void drive_step(struct driver *d);

/* Sets the sampling of a sequence's later spans, which starts as greedy with no masks. A row's mask allows the text's
 * next token and mask_tokens - 1 more, drawn at random. The biases must last until the step. */
void drive_sampling(struct driver *d, int sequence, struct sampling sampling, int mask_tokens);
void drive_draft_tokens(struct driver *d, int n); /* for later batches */

/* A sequence's state at one position, in a snapshot. */
struct saved_state {
    int sequence, pos, snapshot;
};

/* Adds a snapshot point to the span that was added last. */
struct saved_state drive_snapshot_point(struct driver *d, int pos);

/* The remaining calls are for between steps. drive_resume() uses up a saved state: a new sequence continues from it
 * with a text of its own, sharing whole pages with the old one, which must not have ended or moved. */
struct saved_state drive_snapshot(struct driver *d, int sequence, int pos);
void drive_resume(struct driver *d, struct saved_state from, int sequence);
void drive_move(struct driver *d, int sequence); /* through the host's memory, to another slot and other pages */
void drive_reopen(struct driver *d);             /* moves all sequences to a new back end with other limits */
void drive_end(struct driver *d, int sequence);

int drive_position(const struct driver *d, int sequence); /* of its next span */
int drive_letter(const struct driver *d, int letter);     /* the token that a letter of the alphabet stands for */
int drive_random(struct driver *d, int n);                /* seeded, in [0, n) */
