/* The MLX module's entry points: they open the device, set MLX's limits on memory, and turn exceptions into errors. */
#include "backend/mlx/runner.h"

constexpr int CHUNK_ROWS = 2048; /* as in mlx-lm */

/* Returns how much the system lets the GPU keep resident. Metal makes room for that at other programs' expense. MLX's
 * CUDA build has no such limit. */
static size_t working_set() {
    const auto &info = mx::device_info();
    const auto limit = info.find("max_recommended_working_set_size");
    return std::get<size_t>(limit != info.end() ? limit->second : info.at("total_memory"));
}

/* The user's own setting wins. */
static void configure(const char *name, int value) {
    if (!getenv(name)) mx::config::update(name, value);
}

/* Metal sends a command buffer after 40 or 50 ops or million elements of inputs, which one stack of experts exceeds.
 * MLX reads these limits once, when it first touches the GPU. */
static void lengthen_command_buffers(const program &p) {
    const bool has_experts = std::any_of(p.ops, p.ops + p.n_ops, [](const op &o) { return o.kind == OP_MOE; });
    if (!has_experts || !mx::metal::is_available()) return;
    configure("MLX_MAX_OPS_PER_BUFFER", 1000);
    configure(BUFFER_SIZE_LIMIT, 2000);
}

/* MLX's CUDA build throws once a cache of graphs has missed twice its size, which a server's many shapes bring about.
 * TF32, which the M5 has too, would round the matmuls of `plain`. */
static void set_defaults(bool exact) {
    configure("MLX_ENABLE_CACHE_THRASHING_CHECK", 0);
    configure("MLX_ENABLE_TF32", !exact);
}

/* MLX's limits belong to the process. These raise them by what one program takes, for as long as it is loaded. A vision
 * tower is loaded after its language model and closed before it, and adds to that one's limits. */
class MemoryLimits {
  public:
    MemoryLimits(const footprint &size, const limits &bounds)
        : own(size.weights + size.scratch + size.state * bounds.slots + size.snapshot * bounds.snapshots +
              size.page * bounds.pages),
          scratch(size.scratch) {
        const size_t total = MAX(mx::get_active_memory(), all_loaded.load()) + own;
        all_loaded += own;
        wired = mx::set_wired_limit(on_gpu() ? MIN(total, working_set()) : 0); /* stays resident between steps */
        cached = mx::set_cache_limit(all_scratch += scratch);                  /* freed, and kept for reuse */
        active = mx::set_memory_limit(total); /* beyond it, ops wait for earlier ones to free their arrays */
    }

    ~MemoryLimits() {
        all_loaded -= own;
        all_scratch -= scratch;
        mx::set_memory_limit(active);
        mx::set_cache_limit(cached);
        mx::set_wired_limit(wired);
        mx::clear_cache();
    }

  private:
    static inline std::atomic<size_t> all_loaded, all_scratch;
    const size_t own, scratch;
    size_t wired, cached, active;
};

namespace {
struct Mlx : backend {
    ComputeMode mode = {mx::float32};
    int threads;
    std::optional<MemoryLimits> memory;
    std::optional<KernelTrials> trials;
    std::optional<Runner> runner;
};
} // namespace

template <class F>
static bool guarded(backend *b, error *err, F body) {
    try {
        body(*static_cast<Mlx *>(b));
        return true;
    } catch (const std::bad_alloc &) {
        return fail(err, "MLX: out of memory; use a smaller --memory or a smaller model");
    } catch (const std::exception &failure) {
        return fail(err, "MLX: %s", failure.what());
    }
}

/* Calls a method of the runner or of its KV cache, for the backend_calls member that stands for it. */
template <auto method, class... Arguments>
static bool on_runner(backend *b, error *err, Arguments... arguments) {
    return guarded(b, err, [&](Mlx &m) {
        if constexpr (std::is_invocable_v<decltype(method), Kv &, Arguments...>)
            (m.runner->store.kv.*method)(arguments...);
        else ((*m.runner).*method)(arguments...);
    });
}

