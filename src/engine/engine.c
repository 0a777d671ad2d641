/* The engine's loop: submits the steps that the scheduler makes, waits for them and emits their tokens.
 *
 * Overlap scheduling: if the back end runs ahead, the next step is queued behind a decode step, so the device
 * does not wait for the host. A step with prefill runs alone: it is long, so the gap is small beside it; a cancelled
 * prompt stops at once; its state can be saved; and the time of a first token is not blurred by the second. So does
 * a step whose tokens decide the masks of the next, and one with drafts that the device does not accept
 * by itself, since they decide where the next starts. */
#include "engine/engine.h"

#include <stdlib.h>

#include "base/platform.h"
#include "engine/constraint.h"
#include "engine/host_weights.h"
#include "engine/memory_plan.h"
#include "engine/scheduler.h"

enum { MAX_SLOTS = 4096, MAX_COMPILES = 6 };

struct engine {
    struct backend *backend;
    const struct program *program;
    int context, slots;
    enum kv_type kv;
    struct limits limits;
    struct scheduler scheduler;
    struct scheduled_step steps[BACKEND_QUEUE]; /* a ring: n_queued from `oldest` on are in flight */
    int oldest, n_queued;
    double last_retired; /* by clock_seconds() */
    int64_t last_id;
    int n_cancelling; /* cancelled sequences whose sinks have not been told */
    bool broken;      /* the device has failed, and may not be called again */
};

static bool validate_options(const struct engine_options *o, struct error *err) {
    if (o->slots < 0 || o->slots > MAX_SLOTS)
        return fail(err, "from 1 to %d requests can run at once, not %d", MAX_SLOTS, o->slots);
    if (o->context < 2) return fail(err, "--context must be at least 2, not %d", o->context);
    return o->chunk_rows >= 0 || fail(err, "a prompt chunk cannot have %d rows", o->chunk_rows);
}

static bool make_plan(struct backend *backend, const struct program *program, const struct engine_options *options,
                      struct memory_plan *plan, struct error *err) {
    return validate_options(options, err) && plan_engine(backend, program, options, plan, err);
}

bool engine_plan(struct backend *backend, const struct program *program, const struct engine_options *options,
                 struct limits *out, struct error *err) {
    struct memory_plan plan = {0};
    bool fits = make_plan(backend, program, options, &plan, err);
    *out = plan.limits;
    return fits;
}

/* Warns if a recurrent model has only SPARE_SNAPSHOT, which the prefix cache cannot use. */
static void warn_of_no_reuse(const struct engine_options *options, const struct limits *limits) {
    if (limits->snapshots != 1 || options->cache.off || !options->warn || options->warned) return;
    options->warn("no prompt will be reused, since the memory has no room for a snapshot of the model's state; "
                  "use a larger --memory, free some memory, or use a smaller model");
}

/* After compile() has failed, has the next plan ask less of the host. Returns false if this one asked nothing. */
static bool ask_less_of_host(struct backend *backend, const struct limits *failed) {
    if (limits_move_weights(failed) && !failed->pageable) backend->pinning = PINS_NO_WEIGHTS;
    else if (failed->offload) backend->pinning = PINS_NOTHING;
    else if (failed->pageable) backend->offloads = false;
    else return false;
    return true;
}

/* Returns whether another program has taken memory of the device since it was planned for, and notes what is left. */
static bool memory_was_taken(struct backend *backend, struct engine_options *options) {
    size_t now = backend->own_memory ? backend->calls->free_memory(backend) : 0;
    if (!now || plan_steady_free(now, options->free_bytes) >= options->free_bytes) return false;
    options->free_bytes = now;
    return true;
}

/* If compile() fails, as it does where the host can pin little or the device has lost memory, this plans again. */
static bool plan_and_compile(struct backend *backend, const struct program *program, struct engine_options options,
                             struct memory_plan *plan, struct error *err) {
    if (backend->own_memory && !options.free_bytes) options.free_bytes = backend->calls->free_memory(backend);
    if (!make_plan(backend, program, &options, plan, err)) return false;
    struct error warning = {0};
    for (int attempt = 1; !backend->calls->compile(backend, program, &plan->limits, err); attempt++) {
        bool taken = memory_was_taken(backend, &options);
        if (attempt == MAX_COMPILES || !(taken || ask_less_of_host(backend, &plan->limits))) return false;
        if (!make_plan(backend, program, &options, plan, taken ? err : &(struct error){0}))
            return !taken && fail_in(err, "the model does not fit on %s without host memory", backend->name);
        error_set(&warning, "%s: %s",
                  taken                   ? "another program has taken memory of the GPU, so using less"
                  : plan->limits.pageable ? "keeping weights in host memory that is not pinned, which is slower"
                  : plan->limits.offload  ? "keeping all layers on the GPU, with less context"
                                          : "keeping the whole model on the GPU, with less context",
                  err->text);
    }
    if (*warning.text && options.warn && !options.warned) options.warn(warning.text);
    return true;
}

