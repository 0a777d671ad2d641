/* The prefix cache's options, and its report on each prompt. */
#pragma once

#include "base/digest.h"
#include "base/error.h"

/* Weights are mapped from files that another program can overwrite. `check` fails, and the engine with it, once they
 * are no longer those that were loaded. It is called before a request starts, and before its state is cached. */
struct weights_guard {
    bool (*check)(const void *context, struct error *err); /* or NULL */
    const void *context;
};

/* Is called before the engine waits for a lower tier's writes, which can take seconds. A caller that batches its sinks'
 * tokens sends them then. */
struct wait_notice {
    void (*call)(void *context); /* or NULL */
    void *context;
};

/* Zero is the default of every field: a cache on the device alone. */
struct cache_options {
    bool off;
    int snapshots;   /* recurrent states that the device keeps; 0 for the memory plan's choice */
    bool unbudgeted; /* the engine's memory is just what was free, so the cache leaves half of it to other programs */

    /* The lower tiers. A tier is off if its size is 0, and the host tier also unless the device has memory of its
     * own. An error in a tier costs a cache miss and a line to `warn`, which any thread may call. */
    size_t host_bytes, disk_bytes;
    bool leaves_room_for_tiers; /* even if they are off, so that the context does not depend on them */
    const char *folder;
    void (*warn)(const char *text);

    /* For the disk tier. `model` changes whenever the model computes anything differently, and `name` is what `ridge
     * cache` shows. */
    struct digest model;
    const char *name;
    struct weights_guard guard;
    struct wait_notice before_waiting;
};

enum tier { TIER_DEVICE, TIER_HOST, TIER_DISK };

/* How a prompt compared with what was cached. */
struct cache_report {
    enum tier tier; /* the slowest tier that supplied any of the prefix */
    int common;     /* tokens that it shared with the nearest cached prompt */
    bool diverged;  /* that prompt went on differently from there */
};
