/* Plays the engine's part: feeds sequences of seeded text to a back end, and keeps what comes back.
 *
 * A sequence's text depends only on its number, so a row has one right answer, whatever spans led to it. Slots and
 * pages are handed out in a shuffled order and reused dirty, and reserve() grows a few pages at a time. Results are
 * poisoned before a submit and inputs after it. Every sampled token is compared with ref_sample() of the device's own
 * logits. After a call to the back end has failed, no more are made. */
#pragma once

#include "backend/backend.h"

struct driver;

struct workload {
    void (*run)(struct driver *d);
    int sequences;
    struct limits limits; /* but for `pages`, which follows from the rest */
    int alphabet;         /* 0, or how many different tokens the text has */
};

/* A row that was sampled from and, if it was a draft, accepted. */
struct trace_row {
    int token;
    float *logits;    /* [n_tokens], or NULL if they were not asked for */
    struct span span; /* its counts, for reports; n_rows is 0 where there is no such row */
    int batch_rows;
};

struct trace {
    int sequences, context, n_tokens;
    struct trace_row *rows; /* [sequences, context] */
    int *lengths;           /* [sequences]: the positions reached */
    int wrong_tokens;       /* that differ from ref_sample()'s */
    struct error first_wrong;
};

struct run {
    const char *device;
    int threads;
    const struct program *program;
    const struct workload *workload;
    bool without_logits;
    const int *lengths; /* NULL, or to pass over the workload's spans and feed this much of each text in one chunk */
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

/* For later spans; at first greedy with no masks. A row's mask allows the text's next token and mask_tokens - 1 more,
 * drawn at random. The biases must last until the step. */
void drive_sampling(struct driver *d, int sequence, struct sampling sampling, int mask_tokens);

/* Between steps: moves a sequence to another slot and other pages by saving and loading, or gives them up for good. */
void drive_move(struct driver *d, int sequence);
void drive_end(struct driver *d, int sequence);

int drive_position(const struct driver *d, int sequence); /* of its next span */
int drive_letter(const struct driver *d, int letter);     /* the token that a letter of the alphabet stands for */
int drive_random(struct driver *d, int n);                /* seeded, in [0, n) */
