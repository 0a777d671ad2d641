/* The record of the server's requests: a line of the log for each, and their count by status. */
#pragma once

#include "server/ask.h"
#include "server/httpd.h"
#include "server/metrics.h"

enum { STATUS_HUNG_UP = 499 }; /* only logged, as nginx does */

struct journal {
    void (*log)(const char *line);
    int64_t statuses[N_STATUSES];
};

/* Each request is logged once, by one of these. `detail` holds nothing that the client wrote. */
void journal_add(struct journal *journal, const struct exchange *x, int status, const char *detail);
void journal_refuse(struct journal *journal, struct exchange *x, const struct dialect *dialect,
                    const struct refusal *refusal); /* also sends the refusal */
