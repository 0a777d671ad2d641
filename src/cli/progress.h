/* Finding a model while showing its downloads on standard error: a bar on a terminal, plain lines elsewhere. */
#pragma once

#include "weights/hub.h"

/* hub_resolve(), with `progress`, `context` and `accept` filled in here. It leaves no line unfinished. */
char *resolve_with_progress(const char *model, struct hub_options options, struct error *err);

struct size_text {
    char text[24];
};

struct size_text size_text(int64_t bytes); /* "861 B", "269.1 MB": in powers of 1000, as the hub shows them */