struct engine *engine_open(struct backend *backend, const struct program *program, const struct engine_options *options,
                           struct error *err) {
    struct memory_plan plan;
    if (!plan_and_compile(backend, program, *options, &plan, err)) return NULL;
    struct limits limits = plan.limits;
    struct cache_options cache = options->cache; /* its host tier was sized before any weights took that memory */
    if (limits_move_weights(&limits)) cache.host_bytes = MIN(cache.host_bytes, platform_free_memory() / 2);
    struct slots *slots = slots_create(backend, program, &plan, &cache, err);
    if (!slots) return NULL;
    warn_of_no_reuse(options, &limits);
    if (options->encoder) options->encoder->room = plan.encoder_room;

    struct engine *e = allocate(1, sizeof *e);
    *e = (struct engine){.backend = backend,
                         .program = program,
                         .context = limits.context,
                         .slots = limits.slots,
                         .kv = limits.kv,
                         .limits = limits,
                         .scheduler = {.slots = slots,
                                       .policy = policy_create(options->drafts, program, &limits, options->warn),
                                       .dflash = dflash_create(program, &limits),
                                       .encode_job = {options->encoder, program->hidden_size},
                                       .chunk_rows = plan.chunk_rows,
                                       .prefill_rows = plan.prefill_rows}};
    for (struct scheduled_step *step = e->steps; step < e->steps + BACKEND_QUEUE; step++) {
        step->spans = allocate(limits.slots, sizeof *step->spans);
        step->sequences = allocate(limits.slots, sizeof *step->sequences);
    }
    return e;
}

void engine_close(struct engine *e) {
    if (!e) return;
    struct error ignored; /* a step in flight writes into its sequences, so it has to end first */
    for (; !e->broken && e->n_queued; e->n_queued--) e->broken = !e->backend->calls->wait(e->backend, &ignored);
    for (struct scheduled_step *step = e->steps; step < e->steps + BACKEND_QUEUE; step++) {
        free(step->spans);
        free(step->sequences);
    }
    scheduler_free(&e->scheduler);
    policy_free(e->scheduler.policy);
    dflash_free(e->scheduler.dflash);
    slots_free(e->scheduler.slots, !e->broken);
    free(e);
}

int engine_context(const struct engine *e) {
    return e->context;
}

int engine_slots(const struct engine *e) {
    return e->slots;
}

const struct limits *engine_limits(const struct engine *e) {
    return &e->limits;
}

enum kv_type engine_kv_type(const struct engine *e) {
    return e->kv;
}

size_t engine_page_bytes(const struct engine *e) {
    return e->scheduler.slots->cache->size.page;
}

int engine_prefill_rows(const struct engine *e) {
    return e->scheduler.prefill_rows;
}

struct draft_setup engine_drafts(const struct engine *e) {
    return policy_setup(e->scheduler.policy);
}

bool engine_idle(const struct engine *e) {
    return !e->scheduler.n;
}

bool engine_write_back(struct engine *e) {
    assert(engine_idle(e));
    return cache_write_back(e->scheduler.slots->cache);
}

void engine_clear_cache(struct engine *e) {
    cache_evict_all(e->scheduler.slots->cache);
}

struct engine_stats engine_stats(const struct engine *e) {
    const struct scheduler *s = &e->scheduler;
    const struct page_pool *pool = &s->slots->cache->pool;
    return (struct engine_stats){.running = s->n_running,
                                 .waiting = s->n - s->n_running,
                                 .pages_used = pool->n_owned[BY_SEQUENCE],
                                 .pages_total = pool->limit,
                                 .pages_cached = pool->n_owned[BY_TREE],
                                 .preemptions = s->n_preemptions,
                                 .images_encoded = s->encode_job.n_encoded};
}

int64_t engine_add(struct engine *e, const struct request *request, struct error *err) {
    struct sequence *q =
        sequence_create(request, e->program, e->context, engine_drafts(e), e->scheduler.encode_job.encoder, err);
    if (!q) {
        constraint_free(request->constraint);
        return 0;
    }
    scheduler_add(&e->scheduler, q);
    return q->id = ++e->last_id;
}

