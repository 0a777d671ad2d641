/* The server. One thread runs the event loop, which owns every socket; a crew renders and tokenizes; and a worker
 * process runs the engine, so that neither side ever waits for the other.
 *
 *     httpd -> routes -> turn -> prepare (dialect, template, tokens) -> instance = wire = worker -> engine
 *     httpd <- turn <- dialect <- reply parser <----------------------- instance = wire = worker <- tokens */
#pragma once

#include "server/guard.h"

struct server_options {
    const char *id; /* the model's name for clients */
    int port;       /* on guard.address; 0 for any */
    struct guard guard;
    int queue, idle_seconds;
    bool no_cache;

    void (*listening)(const char *url); /* told before the model has loaded */
    void (*log)(const char *line);
};

/* Serves an opened model that has not been started. On SIGTERM or SIGINT it finishes the requests that it has and
 * returns; a second signal, or the loss of the engine, ends it with an error. */
bool server_run(const struct llm *llm, const struct server_options *options, struct error *err);
