/* Copies prefixes from the device to the stores, the most valuable first. Where the back end saves aside, a thread of
 * its own does that. Elsewhere the engine's thread does, a blob at a time, when it has nothing better to do.
 *
 * All calls are for the engine's thread. It holds a job's pages and snapshot until it gets the job back. */
#pragma once

#include <sys/queue.h>

#include "engine/cache/tiers.h"

struct write_job {
    int *tokens, n; /* the prefix */
    int *pages;     /* its table */
    int snapshot;   /* or 0: then, if the model has state, the job only raises the ranks of what is stored */
    int worth;      /* the tokens that it saves */
    LIST_ENTRY(write_job) link;
};

struct writer;

struct writer *writer_create(struct tiers *tiers, struct error *err);
void writer_free(struct writer *w); /* accepts NULL; it must have no jobs */

void writer_add(struct writer *w, struct write_job *job);
int writer_count(const struct writer *w); /* jobs that have not been given back */

enum urgency {
    IF_DONE,   /* only a job that has been written */
    WHEN_DONE, /* waits for one, or writes it; nothing may be in flight unless the back end saves aside */
    AT_ONCE,   /* gives up the least valuable if none is done */
};

struct write_job *writer_give_back(struct writer *w, enum urgency urgency); /* or NULL */

/* With nothing in flight: writes one blob if there is no thread for that. Returns whether it had anything to do. */
bool writer_step(struct writer *w);
