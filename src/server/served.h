/* A model as the server offers it: its text half, the instance that runs it, and the record of its requests. */
#pragma once

#include "server/httpd.h"
#include "server/metrics.h"
#include "server/pool/instance.h"

enum { STATUS_HUNG_UP = 499 }; /* only logged, as nginx does */

struct served {
    /* Fixed once the instance is ready, so any thread may read them. */
    const char *id;
    const struct codec *codec;
    enum call_form form;
    struct capacity capacity;
    bool cold; /* no request reuses a prefix */
    bool random_weights;

    struct instance *instance;
    struct metrics metrics;
    int64_t created; /* in seconds since 1970 */
    int n_turns;     /* requests that are being prepared, waiting or running */
    void (*log)(const char *line);
};

/* Each request is logged once, by one of these. `detail` holds nothing that the client wrote. */
void served_log(struct served *served, const struct exchange *x, int status, const char *detail);
void served_refuse(struct served *served, struct exchange *x, const struct dialect *dialect,
                   const struct refusal *refusal);
