/* Checks and times the Metal kernels on made-up rows, and remembers the times on disk. */
#include "backend/mlx/kernel_trials.h"

#include <sys/utsname.h>

/* What is left between a right kernel and MLX's ops is a few roundings to bf16, each of 2^-8 at most. */
constexpr double MOST_ERROR = 0x1p-6;

/* Attention is timed over so many positions, whose KV is about the size of the largest cache. Under a shorter context
 * there is little to choose, and the kernel is used, since it copies nothing. */
constexpr int TIMED_POSITIONS = 16384, TIMED_SEQUENCES = 4;

/* Runs the comparison, and records how it went. A kernel is compiled when it first runs, so that may throw. */
template <class F>
bool KernelTrials::check(const std::string &name, F measure_error) {
    kernel_trial &trial = results.emplace_back(kernel_trial{.error = NAN, .seconds = NAN, .plain_seconds = NAN});
    snprintf(trial.name, sizeof trial.name, "%s", name.c_str());
    try {
        trial.error = measure_error();
        trial.used = trial.error < MOST_ERROR;
        if (!trial.used) error_set(&trial.failure, "it is off by %g", trial.error);
    } catch (const std::exception &failure) {
        error_set(&trial.failure, "%s", failure.what());
    }
    return trial.used;
}

/* A model's DeltaNet layers have one shape. */
bool KernelTrials::passes(const DeltaNet &deltanet) {
    if (!deltanet_passes) deltanet_passes = check("DeltaNet", [&] { return deltanet.kernel_error(); });
    return *deltanet_passes;
}

/* ---- Paged attention ---- */

namespace {
/* One layer with a pool of its own, and attention over it in both ways. */
struct TrialLayer {
    const attention_op &op;
    Kv kv;

    TrialLayer(const attention_op &shape, const ComputeMode &mode, kv_type type, int pages)
        : op(shape), kv({&op}, mode, {.context = pages * PAGE_TOKENS, .pages = pages, .kv = type}) {
        kv.reserve(pages);
    }

    array with_sdpa(Spans spans, const array &queries) const {
        Arrays results;
        int row = 0;
        for (const span &s : spans) {
            const KvArrays arrays = kv.read(0, s, seen_by(op, s, 0).first);
            results.push_back(attend_with_sdpa(op, s, cut(queries, 0, row, s.n_rows), arrays));
            row += s.n_rows;
        }
        return mx::concatenate(results, 0);
    }
};
} // namespace

/* Three sequences see parts of the same pages, which are out of order: one a single key, one across the end of a page,
 * and one all of them. The shortest leaves a split empty, and the longest has splits that cross pages, as in a long
 * context. MLX's attention gets the queries in float32, and so computes in that. */
double KernelTrials::attention_error(const attention_op &op) const {
    constexpr int PAGES[] = {2, 0, 1}, POSITIONS = 150, SPLITS = 2;
    TrialLayer layer(op, mode, bounds.kv, COUNT(PAGES));
    const span all = {.n_rows = POSITIONS, .pages = PAGES};
    const mx::Shape shape = {POSITIONS, op.kv_heads, 1, op.head_dim};
    layer.kv.append(0, layer.kv.positions_of({&all, 1}), random_array(shape, mode.type, 1),
                    random_array(shape, mode.type, 2), {});
    const span spans[] = {{.n_rows = 1, .pages = PAGES},
                          {.pos = PAGE_TOKENS - 2, .n_rows = 5, .pages = PAGES},
                          {.pos = POSITIONS - 2, .n_rows = 2, .pages = PAGES}};
    const array queries = random_array({1 + 5 + 2, op.heads, 1, op.head_dim}, mode.type, 3);
    return relative_error(paged_attention(op, layer.kv, 0, spans, queries, SPLITS),
                          layer.with_sdpa(spans, mx::astype(queries, mx::float32)));
}

/* Returns the best time of a call in a dependent chain, as between layers. Independent calls would overlap. */
template <class F>
static double seconds_of(const array &queries, F attend) {
    constexpr int CHAIN = 4, MOST_RUNS = 8;
    constexpr double ENOUGH_SECONDS = 0.05;
    attend(queries).eval();
    double best = INFINITY;
    const double began = clock_seconds();
    for (int run = 0; run < MOST_RUNS && clock_seconds() - began < ENOUGH_SECONDS; run++) {
        const double start = clock_seconds();
        array x = queries;
        for (int call = 0; call < CHAIN; call++) x = attend(x);
        x.eval();
        best = fmin(best, (clock_seconds() - start) / CHAIN);
    }
    return best;
}

