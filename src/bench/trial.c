#include "bench/trial.h"

#include <stdlib.h>

#include "base/platform.h"

/* What the requests of one batch have done so far. */
struct tally {
    double start;
    double waits, last_first; /* seconds from `start` to first tokens: their sum, and the latest */
    double last;              /* and to the latest token of all */
    int n_first, n_tokens, n_cached;
    int n_before_decode; /* tokens up to the end of the step that gave the last first token */
};

static void count_token(void *context, const struct token_event *event) {
    struct tally *tally = context;
    tally->last = clock_seconds() - tally->start;
    tally->n_tokens++;
    if (event->timings.predicted_n > 1) return;
    tally->n_first++;
    tally->n_cached += event->timings.cache_n;
    tally->waits += tally->last;
    tally->last_first = tally->last;
}

/* Runs `batch` requests like this one, whose prompts lie `stride` ids apart. */
static bool run_batch(struct engine *engine, struct request request, int batch, int stride, struct tally *tally,
                      struct error *err) {
    *tally = (struct tally){.start = clock_seconds()};
    request.sink = count_token;
    request.context = tally;
    for (int i = 0; i < batch; i++, request.prompt += stride, request.sampling.seed++)
        if (!engine_add(engine, &request, err)) return false;
    while (!engine_idle(engine)) {
        bool prefilling = tally->n_first < batch;
        if (!engine_step(engine, err)) return false;
        if (prefilling) tally->n_before_decode = tally->n_tokens;
    }
    return true;
}

bool trial_run(const struct runner *runner, struct workload work, uint64_t seed, double *op_seconds, struct trial *out,
               struct error *err) {
    int length = work.depth + work.prompt, n_tokens = program_sampler(&runner->model->program)->n_tokens;
    size_t n_ids = (size_t)work.batch * length;
    int *ids = allocate(n_ids, sizeof *ids);
    for (size_t i = 0; i < n_ids; i++) ids[i] = (int)(random_bits(seed, i) % n_tokens);

    /* The defaults for thinking, which is what a Qwen3.5 does unless told otherwise. */
    struct request request = {.prompt = ids,
                              .n_prompt = work.depth,
                              .max_tokens = 1,
                              .sampling = runner->model->sampling[true],
                              .cold = true};
    request.sampling.seed = seed;
    struct tally tally;
    bool ok = !work.depth || run_batch(runner->engine, request, work.batch, length, &tally, err);

    request.n_prompt = length;
    request.max_tokens = work.generated;
    request.cold = !work.depth;
    runner->backend->op_seconds = op_seconds;
    ok = ok && run_batch(runner->engine, request, work.batch, length, &tally, err);
    runner->backend->op_seconds = NULL;
    free(ids);
    if (!ok) return false;
    if (tally.n_cached != work.batch * work.depth)
        return fail(err, "the memory does not hold %d requests at a depth of %d; lower --batch or --depth", work.batch,
                    work.depth);

    int decoded = tally.n_tokens - tally.n_before_decode;
    *out = (struct trial){.prompt_tps = (double)work.batch * work.prompt / tally.last_first,
                          .generation_tps = decoded ? decoded / (tally.last - tally.last_first) : NAN,
                          .ttft_s = tally.waits / work.batch,
                          .e2e_s = tally.last};
    return true;
}
