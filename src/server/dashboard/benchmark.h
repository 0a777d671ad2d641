/* The dashboard's benchmark: `ridge bench --url` with its defaults, run by this server on itself, on a thread of the
 * crew. Only the latest report is kept. */
#pragma once

#include "base/buf.h"
#include "server/crew.h"

/* Start from {0} with `url` and `key` set. The event loop owns it, but for what is marked. */
struct benchmark {
    struct task task;
    const char *url, *key; /* this server's own */
    bool running;
    atomic_int runs_done, runs;
    struct buf report; /* a page */
    int n_reports;
    struct error fault; /* of the latest, or empty */

    /* The crew's, while it runs. */
    const char *model;
    struct buf records, draft;
    struct error draft_fault;
};

bool benchmark_start(struct benchmark *b, struct crew *crew, const char *model, struct error *err);
void benchmark_cancel(struct benchmark *b); /* it then ends within a second or so */
void benchmark_free(struct benchmark *b);   /* once the crew is gone */

void benchmark_write_state(const struct benchmark *b, struct buf *out); /* a JSON object */
