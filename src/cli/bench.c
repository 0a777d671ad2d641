/* ridge bench: times a model in this process, or a server, and keeps a record of every run. */
#include <signal.h>
#include <stdlib.h>

#include "bench/suite/ladder.h"
#include "cli/bench_output.h"
#include "cli/cache.h"
#include "cli/load.h"

enum { MAX_RUNS = 1000, MAX_BATCH = 256, MAX_SECONDS = 24 * 60 * 60, LADDER_PROMPT = 512 };

struct settings {
    struct bench_plan plan;
    struct int_list depths, prompts, generated, batches; /* empty unless given */
    struct local_options local;
    struct remote_options remote;
    const char *out;
    bool json, profile;
};

static atomic_bool stop_requested; /* a signal handler can be given no context */

static void request_stop(int signal_number) {
    stop_requested = true;
}

static int take_digit(const struct int_list *list, int fallback, int *number) {
    if (!list->n) return fallback;
    int item = list->items[*number % list->n];
    *number /= list->n;
    return item;
}

/* Every combination of the lists, or NULL to keep the default grid. The caller frees it. */
static struct workload *make_grid(struct settings *s) {
    bool ladder = s->plan.suite == SUITE_LADDER;
    if (!ladder && !s->depths.n && !s->prompts.n && !s->generated.n && !s->batches.n) return NULL;
    struct workload usual = s->plan.grid[0];
    int n = MAX(s->depths.n, 1) * MAX(s->prompts.n, 1) * MAX(s->generated.n, 1) * MAX(s->batches.n, 1);
    struct workload *grid = allocate(n, sizeof *grid);
    for (int i = 0, rest = 0; i < n; rest = ++i) {
        grid[i].batch = take_digit(&s->batches, usual.batch, &rest);
        grid[i].generated = take_digit(&s->generated, usual.generated, &rest);
        grid[i].prompt = take_digit(&s->prompts, ladder ? LADDER_PROMPT : usual.prompt, &rest);
        grid[i].depth = take_digit(&s->depths, usual.depth, &rest);
    }
    s->plan.grid = grid;
    s->plan.n_grid = n;
    return grid;
}

static bool has_grid(const struct settings *s) {
    return s->plan.suite == SUITE_GRID || s->plan.suite == SUITE_LADDER;
}

/* Returns whether an option was given that says how to load a model, other than --context. */
static bool has_load_option(const struct runner_options *o) {
    return o->device || o->threads || o->engine.memory || o->engine.kv || o->model.quant_bits ||
           o->model.random_weights || o->model.routing.forced || *o->model.mtp_from || *o->model.drafter ||
           o->draft.mode >= 0 || o->draft.max;
}

static void check_call(const struct call *call, const struct settings *s) {
    bool ladder = s->plan.suite == SUITE_LADDER;
    if (!ladder && call->n_args > 1) usage_error(call, "unexpected argument \"%.80s\"", call->args[1]);
    if (!ladder && !call->n_args && !s->remote.url) usage_error(call, "bench needs MODEL");
    if (ladder && s->remote.url) usage_error(call, "--suite ladder runs in this process, and takes no --url");
    if (s->remote.url && has_load_option(&s->local.llm.runner))
        usage_error(call, "--url times a server as it runs; give options such as --quant and --draft to that server");
    if (s->profile && (s->remote.url || s->plan.suite != SUITE_GRID))
        usage_error(call, "--profile is for the grid in this process, and goes with neither --url nor --suite");
    if (!has_grid(s) && (s->depths.n || s->prompts.n || s->generated.n || s->batches.n))
        usage_error(call, "this --suite has its own sizes, and takes no --pp, --tg, --depth or --batch");
}

