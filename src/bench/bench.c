/* Runs a benchmark's warm-ups and trials in order, and hands over a record of each. */
#include "bench/bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/platform.h"
#include "bench/record.h"
#include "bench/suite/suite.h"

enum {
    SEEDS = 3,
    WARM_UP_TOKENS = 8,
    FIRST_PROMPT = 16,     /* the prompt tokens of the very first warm-up */
    MAX_COOLING = 10 * 60, /* seconds; the run then goes ahead, and its record shows how warm it started */
};

struct session {
    const struct bench_plan *plan;
    struct target *target;
    struct machine *machine;
    uint64_t nonce_key; /* seeds the prompts' nonces, and differs in every benchmark */
    int n_trials, n_done, n_runs, n_failed;
    bool silent; /* the last trial got no answer */
    struct error first_failure;
};

struct bench_plan bench_plan_default(void) {
    static const struct workload grid[] = {{0, 1024, 128, 1}, {0, 1024, 128, 4}};
    return (struct bench_plan){.grid = grid, .n_grid = COUNT(grid), .runs = 3};
}

int bench_context(const struct bench_plan *plan) {
    int most = 0;
    for (int i = 0; i < plan->n_grid; i++)
        most = MAX(most, plan->grid[i].depth + plan->grid[i].prompt + plan->grid[i].generated);
    return most;
}

int bench_slots(const struct bench_plan *plan) {
    int most = 1;
    for (int i = 0; i < plan->n_grid; i++) most = MAX(most, plan->grid[i].batch);
    return most;
}

static void show(const struct session *s, const char *doing) {
    if (s->plan->progress) s->plan->progress(s->plan->context, doing, s->n_done, s->n_runs);
}

static void cool(const struct session *s) {
    double give_up = clock_seconds() + MAX_COOLING;
    while (machine_celsius(s->machine) > s->plan->cool_to && clock_seconds() < give_up && !*s->target->cancel) {
        show(s, "cooling");
        sleep(1);
    }
}

/* Counts a trial, and fails if the benchmark cannot go on. A server that is silent twice in a row ends it. */
static bool conclude(struct session *s, const struct trial_spec *spec, const struct trial *trial, struct error *err) {
    bool silent = trial->status == TRIAL_SILENT, again = silent && s->silent;
    s->silent = silent;
    s->n_done += !spec->warm_up;
    if (trial->status == TRIAL_OK) return true;
    if (trial->status == TRIAL_INTERRUPTED || trial->status == TRIAL_BROKEN || again)
        return fail(err, "%s", trial->why.text);
    if (!spec->warm_up && !s->n_failed++) s->first_failure = trial->why;
    return true;
}

static bool attempt(struct session *s, struct trial_spec spec, struct error *err) {
    if (spec.warm_up && s->silent) return true;
    if (!spec.warm_up && s->plan->cool_to) cool(s);
    char doing[80];
    struct workload work = spec.work;
    if (spec.task) snprintf(doing, sizeof doing, "%s", spec.task->name);
    else snprintf(doing, sizeof doing, "pp %d, tg %d, batch %d", work.prompt, work.generated, work.batch);
    show(s, spec.warm_up ? "warming up" : doing);

    spec.nonce = random_bits(s->nonce_key, (uint64_t)s->n_trials++);
    json *record = record_create(s->plan, s->target->about, s->machine);
    struct reading before = machine_read(s->machine);
    struct trial trial;
    trial_run(s->target, &spec, &trial);
    record_add_readings(record, s->machine, before);
    record_add_trial(record, &spec, &trial);
    if (spec.task && !spec.warm_up) task_judge(spec.task, &trial, s->plan->run_code, record);
    bool ok = s->plan->keep(s->plan->context, record, err) && conclude(s, &spec, &trial, err);
    json_object_put(record);
    trial_free(&trial);
    return ok;
}

/* Runs a short warm-up that has the workload's batch size and one whole chunk of its prompt. A server's prompts are
 * sized by the counts of the warm-ups, which takes a long one if there is a depth. */
static bool warm_up(struct session *s, struct workload work, struct error *err) {
    int prompt = work.prompt + (s->target->runner ? 0 : work.depth);
    struct workload brief = {0, MIN(prompt, s->target->chunk), MIN(work.generated, WARM_UP_TOKENS), work.batch};
    return attempt(s, (struct trial_spec){.work = brief, .sampling = s->target->sampling, .warm_up = true}, err);
}

static bool run_grid(struct session *s, struct error *err) {
    const struct bench_plan *plan = s->plan;
    s->n_runs = plan->n_grid * plan->runs;
    for (int i = 0; i < plan->n_grid; i++) {
        struct trial_spec spec = {.work = plan->grid[i], .sampling = s->target->sampling, .warm = plan->warm};
        if (!warm_up(s, spec.work, err)) return false;
        for (; spec.run < plan->runs; spec.run++, spec.sampling.seed += (uint64_t)spec.work.batch)
            if (!attempt(s, spec, err)) return false;
    }
    return true;
}

/* Returns whether the task is run both with speculative decoding and without. */
static bool runs_twice(const struct session *s, const struct task *task) {
    return s->plan->suite == SUITE_AGENT && s->target->drafts && task->work.generated > 1;
}

/* Runs with drafts and without take turns, so that heat and load fall on both alike. */
static bool run_task(struct session *s, const struct task *task, struct error *err) {
    struct trial_spec spec = {.work = task->work, .task = task, .sampling = SAMPLING_CODING, .warm = s->plan->warm};
    for (; spec.run < s->plan->runs * SEEDS; spec.run++) {
        spec.sampling.seed = (uint64_t)spec.run % SEEDS + 1;
        for (int pass = 0; pass <= runs_twice(s, task); pass++) {
            spec.no_drafts = pass;
            if (!attempt(s, spec, err)) return false;
        }
    }
    return true;
}

/* Runs a suite. The warm-up comes before its tasks are built, since it shows how a server counts a text's tokens. */
static bool run_tasks(struct session *s, struct error *err) {
    if (!warm_up(s, (struct workload){0, MAX(s->target->context / 4, 1), WARM_UP_TOKENS, 1}, err)) return false;
    struct tasks tasks = s->plan->suite == SUITE_AGENT ? suite_agent(s->target) : suite_tasks(s->target);
    for (int i = 0; i < tasks.n; i++) s->n_runs += s->plan->runs * SEEDS * (1 + runs_twice(s, &tasks.all[i]));
    bool ok = true;
    for (int i = 0; ok && i < tasks.n; i++) ok = run_task(s, &tasks.all[i], err);
    tasks_free(&tasks);
    return ok;
}

bool bench_run(const struct bench_plan *plan, struct target *target, struct error *err) {
    struct session s = {plan, target, machine_open(target->runner ? target->runner->backend : NULL),
                        platform_entropy()};
    bool has_tasks = plan->suite == SUITE_AGENT || plan->suite == SUITE_TASKS;
    bool ok = !plan->cool_to || !isnan(machine_celsius(s.machine)) ||
              fail(err, "this machine has no temperature that can be read; leave out --cool-to");
    if (ok && !target->runner) ok = warm_up(&s, (struct workload){0, FIRST_PROMPT, 1, 1}, err);
    ok = ok && (has_tasks ? run_tasks(&s, err) : run_grid(&s, err));
    machine_close(s.machine);
    return ok && (!s.n_failed || fail(err, "%d of %d runs failed: %s", s.n_failed, s.n_runs, s.first_failure.text));
}
