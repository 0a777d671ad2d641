/* ridge bench: times every combination of the lists given, in this process. */
#include <stdlib.h>

#include "base/platform.h"
#include "bench/profile.h"
#include "cli/load.h"
#include "cli/output.h"

enum { RECORD_VERSION = 1, MAX_RUNS = 1000, MAX_BATCH = 256, WARM_UP_TOKENS = 8 };

struct bench {
    const char *name;
    struct llm_options load;
    struct int_list prompts, generated, depths, batches;
    int runs;
    bool json, profile;
    const struct runner *runner;
    uint64_t n_trials; /* so far; each one's seed */
};

static int count_workloads(const struct bench *b) {
    return b->depths.n * b->prompts.n * b->generated.n * b->batches.n;
}

static int take_digit(const struct int_list *list, int *number) {
    int item = list->items[*number % list->n];
    *number /= list->n;
    return item;
}

static struct workload workload_at(const struct bench *b, int index) {
    struct workload work;
    work.batch = take_digit(&b->batches, &index);
    work.generated = take_digit(&b->generated, &index);
    work.prompt = take_digit(&b->prompts, &index);
    work.depth = take_digit(&b->depths, &index);
    return work;
}

static int largest(const struct int_list *list) {
    int most = 0;
    for (int i = 0; i < list->n; i++) most = MAX(most, list->items[i]);
    return most;
}

