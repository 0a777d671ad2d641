/* Drives the back end: submits the steps that the scheduler plans, waits for them and hands out their tokens.
 *
 * Where the back end runs ahead, a step of decode rows has the next one queued behind it, so the device never waits for
 * the host. A step with prompt work runs alone: it is long, so the gap is small beside it; a cancelled prompt stops at
 * once; its state can be saved; and the time of a first token is not blurred by the second. So does a step whose
 * tokens decide the masks of the next, and one with drafts, whose tokens decide where the next starts. */
#include "engine/engine.h"

#include <stdlib.h>

#include "base/platform.h"
#include "engine/plan.h"
#include "engine/scheduler.h"
#include "engine/steer.h"

enum { MAX_SLOTS = 4096 };

struct engine {
    struct backend *backend;
    const struct program *program;
    int context;
    struct scheduler scheduler;
    struct step steps[BACKEND_QUEUE]; /* a ring: n_queued from `oldest` on are in flight */
    int oldest, n_queued;
    double last_retired; /* by clock_seconds() */
    int64_t last_id;
    int n_cancelling; /* cancelled sequences whose sinks have not been told */
};

static bool validate_options(const struct engine_options *o, struct error *err) {
    if (o->slots < 1 || o->slots > MAX_SLOTS)
        return fail(err, "from 1 to %d requests can run at once, not %d", MAX_SLOTS, o->slots);
    if (o->context < 2) return fail(err, "--context must be at least 2, not %d", o->context);
    return o->chunk_rows >= 0 || fail(err, "a prompt chunk cannot have %d rows", o->chunk_rows);
}

bool engine_plan(struct backend *backend, const struct program *program, const struct engine_options *options,
                 struct limits *out, struct error *err) {
    if (!validate_options(options, err)) return false;
    int chunk_rows = options->chunk_rows ? options->chunk_rows : backend->chunk_rows;
    chunk_rows = (int)MIN(chunk_rows, (int64_t)options->context * options->slots);
    *out = (struct limits){.slots = options->slots,
                           .context = options->context,
                           .rows = chunk_rows + options->slots - 1,
                           .out_rows = options->slots};
    draft_widen(options->drafts, backend, program, options->memory, out);
    return plan_memory(backend, program, options->memory, 1, out, err);
}

struct engine *engine_open(struct backend *backend, const struct program *program, const struct engine_options *options,
                           struct error *err) {
    struct limits limits;
    if (!engine_plan(backend, program, options, &limits, err)) return NULL;
    if (!backend->calls->compile(backend, program, &limits, err)) return NULL;
    struct slots *slots = slots_create(backend, program, &limits, err);
    if (!slots) return NULL;

    struct engine *e = allocate(1, sizeof *e);
    *e = (struct engine){.backend = backend,
                         .program = program,
                         .context = limits.context,
                         .scheduler = {.slots = slots,
                                       .policy = policy_create(options->drafts, program, &limits, options->warn),
                                       .chunk_rows = limits.rows - limits.out_rows + 1}};
    for (struct step *step = e->steps; step < e->steps + BACKEND_QUEUE; step++) {
        step->spans = allocate(limits.slots, sizeof *step->spans);
        step->sequences = allocate(limits.slots, sizeof *step->sequences);
    }
    return e;
}

void engine_close(struct engine *e) {
    if (!e) return;
    struct error ignored; /* a step in flight writes into its sequences, so it has to end first */
    while (e->n_queued > 0 && e->backend->calls->wait(e->backend, &ignored)) e->n_queued--;
    for (struct step *step = e->steps; step < e->steps + BACKEND_QUEUE; step++) {
        free(step->spans);
        free(step->sequences);
    }
    scheduler_free(&e->scheduler);
    policy_free(e->scheduler.policy);
    slots_free(e->scheduler.slots);
    free(e);
}

int engine_context(const struct engine *e) {
    return e->context;
}

struct draft_setup engine_drafts(const struct engine *e) {
    return policy_setup(e->scheduler.policy);
}

bool engine_idle(const struct engine *e) {
    return !e->scheduler.n;
}

struct engine_stats engine_stats(const struct engine *e) {
    const struct scheduler *s = &e->scheduler;
    struct engine_stats stats = {.running = s->n_running,
                                 .waiting = s->n - s->n_running,
                                 .pages_total = s->slots->pool.limit,
                                 .preemptions = s->n_preemptions};
    for (int i = 0; i < s->n_running; i++) stats.pages_used += s->sequences[i]->slot->table.n;
    return stats;
}

int64_t engine_add(struct engine *e, const struct request *request, struct error *err) {
    struct sequence *q = sequence_create(request, e->program, e->context, engine_drafts(e), err);
    if (!q) {
        steer_free(request->steer);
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

/* Goes round until none is left, since a sink may cancel a request that has been passed. */
static void finish_cancelled(struct engine *e) {
    for (int i = 0; e->n_cancelling; i = (i + 1) % e->scheduler.n) {
        struct sequence *q = e->scheduler.sequences[i];
        if (!q->cancelling || q->finish) continue;
        e->n_cancelling--;
        sequence_finish_cancelled(q);
    }
    scheduler_sweep(&e->scheduler);
}

static struct step *next_step(struct engine *e) {
    return &e->steps[(e->oldest + e->n_queued) % BACKEND_QUEUE];
}

static void fill_masks(void *context) {
    const struct step *step = context;
    for (int i = 0; i < step->n; i++)
        if (step->spans[i].masks) sequence_fill_masks(step->sequences[i], &step->spans[i]);
}

static bool submit(struct engine *e, struct error *err) {
    struct step *step = next_step(e);
    step->started = clock_seconds();
    e->n_queued++;
    struct batch batch = {step->spans, step->n, fill_masks, step, policy_draft_tokens(e->scheduler.policy)};
    return e->backend->calls->submit(e->backend, &batch, err);
}

static bool fill_queue(struct engine *e, struct error *err) {
    if (!e->n_queued && !(scheduler_plan(&e->scheduler, next_step(e), err) && submit(e, err))) return false;
    const struct step *oldest = &e->steps[e->oldest];
    if (!e->backend->runs_ahead || oldest->has_prompt || oldest->has_drafts) return true;
    return !scheduler_plan_ahead(&e->scheduler, next_step(e)) || submit(e, err);
}

static bool retire_oldest(struct engine *e, struct error *err) {
    struct step *step = &e->steps[e->oldest];
    e->oldest = (e->oldest + 1) % BACKEND_QUEUE;
    e->n_queued--;
    if (!e->backend->calls->wait(e->backend, err)) return false;
    for (int i = 0; step->has_prompt && i < step->n; i++)
        if (!slots_checkpoint(e->scheduler.slots, step->sequences[i], err)) return false;
    double now = clock_seconds();
    policy_learn(e->scheduler.policy, step->spans, step->sequences, step->n, now - MAX(step->started, e->last_retired));
    e->last_retired = now;
    for (int i = 0; i < step->n; i++) sequence_receive(step->sequences[i], &step->spans[i], step->started, now);
    return true;
}

bool engine_step(struct engine *e, struct error *err) {
    if (e->n_cancelling) finish_cancelled(e);
    if (engine_idle(e)) return true;
    if (!fill_queue(e, err) || !retire_oldest(e, err)) {
        e->n_queued = 0; /* the back end may not be waited for again */
        return false;
    }
    finish_cancelled(e);
    return true;
}