/* The two ways round differently, so the first times on a machine are kept, and it goes on giving the same text. They
 * hold for one chip, system, MLX and kernel. */
static std::string timings_path(const std::string &folder, const char *trial) {
    char chip[96];
    platform_cpu_name(chip, sizeof chip);
    utsname system = {};
    uname(&system);
    const std::string key = std::string(trial) + chip + system.release + mx::version() + paged_attention_source;
    return folder + "/" + std::to_string(std::hash<std::string>()(key));
}

static bool recall_times(const std::string &folder, kernel_trial &trial) {
    FILE *file = folder.empty() ? nullptr : fopen(timings_path(folder, trial.name).c_str(), "re");
    if (!file) return false;
    long kernel, plain; /* nanoseconds */
    const bool whole = fscanf(file, "%ld %ld", &kernel, &plain) == 2;
    fclose(file);
    if (whole) trial.seconds = kernel * 1e-9, trial.plain_seconds = plain * 1e-9;
    return whole;
}

/* If they cannot be written, the next load measures them again. */
static void remember_times(const std::string &folder, const kernel_trial &trial) {
    const std::string line = std::to_string(lround(trial.seconds * 1e9)) + " " +
                             std::to_string(lround(trial.plain_seconds * 1e9)) + " " + trial.name + "\n";
    const str text = {line.data(), line.size()};
    error ignored;
    if (!folder.empty() && file_make_private_folder(folder.c_str(), &ignored))
        file_replace(timings_path(folder, trial.name).c_str(), &text, 1, &ignored);
}

/* Times one sequence whose pages are consecutive, and several whose pages alternate. */
KernelUse KernelTrials::time_attention(const attention_op &op, const std::string &name) {
    constexpr int PAGES = TIMED_POSITIONS / PAGE_TOKENS;
    const kernel_trial checked = results.back();
    std::optional<TrialLayer> layer;
    results.pop_back();
    KernelUse use;
    for (const int n : {1, TIMED_SEQUENCES})
        for (int range = 0; range < COUNT(ROW_RANGES); range++) {
            const int rows = ROW_RANGES[range].timed;
            kernel_trial &trial = results.emplace_back(checked);
            snprintf(trial.name, sizeof trial.name, "%s, %d x %d rows", name.c_str(), n, rows);
            if (!recall_times(folder, trial)) {
                if (!layer) layer.emplace(op, mode, bounds.kv, PAGES);
                int pages[PAGES];
                std::vector<span> spans;
                for (int i = 0; i < PAGES; i++) pages[i % n * (PAGES / n) + i / n] = i;
                for (int i = 0; i < n; i++)
                    spans.push_back(
                        {.pos = TIMED_POSITIONS / n - rows, .n_rows = rows, .pages = pages + i * (PAGES / n)});
                const array queries = random_array({n * rows, op.heads, 1, op.head_dim}, mode.type, 1);
                trial.seconds =
                    seconds_of(queries, [&](const array &x) { return paged_attention(op, layer->kv, 0, spans, x); });
                trial.plain_seconds = seconds_of(queries, [&](const array &x) { return layer->with_sdpa(spans, x); });
                remember_times(folder, trial);
            }
            use.wins[n > 1][range] = trial.used = trial.seconds <= trial.plain_seconds;
        }
    return use;
}

static std::string name_of(const attention_op &op, kv_type kv) {
    std::string name = "paged attention, " + std::to_string(op.heads) + "/" + std::to_string(op.kv_heads) +
                       " heads of " + std::to_string(op.head_dim) + (kv == KV_Q8 ? ", q8" : ", bf16");
    if (op.window) name += ", window " + std::to_string(op.window);
    return op.bidirectional ? name + ", bidirectional" : name;
}

KernelUse KernelTrials::use_for(const attention_op &layer) {
    if (!has_paged_attention(layer, mode)) return {};
    const attention_op op = {.heads = layer.heads,
                             .kv_heads = layer.kv_heads,
                             .head_dim = layer.head_dim,
                             .window = layer.window,
                             .bidirectional = layer.bidirectional};
    const std::string name = name_of(op, bounds.kv);
    const auto [known, is_new] = uses.try_emplace(name);
    KernelUse &use = known->second;
    if (!is_new || !check(name, [&] { return attention_error(op); })) return use;
    if (bounds.context >= TIMED_POSITIONS) return use = time_attention(op, name);
    for (auto &wins : use.wins) std::ranges::fill(wins, true);
    return use;
}
