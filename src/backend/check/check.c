/* Runs a check and judges its traces. */
#include "backend/check/check.h"

#include <math.h>
#include <string.h>

#include "backend/check/table.h"
#include "backend/check/tolerance.h"

/* What each kind of device promises. */
static const struct promise {
    const char *prefix; /* of its name */
    bool host;
    struct arithmetic arithmetic;
} promises[] = {
    {"cuda", false, {.bf16_kv = true, .bf16_operands = true}},
    {"cpu", true, {.int8_inputs = true, .bf16_kv = true}},
    {"", true, {0}},
};

static const struct promise *promise_of(const char *device) {
    const struct promise *p = promises;
    while (strncmp(device, p->prefix, strlen(p->prefix)) != 0) p++;
    return p;
}

double check_tolerance(const struct program *p, const char *device) {
    return tolerance_of(p, promise_of(device)->arithmetic);
}

static double mean_square(const float *values, int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) sum += (double)values[i] * values[i];
    return sum / n;
}

static double trace_rms(const struct trace *t) {
    double sum = 0, rows = 0;
    for (int i = 0; i < t->sequences * t->context; i++)
        if (t->rows[i].logits) sum += mean_square(t->rows[i].logits, t->n_tokens), rows++;
    return sqrt(sum / rows);
}

/* The column that differs most, and by how much. A logit that is small by cancellation keeps the errors of an ordinary
 * one, so its size counts as at least the rms of its row and of the run. A NaN on either side differs infinitely. */
static double row_error(const float *got, const float *wanted, int n, double run_rms, int *column) {
    double worst = 0, least = MAX(sqrt(mean_square(wanted, n)), run_rms);
    for (int i = 0; i < n; i++) {
        double error = fabs((double)got[i] - wanted[i]) / MAX(fabsf(wanted[i]), least);
        if (!isfinite(error) || !isfinite(least)) error = INFINITY;
        if (error > worst) worst = error, *column = i;
    }
    return worst;
}

static void compare_logits(const struct trace *got, const struct trace *wanted, struct check_result *result) {
    double run_rms = trace_rms(wanted);
    int compared = 0;
    for (int i = 0; i < got->sequences * got->context; i++) {
        const struct trace_row *row = &got->rows[i];
        const float *logits = wanted->rows[i].logits;
        if (!row->logits || !logits) continue;
        compared++;
        int column = 0;
        double error = row_error(row->logits, logits, got->n_tokens, run_rms, &column);
        if (error <= result->error) continue;
        result->error = error;
        error_set(&result->detail,
                  "sequence %d, position %d (a span of %d rows from %d with %d drafts, in a batch of %d rows): "
                  "logit %d is %.9g, not %.9g",
                  i / got->context, i % got->context, row->span.n_rows, row->span.pos, row->span.n_draft,
                  row->batch_rows, column, row->logits[column], logits[column]);
    }
    assert(compared);
}

static void compare_tokens(const struct trace *got, const struct trace *blind, struct check_result *result) {
    for (int i = 0; i < got->sequences * got->context; i++) {
        if (got->rows[i].token == blind->rows[i].token) continue;
        result->error++;
        error_set(&result->detail, "sequence %d, position %d: drew token %d, but %d when no logits were asked for",
                  i / got->context, i % got->context, got->rows[i].token, blind->rows[i].token);
    }
}

/* The run that `got` is compared with. */
static struct run second_run(const struct check *check, struct run run, const struct trace *got) {
    switch (check->judge) {
    case AGAINST_REF: run.device = "ref", run.lengths = got->lengths; break;
    case SAME_BITS: run.workload = check->baseline, run.threads = 1; break;
    case SAME_DRAWS: run.without_logits = true; break;
    }
    return run;
}

/* `wanted` is empty, or holds ref's trace from an earlier device. */
static bool measure(const struct check *check, const struct run *run, struct trace *got, struct trace *wanted,
                    struct check_result *result) {
    if (!drive(run, got, &result->detail)) return false;
    struct run second = second_run(check, *run, got);
    if (!wanted->rows && !drive(&second, wanted, &result->detail)) return false;
    if (check->judge == SAME_DRAWS) compare_tokens(got, wanted, result);
    else compare_logits(got, wanted, result);
    if (got->wrong_tokens && result->error <= result->tolerance) {
        result->error = got->wrong_tokens;
        result->tolerance = 0;
        result->detail = got->first_wrong;
    }
    return true;
}

int check_count(void) {
    return n_checks;
}

const char *check_name(int index) {
    return checks[index].name;
}

const char *check_status_name(enum check_status status) {
    return status == CHECK_PASSED ? "passed" : status == CHECK_FAILED ? "failed" : "skipped";
}

void check_run(int index, const char *const *devices, int n, int threads, struct check_result *results) {
    const struct check *check = &checks[index];
    struct program program = recipe_build(&check->recipe);
    struct trace got, wanted = {0};
    for (int i = 0; i < n; i++) {
        const struct promise *promise = promise_of(devices[i]);
        struct check_result *result = &results[i];
        *result = (struct check_result){.status = CHECK_SKIPPED};
        if (check->host_only && !promise->host) continue;
        if (check->judge == AGAINST_REF) result->tolerance = check_tolerance(&program, devices[i]);
        struct run run = {.device = devices[i],
                          .threads = check->threads ? check->threads : threads,
                          .program = &program,
                          .workload = check->workload};
        bool ran = measure(check, &run, &got, &wanted, result);
        if (!ran) result->error = INFINITY;
        result->status = result->error <= result->tolerance ? CHECK_PASSED : CHECK_FAILED;
        trace_free(&got);
        if (!ran || check->judge != AGAINST_REF) trace_free(&wanted);
    }
    trace_free(&wanted);
    program_free(&program);
}
