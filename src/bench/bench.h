/* Runs a benchmark on a target, which is a model in this process or a server, and hands over a record of each run as it
 * ends. docs/bench.md lists a record's fields; report/report.h reads them. */
#pragma once

#include "bench/target/target.h"

enum suite { SUITE_GRID, SUITE_AGENT, SUITE_TASKS, SUITE_LADDER };

struct bench_plan {
    enum suite suite;
    const struct workload *grid; /* for the grid and the ladder */
    int n_grid;
    int runs;          /* of each job; the agent and task suites make each with three seeds */
    bool warm;         /* each prompt is sent once before it is timed */
    bool run_code;     /* generated code may be run, to check it */
    float cool_to;     /* degrees Celsius to wait for before each run, or 0 */
    const char *label; /* the user's name for this machine or set-up, or NULL */

    /* Gets every record, warm-ups too, and keeps no reference unless it takes one. A failure ends the benchmark. */
    bool (*keep)(void *context, json *record, struct error *err);
    void (*progress)(void *context, const char *doing, int runs_done, int runs); /* may be NULL */
    void *context;
};

/* Three runs of 1024 tokens in and 128 out, alone and four at once. The caller sets `keep`. */
struct bench_plan bench_plan_default(void);

/* The longest sequence and the largest batch of the grid. */
int bench_context(const struct bench_plan *plan);
int bench_slots(const struct bench_plan *plan);

/* Goes on after a run that fails, unless the target is beyond use, and then fails at the end with the first reason.
 * A wrong answer is a result and no failure. */
bool bench_run(const struct bench_plan *plan, struct target *target, struct error *err);
