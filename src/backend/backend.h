/* The seam between a program and a device.
 *
 * Call order: backend_open, [footprint], compile once, then any of the others from one thread, then backend_close.
 * Up to BACKEND_QUEUE batches may be submitted and not yet waited for; they run, and are waited for, in order. The
 * calls that move state need an empty queue. After a failed submit or wait, only backend_close is allowed. */
#pragma once

#include "backend/batch.h"
#include "backend/program.h"
#include "base/error.h"

enum { BACKEND_QUEUE = 2, BACKEND_MAX_DRAFT = 31 };

/* Bounds on all later batches. Everything but KV pages is allocated for them by compile(). */
struct limits {
    int slots;    /* sequences */
    int context;  /* positions in a sequence */
    int pages;    /* the most that reserve() will be asked for */
    int rows;     /* in a batch */
    int out_rows; /* sampled in a batch */
    int draft;    /* n_draft of a span, up to BACKEND_MAX_DRAFT */
};

/* Device memory, in bytes. */
struct footprint {
    size_t weights;
    size_t scratch;
    size_t state; /* for each slot; also the size of what seq_save writes. 0 for a program without deltanet */
    size_t page;  /* for each KV page; also the size of what page_save writes */
};

struct backend {
    const struct backend_calls *calls;
    char name[16];         /* as --device takes it: "cpu", "cuda:0" */
    char description[160]; /* for people: the chip, and the kernels or threads in use */
    int chunk_rows;        /* the prompt chunk beyond which prefill gets no faster */
    bool runs_ahead;       /* submit() returns before the work is done, so queueing a second batch pays */
    double *op_seconds;    /* NULL, or set to [n_ops] to have steps add each op's time to it, which may slow them */
};

struct backend_calls {
    void (*close)(struct backend *b);
    size_t (*free_memory)(struct backend *b);
    double (*read_bandwidth)(struct backend *b); /* measures it: bytes a second, or 0 if it could not */

    /* What compile() would take, without allocating it. */
    struct footprint (*footprint)(struct backend *b, const struct program *p, const struct limits *limits);

    /* Loads the weights. The program, with the files that its matrices point into, must outlive the back end. */
    bool (*compile)(struct backend *b, const struct program *p, const struct limits *limits, struct error *err);

    /* Makes pages [0, n) usable, at any time. This is the only call after compile() that may allocate. */
    bool (*reserve)(struct backend *b, int n, struct error *err);

    /* Has read everything in the batch by the time it returns. Only `sampled` and `logits` must live until wait(). */
    bool (*submit)(struct backend *b, const struct batch *batch, struct error *err);
    bool (*wait)(struct backend *b, struct error *err);

    /* A slot's recurrent state, pending drafts included, as bytes that only this compiled back end reads. After
     * seq_load, any slot goes on as the saved one would have, given the same KV and its `n` tokens so far. */
    bool (*seq_save)(struct backend *b, int slot, void *state, struct error *err);
    bool (*seq_load)(struct backend *b, int slot, const void *state, const int *tokens, int n, struct error *err);
    bool (*page_save)(struct backend *b, int page, void *kv, struct error *err);
    bool (*page_load)(struct backend *b, int page, const void *kv, struct error *err);
};

struct backend_options {
    int threads; /* at least 1 */
    int index;   /* which GPU */

    /* NULL for the best that the device runs, or a set of kernels by name, to test it or to get around a fault. */
    const char *kernels;
};

/* `device` is cpu, ref, cuda or cuda:N. cpu and cuda may be followed by /KERNELS, as in cpu/avx2.
 * 0 threads means one for each core granted. */
struct backend *backend_open(const char *device, int threads, struct error *err);
void backend_close(struct backend *b); /* accepts NULL */

/* Asserts the rules of batch.h. Each back end's submit() starts with it. */
void batch_check(const struct batch *batch, const struct program *p, const struct limits *limits);

/* Each back end's one entry point. CUDA's is in a module that backend_open() loads. */
typedef struct backend *backend_opener(const struct backend_options *options, struct error *err);
backend_opener ref_open, cpu_open, cuda_open;