void engine_cancel(struct engine *e, int64_t id) {
    for (int i = 0; i < e->scheduler.n; i++) {
        struct sequence *q = e->scheduler.sequences[i];
        if (q->id != id || q->finish || q->cancelling) continue;
        q->cancelling = true;
        e->n_cancelling++;
    }
}

/* Finishes the cancelled requests, in a loop, since a sink may cancel one that was already passed. If no step is in
 * flight, it then caches and frees the finished sequences. */
static bool reap_finished(struct engine *e, struct error *err) {
    for (int i = 0; e->n_cancelling; i = (i + 1) % e->scheduler.n) {
        struct sequence *q = e->scheduler.sequences[i];
        if (!q->cancelling || q->finish) continue;
        e->n_cancelling--;
        sequence_finish_without_token(q, FINISH_CANCELLED);
    }
    return e->n_queued || scheduler_sweep(&e->scheduler, err);
}

static struct scheduled_step *next_step(struct engine *e) {
    return &e->steps[(e->oldest + e->n_queued) % BACKEND_QUEUE];
}

static void fill_masks(void *context) {
    const struct scheduled_step *step = context;
    for (int i = 0; i < step->n; i++)
        if (step->spans[i].masks) sequence_fill_masks(step->sequences[i], &step->spans[i]);
}

static bool submit(struct engine *e, struct error *err) {
    struct scheduled_step *step = next_step(e);
    step->started = clock_seconds();
    e->n_queued++;
    struct batch batch = {step->spans, step->n, fill_masks, step, policy_draft_tokens(e->scheduler.policy)};
    return e->backend->calls->submit(e->backend, &batch, err);
}

static bool fill_queue(struct engine *e, struct error *err) {
    if (!e->n_queued) {
        if (!scheduler_schedule(&e->scheduler, next_step(e), err)) return false;
        if (!next_step(e)->n) return true;
        if (!submit(e, err)) return false;
    }
    const struct scheduled_step *oldest = &e->steps[e->oldest];
    if (!e->backend->runs_ahead || oldest->prompt_rows || oldest->ends_on_host) return true;
    return !scheduler_schedule_ahead(&e->scheduler, next_step(e)) || submit(e, err);
}

/* Shares out among a step's decoding requests what the back end's totals have gained since `before`. */
static void share_traffic(const struct engine *e, const struct scheduled_step *step, struct link_traffic before) {
    struct link_traffic gained = link_traffic_add(e->backend->traffic, before, -1);
    double cached_share = e->limits.expert_slots ? host_weights_cached_share(e->program, &e->limits) : 0;
    int n_decoding = 0;
    for (int i = 0; i < step->n; i++) n_decoding += sequence_decodes(step->sequences[i], &step->spans[i]);
    for (int i = 0; i < step->n; i++) {
        struct link_usage *used = &step->sequences[i]->timings.link;
        if (sequence_decodes(step->sequences[i], &step->spans[i]))
            used->traffic = link_traffic_add(used->traffic, gained, 1.0 / n_decoding);
        used->rate = e->backend->link_rate;
        used->cached_share = cached_share;
    }
}

static bool retire_oldest(struct engine *e, struct error *err) {
    struct scheduled_step *step = &e->steps[e->oldest];
    e->oldest = (e->oldest + 1) % BACKEND_QUEUE;
    e->n_queued--;
    struct link_traffic before = e->backend->traffic;
    if (!e->backend->calls->wait(e->backend, err)) return false;
    if (limits_move_weights(&e->limits)) share_traffic(e, step, before);
    for (int i = 0; step->prompt_rows && i < step->n; i++)
        if (!slots_cache_snapshots(e->scheduler.slots, step->sequences[i], err)) return false;
    double now = clock_seconds();
    scheduler_learn(&e->scheduler, step, now - MAX(step->started, e->last_retired));
    e->last_retired = now;
    for (int i = 0; i < step->n; i++) sequence_receive(step->sequences[i], &step->spans[i], step->started, now);
    return true;
}

static bool advance(struct engine *e, struct error *err) {
    if (e->n_cancelling && !reap_finished(e, err)) return false;
    if (engine_idle(e)) return true;
    if (!fill_queue(e, err)) return false;
    bool submitted = e->n_queued;
    if (submitted && !(retire_oldest(e, err) && reap_finished(e, err))) return false;
    return !scheduler_encode(&e->scheduler, !submitted) || reap_finished(e, err);
}

bool engine_step(struct engine *e, struct error *err) {
    e->broken = !advance(e, err);
    return !e->broken;
}