static double measure_bandwidth() {
    constexpr int ROWS = 1 << 15, COLS = 1 << 12, PASSES = 4; /* 537 MB, to be well past any cache */
    array ones = mx::ones({ROWS, COLS}, mx::float32);
    mx::sum(mx::sum(ones, 1)).eval(); /* which also has Metal build the kernels */
    const double start = clock_seconds();
    Arrays sums;
    for (int pass = 0; pass < PASSES; pass++) sums.push_back(mx::sum(mx::sum(ones, 1)));
    const float total = mx::sum(mx::stack(sums)).item<float>();
    return total == (float)PASSES * ROWS * COLS ? PASSES * ones.nbytes() / (clock_seconds() - start) : 0;
}

static double measure_gemm() {
    const int size = on_gpu() ? 4096 : 512;
    const array ones = mx::ones({size, size}, on_gpu() ? mx::bfloat16 : mx::float32);
    mx::matmul(ones, ones).eval();
    const double start = clock_seconds();
    array product = mx::matmul(ones, ones);
    product.eval();
    const double seconds = clock_seconds() - start;
    return mx::astype(mx::min(product), mx::float32).item<float>() == (float)size ? 2.0 * size * size * size / seconds
                                                                                  : 0;
}

template <double (*MEASURE)()>
static double measured(backend *b) {
    double rate = 0;
    error ignored;
    guarded(b, &ignored, [&](Mlx &) { rate = MEASURE(); });
    mx::clear_cache();
    return rate;
}

static void add_notice(Mlx &m, const std::string &text) {
    error_set(&m.notice, "%s%s%s", m.notice.text, m.notice.text[0] ? "; " : "", text.c_str());
}

/* From the M5 on, the GPU has matrix units. Only MLX's build for macOS 26.2 and later has kernels for them. */
static bool misses_matrix_units() {
    char chip[96];
    platform_cpu_name(chip, sizeof chip);
    const char *series = strstr(chip, "Apple M");
    return series && atoi(series + strlen("Apple M")) >= 5 && on_gpu() && !mx::metal::is_nax_available();
}

static void load(Mlx &m, const program &p, const limits &bounds) {
    const footprint size = Plan::measure(p, bounds, m.mode);
    m.memory.emplace(size, bounds);
    m.trials.emplace(m.mode, bounds, m.timings_folder);
    m.runner.emplace(p, bounds, m.mode, m.threads, *m.trials);
    m.kernel_trials = m.trials->results.data();
    m.n_kernel_trials = m.trials->results.size();
    if (const size_t requantized = m.runner->plan.requantized_bytes)
        add_notice(m, "MLX lacks some of this model's types, so " +
                          std::to_string(DIV_UP(100 * requantized, size.weights)) +
                          "% of its weights, by size, are requantized to wider codes");
    if (misses_matrix_units())
        add_notice(m, "prompts run slowly, since MLX does not use this chip's matrix units: update macOS to 26.2 or "
                      "later, and then install Ridge again");
    for (int i = 0; i < p.n_ops; i++)
        if (p.ops[i].kind == OP_PLE_LOOKUP) m.runs_ahead = false; /* the host needs each token to read the table */
    for (const kernel_trial &trial : m.trials->results)
        if (trial.failure.text[0] && !m.warning.text[0])
            error_set(
                &m.warning,
                "the model runs slowly, because a Metal kernel failed its check (%s: %.700s); please report this, "
                "with the file of `ridge doctor --speed --out FILE`",
                trial.name, trial.failure.text);
}

