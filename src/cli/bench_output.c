/* Stores the records of `ridge bench`, and prints its tables and profiles. */
#include "cli/bench_output.h"

#include <stdlib.h>
#include <unistd.h>

#include "bench/profile.h"
#include "bench/record.h"
#include "cli/load.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "report/report.h"
#include "report/stats.h"

struct bench_output {
    const struct bench_plan *plan;
    bool as_json;
    struct path path;
    bool usual_path; /* it is opened at the first record */
    int file;        /* or -1 */
    int n_records;
    bool headed;
    json *job;      /* the records so far of the grid's job under way */
    struct buf all; /* the lines of a suite's records, for its report */
};

struct path bench_usual_path(void) {
    return path_of("%s/ridge/bench.jsonl", path_in_variable("XDG_DATA_HOME", "~/.local/share").text);
}

static bool store(struct bench_output *o, const json *record, struct error *err) {
    if (!o->n_records++ && o->usual_path) {
        if (path_make_parents(o->path.text, err)) o->file = records_open(o->path.text, err);
        if (o->file < 0) error_prefix(err, "the records are not kept, for want of --out");
        if (o->file < 0) warn_user(err->text);
    }
    return o->file < 0 || records_append(o->file, record, err) || fail_in(err, "%s", o->path.text);
}

static double median_in(const json *records, const char *key) {
    struct sample sample = {0};
    for (int i = 0; i < json_count(records); i++) sample_add(&sample, number_in(json_at(records, i), key));
    double median = summarize(&sample).median;
    free(sample.values);
    return median;
}

static void print_cell(FILE *to, int width, int decimals, double value) {
    if (isfinite(value) && value > 0) fprintf(to, " %*.*f", width, decimals, value);
    else fprintf(to, " %*s", width, "-");
}

static void print_heading(const json *record, int runs) {
    fputs(name_in(record, "model").text, stdout);
    if (json_get(record, "url")) printf("\nserver: %s\n", name_in(record, "url").text);
    else
        printf(": %s%s, %.3f GB a token\n%s: %s\n",
               json_object_get_boolean(json_get(record, "random_weights")) ? "random " : "", text_in(record, "weights"),
               number_in(record, "weight_bytes_per_token") / 1e9, text_in(record, "device"),
               name_in(record, "device_description").text);
    printf("\n  depth      pp     tg  batch   pp tok/s   tg tok/s    GB/s   TTFT s    E2E s  each tok/s  wall tok/s"
           "  (medians of %d)\n",
           runs);
}

/* Drafts give several tokens for one pass over the weights, so a row with any has no GB/s. */
static void print_row(const json *records) {
    const json *first = json_at(records, 0);
    double decode = median_in(records, "generation_tps"), batch = number_in(first, "batch");
    double drafted = median_in(records, "draft_n"), passes = drafted > 0 ? NAN : decode / batch;
    printf("%7.0f %7.0f %6.0f %6.0f", number_in(first, "depth"), number_in(first, "requested_prompt_tokens"),
           number_in(first, "requested_generated_tokens"), batch);
    print_cell(stdout, 10, 1, median_in(records, "prompt_tps"));
    print_cell(stdout, 10, 2, decode);
    print_cell(stdout, 7, 1, passes * number_in(first, "weight_bytes_per_token") / 1e9);
    print_cell(stdout, 8, 3, median_in(records, "ttft_s"));
    print_cell(stdout, 8, 3, median_in(records, "e2e_s"));
    print_cell(stdout, 11, 2, median_in(records, "request_tps"));
    print_cell(stdout, 11, 2, median_in(records, "output_tps"));
    if (drafted > 0) printf("  %.0f of %.0f drafts accepted", median_in(records, "draft_n_accepted"), drafted);
    double hit_rate = median_in(records, "expert_hit_rate");
    if (!isnan(hit_rate)) printf("  %.0f%% of experts hit", 100 * hit_rate);
    putchar('\n');
}

static void show_in_grid(struct bench_output *o, json *record) {
    append(o->job, json_object_get(record));
    if (json_count(o->job) < o->plan->runs) return;
    if (!o->headed) print_heading(record, o->plan->runs);
    o->headed = true;
    print_row(o->job);
    json_object_array_del_idx(o->job, 0, (size_t)json_count(o->job));
}

