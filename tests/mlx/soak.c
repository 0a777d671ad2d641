/* Sends a model with random weights many requests on the mlx back end, and follows MLX's count of its memory.
 *
 *     mlx_soak CONFIG MEMORY_MB [REQUESTS]
 *
 * Eight requests run at once, with MTP drafts if the model has a head. Their lengths vary, and half share a prefix.
 * MEMORY_MB should be so little that they fill the KV pool. It fails if the peak is over 5% above the plan, or if that
 * of the last quarter of the requests is over 1% above that of those before. */
#include <stdio.h>
#include <stdlib.h>

#include "llm/runner.h"

size_t take_peak_memory(void);
size_t held_memory(void);

enum { AT_ONCE = 8, CONTEXT = 4096, PREFIX = 256, MOST_PROMPT = 1024, LONG_PROMPT = 3000, MOST_REPLY = 32, PARTS = 8 };

static int finished;
static struct error err;

static void require(bool ok) {
    if (ok) return;
    fprintf(stderr, "%s\n", err.text);
    exit(EXIT_FAILURE);
}

static void count(void *context, const struct token_event *event) {
    require(event->finish <= FINISH_LENGTH || fail(&err, "a request ended with finish %d", event->finish));
    finished += event->finish != FINISH_NOT_YET;
}

/* Every 25th prompt is longer than a chunk. */
static void add_request(struct runner *runner, int index) {
    static int prompt[LONG_PROMPT];
    int n = index % 25 == 12 ? LONG_PROMPT : PREFIX + 1 + (int)(random_uniform(0, index) * (MOST_PROMPT - PREFIX));
    for (int i = 0; i < n; i++) {
        int text = i < PREFIX && index % 2 ? 1 : 2 + index;
        prompt[i] = (int)(random_uniform(text, i) * (float)(runner->model->program.n_tokens - 1));
    }
    struct request request = {prompt, n, 1 + index % MOST_REPLY, SAMPLING_GREEDY, .sink = count};
    require(engine_add(runner->engine, &request, &err));
}

static size_t planned_bytes(const struct runner *runner) {
    const struct limits *l = engine_limits(runner->engine);
    struct footprint size = runner->backend->calls->footprint(runner->backend, &runner->model->program, l);
    printf("plan: weights %zu MB, scratch %zu MB, %d slots, %d snapshots, %d pages\n", size.weights / 1000000,
           size.scratch / 1000000, l->slots, l->snapshots, l->pages);
    return size.weights + size.scratch + size.state * l->slots + size.snapshot * l->snapshots + size.page * l->pages;
}

int main(int argc, char **argv) {
    require(argc > 2 || fail(&err, "usage: mlx_soak CONFIG MEMORY_MB [REQUESTS]"));
    int requests = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 200;
    struct runner_options options = {
        "mlx", .model.random_weights = true,
        .engine = {.slots = AT_ONCE, .context = CONTEXT, .memory = strtoul(argv[2], NULL, 10) * 1000000}};
    struct runner *runner = runner_open(argv[1], &options, &err);
    require(runner);
    double planned = (double)planned_bytes(runner), early = 0, late = 0;
    take_peak_memory();
    for (int part = 1, sent = 0; part <= PARTS; part++) {
        size_t peak = 0;
        while (finished < requests * part / PARTS) {
            while (sent < MIN(requests, finished + AT_ONCE)) add_request(runner, sent++);
            require(engine_step(runner->engine, &err));
            size_t held = held_memory(), arrays = take_peak_memory();
            peak = MAX(peak, MAX(held, arrays));
        }
        struct engine_stats stats = engine_stats(runner->engine);
        printf("%3d requests: peak %.0f MB, %.1f%% of the plan; %d pages cached\n", finished, (double)peak / 1e6,
               100 * (double)peak / planned, stats.pages_cached);
        fflush(stdout);
        double *most = 4 * part > 3 * PARTS ? &late : &early;
        *most = MAX(*most, (double)peak);
    }
    runner_close(runner);
    require(MAX(early, late) <= 1.05 * planned || fail(&err, "the peak is over 5%% above the plan"));
    require(late <= 1.01 * early || fail(&err, "memory still grows"));
    return EXIT_SUCCESS;
}
