#include "server/served.h"

#include <stdio.h>

static const struct {
    int status;
    const char *detail;
} refusals[] = {
    [REFUSED_INVALID] = {400, "invalid"},         [REFUSED_CONTEXT] = {400, "too long for the context"},
    [REFUSED_KEY] = {401, "wrong key"},           [REFUSED_ORIGIN] = {403, "foreign host or origin"},
    [REFUSED_NOT_FOUND] = {404, "no such route"}, [REFUSED_METHOD] = {405, "wrong method"},
    [REFUSED_TOO_LARGE] = {413, "too large"},     [REFUSED_BUSY] = {429, "queue full"},
    [REFUSED_UNAVAILABLE] = {503, "unavailable"},
};

void served_log(struct served *served, const struct exchange *x, int status, const char *detail) {
    served->metrics.statuses[status]++;
    char line[512];
    snprintf(line, sizeof line, "%.80s %d in %.3f s%s%s", exchange_path(x), status, exchange_seconds(x),
             *detail ? ": " : "", detail);
    for (char *c = line; *c; c++)
        if (*c < ' ' || *c > '~') *c = '?';
    served->log(line);
}

void served_refuse(struct served *served, struct exchange *x, const struct dialect *dialect,
                   const struct refusal *refusal) {
    int status = refusals[refusal->kind].status;
    served_log(served, x, status, refusals[refusal->kind].detail);
    if (refusal->kind == REFUSED_KEY) exchange_add_header(x, "WWW-Authenticate", "Bearer");
    if (refusal->kind == REFUSED_BUSY || refusal->kind == REFUSED_UNAVAILABLE)
        exchange_add_header(x, "Retry-After", "1");
    struct buf body = {.cap = SIZE_MAX};
    dialect->refuse(refusal, &body);
    exchange_reply(x, status, HTTP_JSON, buf_str(&body));
    buf_free(&body);
}
