/* The ladder: one grid on models of many sizes, one after another on one device, beside that device's read bandwidth.
 */
#pragma once

#include "bench/bench.h"

struct ladder_plan {
    char *const *models; /* built-in shapes by name, or any models; with none, Qwen3.5's six sizes */
    int n_models;
    struct local_options options;
    const atomic_bool *cancel;
};

/* A shape that does not fit is never downloaded: it gets a record with the status "skipped", and is no failure. */
bool ladder_run(const struct bench_plan *plan, const struct ladder_plan *ladder, struct error *err);
