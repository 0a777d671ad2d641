/* A row for each run, under whatever names its author chose: a spreadsheet of repeated runs, or a ladder's JSON lines.
 * A figure's name is a stem and a unit. Any other column is a condition, but for those that only count or date a run.
 */
#include "report/read/input.h"

#define AS_GIVEN MEASURED("as the file gives it")

static const struct tool plain = {"plain",
                                  {[FIGURE_PREFILL] = AS_GIVEN,
                                   [FIGURE_DECODE] = AS_GIVEN,
                                   [FIGURE_REQUEST] = AS_GIVEN,
                                   [FIGURE_OUTPUT] = AS_GIVEN,
                                   [FIGURE_TTFT] = AS_GIVEN,
                                   [FIGURE_E2E] = AS_GIVEN,
                                   [FIGURE_TOTAL] = AS_GIVEN,
                                   [FIGURE_GENERATED] = AS_GIVEN,
                                   [FIGURE_MEMORY] = AS_GIVEN,
                                   [FIGURE_BANDWIDTH] = AS_GIVEN}};

/* A list of them ends with one that has no names. */
struct unit {
    const char *names;
    double size;
    bool doubtful;
};

static const struct unit rates[] = {
    {"tps|t_s|tok_s|toks|tok_sec|tokens_s|tokens_sec|tok_per_s|tok_per_sec|tokens_per_s|"
     "tokens_per_sec|tokens_per_second|rate|speed|speed_tok_s|speed_tps|rate_tok_s",
     1},
    {0}};
static const struct unit times[] = {{"s|sec|secs|seconds", 1}, {"ms|msec|milliseconds", 1e-3}, {0}};
static const struct unit sizes[] = {{"bytes", 1},      {"mib", 0x1p20},   {"gib", 0x1p30},
                                    {"mb", 1e6, true}, {"gb", 1e9, true}, {0}};
static const struct unit flows[] = {{"bytes_per_second", 1}, {"gbps|gb_s", 1e9}, {0}};

static const struct stem {
    enum figure figure;
    const char *names;
    const struct unit *units;
} stems[] = {
    {FIGURE_PREFILL, "prompt|prefill|pp|prompt_eval|prompt_processing", rates},
    {FIGURE_DECODE, "generation|decode|tg|gen|eval", rates},
    {FIGURE_REQUEST, "request|each", rates},
    {FIGURE_OUTPUT, "output|wall", rates},
    {FIGURE_TOTAL, "total", rates},
    {FIGURE_TTFT, "ttft|first_token|time_to_first_token", times},
    {FIGURE_E2E, "e2e|e2e_latency|end_to_end|latency|total_time|wall|wall_time|elapsed|duration", times},
    {FIGURE_MEMORY, "memory|peak|peak_memory|peak_mem|vram|peak_vram", sizes},
    {FIGURE_BANDWIDTH, "read|measured", flows},
};

static const struct {
    const char *key, *others;
} condition_names[] = {
    {"prompt_tokens", "pp|n_prompt|input_tokens|prompt_length"},
    {"generated_tokens", "tg|n_gen|gen_tokens|generation_tokens|output_tokens|max_tokens"},
    {"batch", "batch_size|concurrency"},
    {"quantization", "quant"},
    {"machine", "device|hardware|chip|gpu"},
    {"label", "alias"},
};

struct meaning {
    enum figure figure;
    const struct unit *unit; /* NULL if the column holds no figure */
};

static const struct unit *find_unit(const struct unit *units, struct str name) {
    while (units->names && !is_among(name, units->names)) units++;
    return units->names ? units : NULL;
}

static struct meaning meaning_of(struct str column) {
    if (is_among(column, "prefill")) return (struct meaning){FIGURE_PREFILL, rates};
    if (is_among(column, "decode") || find_unit(rates, column)) return (struct meaning){FIGURE_DECODE, rates};
    for (size_t at = 0; at < column.n; at++) {
        for (const struct stem *stem = stems; column.p[at] == '_' && stem < stems + COUNT(stems); stem++) {
            if (!is_among(str_slice(column, 0, at), stem->names)) continue;
            const struct unit *unit = find_unit(stem->units, str_slice(column, at + 1, column.n));
            if (unit) return (struct meaning){stem->figure, unit};
        }
    }
    return (struct meaning){0};
}

