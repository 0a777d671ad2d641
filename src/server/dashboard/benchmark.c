#include "server/dashboard/benchmark.h"

#include <stdlib.h>

#include "bench/bench.h"
#include "report/report.h"
#include "text/emit.h"

enum { PATIENCE_SECONDS = 600 }; /* for a token, which may wait for the model to load and for other requests */

static bool keep(void *context, json *record, struct error *err) {
    struct benchmark *b = context;
    buf_printf(&b->records, "%s\n", json_text(record));
    return true;
}

static void note_progress(void *context, const char *doing, int runs_done, int runs) {
    struct benchmark *b = context;
    b->runs_done = runs_done;
    b->runs = runs;
}

/* Runs that failed are part of the report. */
static void run(struct task *task) {
    struct benchmark *b = (struct benchmark *)task;
    struct bench_plan plan = bench_plan_default();
    plan.keep = keep;
    plan.progress = note_progress;
    plan.context = b;
    char *url = format("%s/v1", b->url);
    struct remote_options options = {url, b->key, b->model, .timeout = PATIENCE_SECONDS, .direct = true};
    struct error err, ignored;
    struct target *target = target_of_server(&options, &task->unwanted, &err);
    b->draft_fault = target && bench_run(&plan, target, &err) ? (struct error){""} : err;
    target_close(target);
    free(url);
    if (!report_of_records(buf_str(&b->records), &(struct report_options){REPORT_HTML}, &b->draft, &ignored))
        buf_free(&b->draft);
}

static void publish(struct task *task) {
    struct benchmark *b = (struct benchmark *)task;
    b->running = false;
    b->fault = b->draft_fault;
    buf_free(&b->records);
    if (!b->draft.n) return;
    buf_free(&b->report);
    b->report = b->draft;
    b->n_reports++;
}

bool benchmark_start(struct benchmark *b, struct crew *crew, const char *model, struct error *err) {
    if (b->running) return fail(err, "a benchmark is running already");
    b->task = (struct task){run, publish};
    b->running = true;
    b->runs_done = b->runs = 0;
    b->model = model;
    b->records = b->draft = (struct buf){.cap = SIZE_MAX};
    crew_add(crew, &b->task);
    return true;
}

void benchmark_cancel(struct benchmark *b) {
    b->task.unwanted = true;
}

void benchmark_free(struct benchmark *b) {
    buf_free(&b->report);
}

void benchmark_write_state(const struct benchmark *b, struct buf *out) {
    emit(out, "{'running':%r,'runs_done':%d,'runs':%d,'report':%d,'error':%s}", b->running ? STR("true") : STR("false"),
         (int)b->runs_done, (int)b->runs, b->n_reports, b->fault.text);
}