static const backend_calls calls = {
    .close =
        [](backend *b) {
            error ignored;
            guarded(b, &ignored, [](Mlx &) { mx::synchronize(); });
            delete static_cast<Mlx *>(b);
        },
    .free_memory =
        [](backend *b) {
            size_t free = 0;
            error ignored;
            guarded(b, &ignored, [&](Mlx &) {
                free = on_gpu() ? working_set() - MIN(working_set(), mx::get_active_memory()) : platform_free_memory();
            });
            return free;
        },
    .read_bandwidth = measured<measure_bandwidth>,
    .multiply_rate = measured<measure_gemm>,
    .supports =
        [](backend *b, const program *p, error *err) {
            return guarded(b, err, [&](Mlx &) {
                lengthen_command_buffers(*p);
                mx::default_stream(mx::default_device()); /* throws if the GPU cannot be used */
            });
        },
    .footprint =
        [](backend *b, const program *p, const limits *bounds) {
            footprint size = {.page = 1}; /* after a failure, compile() meets it again and reports it */
            error ignored;
            guarded(b, &ignored, [&](Mlx &m) { size = Plan::measure(*p, *bounds, m.mode); });
            return size;
        },
    .compile = [](backend *b, const program *p, const limits *bounds,
                  error *err) { return guarded(b, err, [&](Mlx &m) { load(m, *p, *bounds); }); },
    .reserve = [](backend *b, int n, error *err) { return on_runner<&Kv::reserve>(b, err, n); },
    .submit = [](backend *b, const batch *work,
                 error *err) { return on_runner<&Runner::submit>(b, err, *work, b->op_seconds); },
    .wait = [](backend *b, error *err) { return on_runner<&Runner::wait>(b, err); },
    .page_save = [](backend *b, int page, void *kv, error *err) { return on_runner<&Kv::save>(b, err, page, kv); },
    .page_load = [](backend *b, int page, const void *kv,
                    error *err) { return on_runner<&Kv::load>(b, err, page, kv); },
    .page_copy = [](backend *b, int from, int to, error *err) { return on_runner<&Kv::copy>(b, err, from, to); },
    .snapshot_take = [](backend *b, int slot, int pos, int snapshot,
                        error *err) { return on_runner<&Runner::snapshot_take>(b, err, slot, pos, snapshot); },
    .restore = [](backend *b, int slot, int snapshot, const int *tokens, int n,
                  error *err) { return on_runner<&Runner::restore>(b, err, slot, snapshot, tokens, n); },
    .snapshot_save = [](backend *b, int snapshot, void *state,
                        error *err) { return on_runner<&Runner::snapshot_save>(b, err, snapshot, state); },
    .snapshot_load = [](backend *b, int snapshot, const void *state,
                        error *err) { return on_runner<&Runner::snapshot_load>(b, err, snapshot, state); },
};

/* It leaves the GPU untouched, so that supports() can still set its limits for the program. */
static void open_device(Mlx &m, const backend_options &options) {
    if (options.kernels && strcmp(options.kernels, "plain") != 0)
        throw std::runtime_error("the only kernels to choose are plain");
    if (options.cards[0]) throw std::runtime_error("there is only one device");
    m.calls = &calls;
    set_defaults(options.kernels);
    /* On a CPU, bfloat16 is several times slower than float32. Tests simulate Metal there. */
    const bool plain = options.kernels, fuses = !plain && (on_gpu() || mx::metal::is_available());
    m.mode = {fuses ? mx::bfloat16 : mx::float32, fuses, plain};
    m.kv_type = fuses ? "bf16" : "f32";
    snprintf(m.state_format, sizeof m.state_format, "mlx 3 %s %s%s", on_gpu() ? "gpu" : "cpu", m.kv_type,
             plain ? " exact" : "");
    m.threads = options.threads;
    m.chunk_rows = CHUNK_ROWS;
    m.serving_slots = 32;
    m.runs_ahead = m.snapshot_points_round = m.converts_weights = true;
    char chip[96];
    platform_cpu_name(chip, sizeof chip);
    snprintf(m.name, sizeof m.name, "mlx");
    snprintf(m.description, sizeof m.description, "%s, MLX %.20s on the %s, %s kernels", chip, mx::version(),
             on_gpu() ? "GPU" : "CPU", fuses ? "fused" : "plain");
}

extern "C" __attribute__((visibility("default"))) backend *mlx_open(const backend_options *options, error *err) {
    auto device = std::make_unique<Mlx>();
    return guarded(device.get(), err, [&](Mlx &m) { open_device(m, *options); }) ? device.release() : nullptr;
}