bool names_a_figure(struct str column) {
    return meaning_of(column).unit;
}

/* A cell may repeat its column's unit. */
static struct str without_unit(struct str value, const struct unit *unit) {
    struct str rest = value, number = take_word(&rest);
    rest = trimmed(rest);
    return is_among(rest, unit == rates ? "tok/s|t/s|tokens/s|tps" : unit->names) ? number : value;
}

/* Returns whether the row has a column of figures at all. */
static bool take_figures(struct row *row, struct run *run) {
    bool any = false;
    for (struct cell *cell = row->cells; cell < row->cells + row->n; cell++) {
        struct meaning m = meaning_of(cell->key);
        if (!m.unit) continue;
        double value = m.unit->size * row_number(row, cell->key, without_unit(cell->value, m.unit));
        if (isnan(run->figures[m.figure])) run->figures[m.figure] = value;
        if (m.unit->doubtful && !isnan(value)) run->caveats |= 1U << CAVEAT_MEMORY_UNITS;
        cell->key.n = 0;
        any = true;
    }
    return any;
}

/* With a limit beside it, a count of output tokens is what a run achieved. */
static void take_length(struct row *row, struct run *run) {
    static const char *const counts[] = {"generated_tokens", "generation_tokens", "output_tokens"};
    for (int i = 0; row_find(row, "max_tokens") && i < COUNT(counts); i++)
        row_rename(row, counts[i], "completion_tokens");
    run->figures[FIGURE_GENERATED] = row_take_number(row, "completion_tokens");
}

static void name_conditions(struct row *row) {
    for (struct cell *cell = row->cells; cell < row->cells + row->n; cell++)
        for (int i = 0; i < COUNT(condition_names); i++)
            if (is_among(cell->key, condition_names[i].others) && !row_find(row, condition_names[i].key))
                cell->key = str_of(condition_names[i].key);
    row_rename(row, "tool", "engine");
    if (row_find(row, "spec_gbps"))
        row_set_number(row, "nominal_bytes_per_second", 1e9 * row_take_number(row, "spec_gbps"));
    if (is_among(row_get(row, "quantization"), "n/a|unknown|-|?")) row_take(row, "quantization");
}

static bool has_failed(struct input *in, const struct run *run) {
    struct row *row = &in->row;
    struct str status = row_take(row, "status"), error = row_take(row, "error");
    bool any = false;
    for (int f = 0; f < N_FIGURES; f++) any |= !isnan(run->figures[f]);
    bool ok = !status.n || is_among(status, "ok|success|succeeded|done|completed|pass|passed|true");
    if (any && !ok && !is_among(status, "fail|failed|failure|error|timeout|oom|interrupted|false"))
        input_warn(in, "this status is not one such as ok, so the run counts as failed");
    return !any || error.n || !ok;
}

static bool is_warm_up(struct row *row) {
    static const char *const words = "warmup|warm-up|warm_up|warm up";
    row_rename(row, "warmup", "warm_up");
    return is_among(row_take(row, "warm_up"), "true|yes|1") || is_among(row_get(row, "run"), words) ||
           is_among(row_get(row, "trial"), words);
}

bool import_plain(struct input *in, struct error *err) {
    struct row *row = &in->row;
    struct run run = run_of(&plain);
    if (!take_figures(row, &run) && !row_get(row, "error").n)
        return fail(err, "this has no figure that is known here, such as generation_tps or ttft_s");
    if (row_find(row, "ttft")) return fail(err, "the column ttft has no unit; call it ttft_s or ttft_ms");
    if (is_warm_up(row)) {
        in->report->n_warm_ups++;
        return true;
    }
    take_length(row, &run);
    name_conditions(row);
    run.failed = has_failed(in, &run);
    if (row_take_number(row, "cached_tokens") > 0) run.caveats |= 1U << CAVEAT_CACHED_PREFILL;
    if (row_take(row, "peak_memory").n) run.caveats |= 1U << CAVEAT_MEMORY_UNITS;
    run_check_ttft(&run, row_get_number(row, "prompt_tokens"));
    run_check_length(&run, row_get_number(row, "generated_tokens"));
    row_drop(row, "run|trial|rep|repeat|repetition|iteration|index|id|run_id|seed|date|time|timestamp|note|notes|"
                  "comment|comments|remarks");
    return input_add(in, &run, err);
}