static void parse(struct call *call, struct settings *s) {
    struct bench_plan *plan = &s->plan;
    int suite = SUITE_GRID, *draft = &s->local.llm.runner.draft.mode;
    *draft = -1;
    const struct option options[] = {
        {"--suite", "grid|agent|tasks|ladder", "what to run (grid); a ladder takes any number of models", option_choice,
         &suite},
        {"--pp", "N,...", "prompt tokens in a request (1024)", option_list, &s->prompts, 1, MAX_CONTEXT / 4.0},
        {"--tg", "N,...", "tokens that it then generates (128)", option_list, &s->generated, 1, MAX_CONTEXT / 4.0},
        {"--depth", "N,...", "tokens before its prompt, not timed (0)", option_list, &s->depths, 0, MAX_CONTEXT / 4.0},
        {"--batch", "N,...", "requests at once (1; with none of these four, 1,4)", option_list, &s->batches, 1,
         MAX_BATCH},
        {"--runs", "N", "timed runs of each job (3)", option_int, &plan->runs, 1, MAX_RUNS},
        {"--warm", NULL, "time each prompt the second time that it is sent", option_flag, &plan->warm},
        {"--cool-to", "DEGREES", "before each run, wait for the chip to cool to this many Celsius", option_float,
         &plan->cool_to, 1, 150},
        {"--run-code", NULL, "check generated code by running it, with your rights", option_flag, &plan->run_code},
        {"--out", "FILE", "append the records here (~/.local/share/ridge/bench.jsonl)", option_text, &s->out},
        {"--label", "NAME", "what reports are to call this machine or set-up", option_text, &plan->label},
        {"--json", NULL, "print a line of JSON for each run", option_flag, &s->json},
        {"--profile", NULL, "then show time, GB/s and GOP/s by op, from further runs", option_flag, &s->profile},
        {"--url", "URL", "time this server instead, as in http://127.0.0.1:8080/v1", option_text, &s->remote.url},
        {"--api-key", "KEY", "the server's key (RIDGE_API_KEY, or none)", option_text, &s->remote.key},
        {"--raw", NULL, "send the grid to the server's /completions, with no template", option_flag, &s->remote.raw},
        {"--timeout", "SECONDS", "that the server may go without a token (120)", option_float, &s->remote.timeout, 0.1,
         MAX_SECONDS},
        LOAD_OPTIONS(s->local.llm.runner),
        MEMORY_OPTION(s->local.llm.runner),
        ROUTING_OPTION(s->local.llm.runner),
    };
    options_parse(call, options, COUNT(options));
    plan->suite = (enum suite)suite;
    check_call(call, s);
    /* Random weights fall into loops that flatter drafts, and the ladder is about one pass over the weights. */
    if (*draft < 0 && *s->local.llm.runner.model.drafter) *draft = DRAFT_AUTO;
    if (*draft < 0) *draft = s->local.llm.runner.model.random_weights || suite == SUITE_LADDER ? DRAFT_OFF : DRAFT_AUTO;
    s->remote.model = call->n_args ? call->args[0] : NULL;
    s->remote.context = s->local.llm.runner.engine.context;
}

/* The grid needs no template, no more of the device than its largest workload, and seldom a cache. */
static void size_engine(struct settings *s) {
    struct engine_options *engine = &s->local.llm.runner.engine;
    s->local.llm.template_file = CHAT_NO_TEMPLATE;
    engine->slots = bench_slots(&s->plan);
    if (!engine->context) engine->context = bench_context(&s->plan);
    engine->cache.off = !s->plan.warm && !s->profile;
    for (int i = 0; i < s->plan.n_grid; i++) engine->cache.off &= !s->plan.grid[i].depth;
}

/* The first signal ends the run under way with a record, and a second ends the program. */
static void catch_signals(void) {
    struct sigaction once = {.sa_handler = request_stop, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &once, NULL);
    sigaction(SIGTERM, &once, NULL);
}

static bool run_on_target(const struct settings *s, struct error *err) {
    struct target *target = s->remote.url ? target_of_server(&s->remote, &stop_requested, err)
                                          : target_of_model(s->remote.model, s->local, &stop_requested, err);
    bool ok = target;
    if (ok && target->runner && has_grid(s) && target->context < bench_context(&s->plan))
        ok = fail(err, "--depth, --pp and --tg come to %d tokens, but the context is %d; lower them or raise --context",
                  bench_context(&s->plan), target->context);
    catch_signals();
    ok = ok && bench_run(&s->plan, target, err);
    for (int i = 0; ok && s->profile && i < s->plan.n_grid; i++)
        ok = bench_print_profile(target, s->plan.grid[i], s->json ? stderr : stdout, err);
    target_close(target);
    return ok;
}

static bool run_ladder(const struct call *call, const struct settings *s, struct error *err) {
    catch_signals();
    return ladder_run(&s->plan, &(struct ladder_plan){call->args, call->n_args, s->local, &stop_requested}, err);
}

bool command_bench(struct call *call, struct error *err) {
    struct path notes = usual_cache_folder();
    struct settings s = {bench_plan_default(), .local = {.notes = notes.text, .load = load_model},
                         .remote = {.key = getenv("RIDGE_API_KEY"), .timeout = 120}};
    parse(call, &s);
    struct bench_output *output = bench_output_open(&s.plan, s.out, s.json, err);
    if (!output) return false;
    struct workload *grid = make_grid(&s);
    if (has_grid(&s)) size_engine(&s);
    bool ok = s.plan.suite == SUITE_LADDER ? run_ladder(call, &s, err) : run_on_target(&s, err);
    bench_output_close(output);
    free(grid);
    return ok;
}