static bool keep(void *context, json *record, struct error *err) {
    struct bench_output *o = context;
    progress_clear();
    if (!store(o, record, err)) return false;
    if (json_object_get_boolean(json_get(record, "warm_up"))) return true;
    if (o->as_json) output_json(json_object_get(record));
    else if (o->plan->suite == SUITE_GRID) show_in_grid(o, record);
    else buf_printf(&o->all, "%s\n", json_text(record));
    return output_flush(err);
}

static void show_progress(void *context, const char *doing, int runs_done, int runs) {
    char figures[48];
    snprintf(figures, sizeof figures, "%d of %d runs", runs_done, runs);
    progress_bar(doing, runs ? figures : "", runs_done, MAX(runs, 1));
}

struct bench_output *bench_output_open(struct bench_plan *plan, const char *path, bool as_json, struct error *err) {
    int file = path ? records_open(path, err) : -1;
    if (path && file < 0) return NULL;
    struct bench_output *o = allocate(1, sizeof *o);
    *o = (struct bench_output){plan,
                               as_json,
                               path ? path_of("%s", path) : bench_usual_path(),
                               !path,
                               file,
                               .job = json_object_new_array(),
                               .all.cap = SIZE_MAX};
    plan->keep = keep;
    plan->progress = isatty(STDERR_FILENO) ? show_progress : NULL;
    plan->context = o;
    return o;
}

static void print_report(const struct bench_output *o) {
    struct report_options options = {REPORT_TEXT, .ladder = o->plan->suite == SUITE_LADDER, .brief = true};
    struct buf text = {.cap = SIZE_MAX};
    struct error ignored; /* a ladder of nothing but failures */
    if (report_of_records(buf_str(&o->all), &options, &text, &ignored)) output_text(stdout, buf_str(&text), false);
    buf_free(&text);
}

void bench_output_close(struct bench_output *o) {
    if (o->all.n) print_report(o);
    if (o->file >= 0 && o->n_records && isatty(STDERR_FILENO))
        fprintf(stderr, "\nThe records are in %s\n", escaped(o->path.text).text);
    if (o->file >= 0) close(o->file);
    json_object_put(o->job);
    buf_free(&o->all);
    free(o);
}

/* Bytes, and multiplies and adds, a second. */
struct peaks {
    double reading, multiplying;
};

static bool print_phase(struct target *target, struct workload work, enum phase phase, struct peaks peaks, FILE *to,
                        struct error *err) {
    struct profile profile;
    if (!profile_run(target, work, phase, &profile, err)) return false;
    int steps = phase == PHASE_DECODE ? work.generated - 1 : 1;
    fprintf(to, "\n%s of depth %d, pp %d, tg %d, batch %d: %.3f ms in ops\n%-20s %10s %6s %9s %9s %10s %9s\n",
            phase == PHASE_DECODE ? "A decode step" : "Prefill", work.depth, work.prompt, work.generated, work.batch,
            1e3 * profile.seconds / steps, "op", "ms", "%", "GB/s", "% limit", "GOP/s", "% limit");
    for (int i = 0; i < profile.n_lines; i++) {
        const struct profile_line *line = &profile.lines[i];
        fprintf(to, "%-20s", line->name);
        print_cell(to, 10, 3, 1e3 * line->seconds / steps);
        print_cell(to, 6, 1, 100 * line->seconds / profile.seconds);
        print_cell(to, 9, 1, line->bytes / line->seconds / 1e9);
        print_cell(to, 9, 1, 100 * line->bytes / line->seconds / peaks.reading);
        print_cell(to, 10, 1, line->operations / line->seconds / 1e9);
        print_cell(to, 9, 1, 100 * line->operations / line->seconds / peaks.multiplying);
        fputc('\n', to);
    }
    fprintf(to, "%-38s", "the device's limits");
    print_cell(to, 9, 1, peaks.reading / 1e9);
    print_cell(to, 20, 1, peaks.multiplying / 1e9);
    fputc('\n', to);
    free(profile.lines);
    return output_flush(err);
}

bool bench_print_profile(struct target *target, struct workload work, FILE *to, struct error *err) {
    struct backend *b = target->runner->backend;
    struct peaks peaks = {b->calls->read_bandwidth(b), b->calls->multiply_rate(b)};
    return print_phase(target, work, PHASE_PREFILL, peaks, to, err) &&
           (work.generated == 1 || print_phase(target, work, PHASE_DECODE, peaks, to, err));
}