static void print_record(const struct bench *b, struct workload work, int run, const struct trial *trial) {
    const struct model *model = b->runner->model;
    json *record = json_object_new_object();
    put_int(record, "format_version", RECORD_VERSION);
    put_text(record, "ridge_version", STR(RIDGE_VERSION));
    put_text(record, "status", STR("ok"));
    put_text(record, "model", str_of(b->name));
    put_text(record, "weights", str_of(model->weights));
    put_bool(record, "random_weights", b->load.runner.model.random_weights);
    put_text(record, "device", str_of(b->runner->backend->name));
    put_text(record, "device_description", str_of(b->runner->backend->description));
    put_int(record, "threads", b->load.runner.threads);
    put_int(record, "run", run);
    put_int(record, "depth", work.depth);
    put_int(record, "prompt_tokens", work.prompt);
    put_int(record, "generated_tokens", work.generated);
    put_int(record, "batch", work.batch);
    put_real(record, "prompt_tps", trial->prompt_tps);
    put_real(record, "generation_tps", trial->generation_tps);
    put_real(record, "ttft_s", trial->ttft_s);
    put_real(record, "e2e_s", trial->e2e_s);
    put_int(record, "weight_bytes_per_token", (int64_t)program_bytes_per_token(&model->program));
    put_int(record, "peak_host_memory_bytes", (int64_t)platform_peak_memory());
    output_json(record);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Of the field at `offset` in struct trial. */
static double median(const struct trial *trials, int n, size_t offset) {
    double values[MAX_RUNS];
    for (int i = 0; i < n; i++) memcpy(&values[i], (const char *)&trials[i] + offset, sizeof *values);
    qsort(values, n, sizeof *values, compare_doubles);
    return (values[(n - 1) / 2] + values[n / 2]) / 2;
}

static void print_cell(FILE *to, int width, int decimals, double value) {
    if (isfinite(value) && value > 0) fprintf(to, " %*.*f", width, decimals, value);
    else fprintf(to, " %*s", width, "-");
}

static void print_heading(const struct bench *b) {
    const struct model *model = b->runner->model;
    printf("%s: %s%s, %.3f GB a token\n%s: %s\n\n", b->name, b->load.runner.model.random_weights ? "random " : "",
           model->weights, (double)program_bytes_per_token(&model->program) / 1e9, b->runner->backend->name,
           b->runner->backend->description);
    printf("  depth      pp     tg  batch   pp tok/s   tg tok/s    GB/s   TTFT s    E2E s  (medians of %d)\n", b->runs);
}

static void print_row(const struct bench *b, struct workload work, const struct trial *trials) {
    double decode = median(trials, b->runs, offsetof(struct trial, generation_tps));
    printf("%7d %7d %6d %6d", work.depth, work.prompt, work.generated, work.batch);
    print_cell(stdout, 10, 1, median(trials, b->runs, offsetof(struct trial, prompt_tps)));
    print_cell(stdout, 10, 2, decode);
    print_cell(stdout, 7, 1, decode / work.batch * (double)program_bytes_per_token(&b->runner->model->program) / 1e9);
    print_cell(stdout, 8, 3, median(trials, b->runs, offsetof(struct trial, ttft_s)));
    print_cell(stdout, 8, 3, median(trials, b->runs, offsetof(struct trial, e2e_s)));
    putchar('\n');
}

/* The warm-up is short, but has the workload's batch and a whole chunk of its prompt. */
static bool measure(struct bench *b, struct workload work, struct error *err) {
    struct workload warm_up = {0, MIN(work.prompt, b->runner->backend->chunk_rows), MIN(work.generated, WARM_UP_TOKENS),
                               work.batch};
    struct trial trials[MAX_RUNS];
    if (!trial_run(b->runner, warm_up, b->n_trials++, NULL, trials, err)) return false;
    for (int run = 0; run < b->runs; run++) {
        if (!trial_run(b->runner, work, b->n_trials++, NULL, &trials[run], err)) return false;
        if (b->json) print_record(b, work, run, &trials[run]);
        if (!output_flush(err)) return false;
    }
    if (!b->json) print_row(b, work, trials);
    return output_flush(err);
}

static bool print_profile(const struct bench *b, struct workload work, enum phase phase, struct error *err) {
    struct profile profile;
    if (!profile_run(b->runner, work, phase, &profile, err)) return false;
    FILE *to = b->json ? stderr : stdout;
    int steps = phase == PHASE_DECODE ? work.generated - 1 : 1;
    fprintf(to, "\n%s of depth %d, pp %d, tg %d, batch %d: %.3f ms in ops\n%-20s %10s %6s %9s %10s\n",
            phase == PHASE_DECODE ? "A decode step" : "Prefill", work.depth, work.prompt, work.generated, work.batch,
            1e3 * profile.seconds / steps, "op", "ms", "%", "GB/s", "GOP/s");
    for (int i = 0; i < profile.n_lines; i++) {
        const struct profile_line *line = &profile.lines[i];
        fprintf(to, "%-20s", line->name);
        print_cell(to, 10, 3, 1e3 * line->seconds / steps);
        print_cell(to, 6, 1, 100 * line->seconds / profile.seconds);
        print_cell(to, 9, 1, line->bytes / line->seconds / 1e9);
        print_cell(to, 10, 1, line->operations / line->seconds / 1e9);
        fputc('\n', to);
    }
    free(profile.lines);
    return output_flush(err);
}

static bool run_workloads(struct bench *b, struct error *err) {
    if (!b->json) print_heading(b);
    for (int i = 0; i < count_workloads(b); i++)
        if (!measure(b, workload_at(b, i), err)) return false;
    for (int i = 0; b->profile && i < count_workloads(b); i++) {
        struct workload work = workload_at(b, i);
        if (!print_profile(b, work, PHASE_PREFILL, err)) return false;
        if (work.generated > 1 && !print_profile(b, work, PHASE_DECODE, err)) return false;
    }
    return true;
}

bool command_bench(struct call *call, struct error *err) {
    struct bench b = {
        .prompts = {{512}, 1}, .generated = {{128}, 1}, .depths = {{0}, 1}, .batches = {{1}, 1}, .runs = 3};
    const struct option options[] = {
        {"--pp", "N,...", "prompt tokens in a request (512)", option_list, &b.prompts, 1, MAX_CONTEXT / 4.0},
        {"--tg", "N,...", "tokens that it then generates (128)", option_list, &b.generated, 1, MAX_CONTEXT / 4.0},
        {"--depth", "N,...", "tokens before its prompt, not timed (0)", option_list, &b.depths, 0, MAX_CONTEXT / 4.0},
        {"--batch", "N,...", "requests at once (1)", option_list, &b.batches, 1, MAX_BATCH},
        {"--runs", "N", "timed runs of each combination (3)", option_int, &b.runs, 1, MAX_RUNS},
        {"--json", NULL, "print a line of JSON for each run", option_flag, &b.json},
        {"--profile", NULL, "then show time, GB/s and GOP/s by op, from further runs", option_flag, &b.profile},
        LOAD_OPTIONS(b.load.runner),
        MEMORY_OPTION(b.load.runner),
    };
    options_parse(call, options, COUNT(options));
    b.name = call->args[0];
    b.load.template_file = CHAT_NO_TEMPLATE;

    struct runner_options *runner = &b.load.runner;
    int needed = largest(&b.depths) + largest(&b.prompts) + largest(&b.generated);
    runner->engine.slots = largest(&b.batches);
    if (!runner->engine.context) runner->engine.context = needed;
    if (!runner->threads) runner->threads = platform_cores();

    struct llm *llm = load_model(b.name, b.load, err);
    bool ok = llm && llm_start(llm, err);
    b.runner = ok ? llm->runner : NULL;
    if (ok && engine_context(b.runner->engine) < needed)
        ok = fail(err, "--depth, --pp and --tg come to %d tokens, but the context is %d; lower them or raise --context",
                  needed, engine_context(b.runner->engine));
    ok = ok && run_workloads(&b, err);
    llm_free(llm);
    return ok;
}
