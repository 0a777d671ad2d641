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
    FIRST_PROMPT = 16,     /* tokens of the first warm-up of all */
    MAX_COOLING = 10 * 60, /* seconds; the run then goes ahead, and its record shows how warm it started */
};

struct session {
    const struct bench_plan *plan;
    struct target *target;
    struct machine *machine;
    uint64_t marks; /* the key of the prompts' marks, which no other benchmark has */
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

/* Fails if the benchmark cannot go on. One silence may be a mishap, but a second is not waited out again and again. */
static bool conclude(struct session *s, const struct errand *errand, const struct trial *trial, struct error *err) {
    bool silent = trial->status == TRIAL_SILENT, again = silent && s->silent;
    s->silent = silent;
    s->n_done += !errand->warm_up;
    if (trial->status == TRIAL_OK) return true;
    if (trial->status == TRIAL_INTERRUPTED || trial->status == TRIAL_BROKEN || again)
        return fail(err, "%s", trial->why.text);
    if (!errand->warm_up && !s->n_failed++) s->first_failure = trial->why;
    return true;
}

static bool attempt(struct session *s, struct errand errand, struct error *err) {
    if (errand.warm_up && s->silent) return true;
    if (!errand.warm_up && s->plan->cool_to) cool(s);
    char doing[80];
    struct workload work = errand.work;
    if (errand.task) snprintf(doing, sizeof doing, "%s", errand.task->name);
    else snprintf(doing, sizeof doing, "pp %d, tg %d, batch %d", work.prompt, work.generated, work.batch);
    show(s, errand.warm_up ? "warming up" : doing);

    errand.mark = random_bits(s->marks, (uint64_t)s->n_trials++);
    json *record = record_create(s->plan, s->target->about, s->machine);
    struct reading before = machine_read(s->machine);
    struct trial trial;
    trial_run(s->target, &errand, &trial);
    record_add_readings(record, s->machine, before);
    record_add_trial(record, &errand, &trial);
    if (errand.task && !errand.warm_up) task_judge(errand.task, &trial, s->plan->run_code, record);
    bool ok = s->plan->keep(s->plan->context, record, err) && conclude(s, &errand, &trial, err);
    json_object_put(record);
    trial_free(&trial);
    return ok;
}

/* It is short, but has the workload's batch and a whole chunk of its prompt. */
static bool warm_up(struct session *s, struct workload work, struct error *err) {
    struct workload brief = {0, MIN(work.prompt, s->target->chunk), MIN(work.generated, WARM_UP_TOKENS), work.batch};
    return attempt(s, (struct errand){.work = brief, .sampling = s->target->sampling, .warm_up = true}, err);
}

static bool run_grid(struct session *s, struct error *err) {
    const struct bench_plan *plan = s->plan;
    s->n_runs = plan->n_grid * plan->runs;
    for (int i = 0; i < plan->n_grid; i++) {
        struct errand errand = {.work = plan->grid[i], .sampling = s->target->sampling, .warm = plan->warm};
        if (!warm_up(s, errand.work, err)) return false;
        for (; errand.run < plan->runs; errand.run++, errand.sampling.seed += (uint64_t)errand.work.batch)
            if (!attempt(s, errand, err)) return false;
    }
    return true;
}

/* Whether the task is run without drafts as well. */
static bool runs_twice(const struct session *s, const struct task *task) {
    return s->plan->suite == SUITE_AGENT && s->target->drafts && task->work.generated > 1;
}

/* Runs with drafts and without take turns, so that heat and load fall on both alike. */
static bool run_task(struct session *s, const struct task *task, struct error *err) {
    struct errand errand = {.work = task->work, .task = task, .sampling = SAMPLING_CODING, .warm = s->plan->warm};
    for (; errand.run < s->plan->runs * SEEDS; errand.run++) {
        errand.sampling.seed = (uint64_t)errand.run % SEEDS + 1;
        for (int pass = 0; pass <= runs_twice(s, task); pass++) {
            errand.no_drafts = pass;
            if (!attempt(s, errand, err)) return false;
        }
    }
    return true;
}

/* The warm-up comes first, since it is what tells how a server counts the tokens of a text. */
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
