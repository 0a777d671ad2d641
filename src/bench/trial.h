/* One timed run of an engine: `batch` requests at once, each a prompt of random ids and then a fixed number of tokens.
 * It is timed from outside the engine, so scheduling and sampling count. */
#pragma once

#include "llm/runner.h"

struct workload {
    int depth;     /* tokens of each request that are prefilled before the clock starts */
    int prompt;    /* further prompt tokens, at least 1 */
    int generated; /* at least 1; stop tokens are ignored */
    int batch;     /* at most the engine's slots */
};

/* Rates are totals over the batch. Prefill ends, and decode starts, when every request has its first token. */
struct trial {
    double prompt_tps;
    double generation_tps; /* the tokens that came after prefill, over their time; NaN if there were none */
    double ttft_s;         /* the mean */
    double e2e_s;          /* until the last request's last token */
};

/* `seed` picks the prompts. `op_seconds`, if not NULL, is [n_ops] and gains the time of the timed steps' ops. */
bool trial_run(const struct runner *runner, struct workload work, uint64_t seed, double *op_seconds, struct trial *out,
               struct error *err);
