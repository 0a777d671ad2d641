/* The worker process's main loop: reads jobs from the server, compiles their grammars in a thread pool, steps the
 * engine, and writes tokens back in batches. */
#include "server/pool/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/platform.h"
#include "engine/memory_plan.h"
#include "model/fingerprint.h"
#include "server/pool/grammar_cache.h"
#include "server/pool/wire.h"
#include "server/thread_pool.h"

/* Steps quicker than this share a write. Each write costs the server about 0.2 ms on a virtual machine, which comes out
 * of the next step unless that runs on a device of its own. */
#define HOLD_SECONDS 0.020
#define HOLD_SECONDS_ON_DEVICE 0.004

enum {
    SOCKET = STDIN_FILENO,
    POOL_THREADS = 192, /* started on demand: more than the compiles that replica_set.c sends at once */
    HEARTBEAT_MS = 200, /* between reports while all jobs wait for grammars, so that the server sees no stall */
};

/* The worker's record of a job, from its frame to its last event. */
struct worker_job {
    struct task task;
    struct worker *worker;
    int64_t job_id;
    int64_t id;                /* the engine's, or 0 while the thread pool has it */
    struct embedder *embedder; /* replaces `id` for an embedding job, which keeps `parts` to its end */
    TAILQ_ENTRY(worker_job) link;
    size_t heap_bytes; /* of its images, and of its tools and format as trees */

    /* These are used until the engine has the request. */
    struct buf parts;
    struct tokens prompt;
    struct prompt_image *images; /* their files and pixels are in `parts` */
    struct request request;
    bool refused;

    struct error why; /* it was refused, or one of its images failed */
};

struct worker {
    struct buf opening; /* the parts of the OPEN frame, which the launch points into */
    struct worker_launch launch;
    char device[DEVICE_NAME_BYTES]; /* if it is chosen here */
    int n_replicas;                 /* of the model on this device */
    struct llm *llm;
    struct grammar_cache *grammars;
    struct thread_pool *thread_pool;
    TAILQ_HEAD(, worker_job) jobs;
    struct inbox inbox;
    struct buf outbox;
    bool urgent; /* the outbox holds the start or the end of a reply */
    double sent; /* when it was last emptied */
    bool shutting_down;
    bool untrimmed; /* a job with large trees or images has ended */
};

static void drop_input(struct worker_job *worker_job) {
    buf_free(&worker_job->parts);
    free(worker_job->prompt.ids);
    free(worker_job->images);
    worker_job->prompt.ids = NULL;
    worker_job->images = NULL;
}

static void worker_job_free(struct worker_job *worker_job) {
    TAILQ_REMOVE(&worker_job->worker->jobs, worker_job, link);
    worker_job->worker->untrimmed |= worker_job->heap_bytes > HEAP_TRIM_BYTES;
    embedder_free(worker_job->embedder);
    drop_input(worker_job);
    free(worker_job);
}

static void pass_event(void *context, const struct token_event *event) {
    struct worker_job *worker_job = context;
    struct buf *out = &worker_job->worker->outbox;
    if (finish_is_image_failure(event->finish))
        wire_add_value(out, event->finish == FINISH_BAD_IMAGE ? FRAME_REFUSED : FRAME_FAILED, worker_job->job_id,
                       &worker_job->why, sizeof worker_job->why);
    else wire_add_value(out, FRAME_TOKEN, worker_job->job_id, event, sizeof *event);
    worker_job->worker->urgent |= event->finish || event->timings.predicted_n == 1;
    if (event->finish) worker_job_free(worker_job);
}

static void pass_progress(void *context, const struct prefill_progress *progress) {
    struct worker_job *worker_job = context;
    wire_add_value(&worker_job->worker->outbox, FRAME_PROGRESS, worker_job->job_id, progress, sizeof *progress);
}

/* Builds the engine request for a job. It runs in the thread pool if there is a grammar to compile. */
static void make_request(struct task *task) {
    struct worker_job *worker_job = (struct worker_job *)task;
    struct str parts = buf_str(&worker_job->parts);
    bool constrained = wire_job_is_constrained(parts);
    struct generation_job job = wire_take_job(parts);
    /* The loop watchdog needs a constraint to close reasoning that loops. */
    constrained |= job.watched && (job.constraint.in_reasoning || !job.constraint.past_reasoning);
    struct request *request = &worker_job->request;
    *request = llm_request(worker_job->worker->llm, &job.prompt, &job.options);
    worker_job->prompt = job.prompt.tokens;
    worker_job->images = job.prompt.images;
    request->failure = &worker_job->why;
    request->group = job.n_resumed ? 0 : job.group;
    request->cold = job.cold;
    request->no_store = job.no_store;
    request->n_resumed = job.n_resumed;
    request->watched = job.watched ? worker_job->worker->llm->processor->tokenizer : NULL;
    request->sink = pass_event;
    request->progress = pass_progress;
    request->context = worker_job;
    if (constrained)
        request->constraint =
            constraint_create(worker_job->worker->llm->constraints, &job.constraint, &worker_job->why);
    worker_job->refused = constrained && !request->constraint;
    struct json_size size = {0};
    json_size_add(&size, job.constraint.rules.tools);
    json_size_add(&size, job.constraint.rules.format);
    worker_job->heap_bytes = json_size_bytes(size) + (job.prompt.n_images ? parts.n : 0);
    json_object_put(job.constraint.rules.tools);
    json_object_put(job.constraint.rules.format);
}

static void answer_job(struct worker_job *worker_job, bool accepted) {
    struct worker *w = worker_job->worker;
    w->urgent = true;
    if (accepted) {
        wire_add_frame(&w->outbox, FRAME_ACCEPTED, worker_job->job_id, STR(""));
        return;
    }
    wire_add_value(&w->outbox, FRAME_REFUSED, worker_job->job_id, &worker_job->why, sizeof worker_job->why);
    worker_job_free(worker_job);
}

static void start(struct task *task) {
    struct worker_job *worker_job = (struct worker_job *)task;
    struct worker *w = worker_job->worker;
    if (task->unwanted) {
        constraint_free(worker_job->request.constraint);
        worker_job_free(worker_job);
        return;
    }
    if (!worker_job->refused)
        worker_job->id = engine_add(w->llm->runner->engine, &worker_job->request, &worker_job->why);
    drop_input(worker_job);
    answer_job(worker_job, worker_job->id);
}

static void pass_result(void *context, const struct embedding_result *result, size_t bytes) {
    struct worker_job *worker_job = context;
    wire_add_value(&worker_job->worker->outbox, FRAME_RESULT, worker_job->job_id, result, bytes);
}

static void start_embedding(struct worker_job *worker_job) {
    struct tokens done = {0};
    struct embedding_job job = wire_take_embedding_job(buf_str(&worker_job->parts), &done);
    struct embedding_sink sink = {pass_result, pass_event, worker_job};
    worker_job->embedder = embedder_start(worker_job->worker->llm->runner, &job, &done, sink, &worker_job->why);
    free(done.ids);
    answer_job(worker_job, worker_job->embedder);
}

static void take_job(struct worker *w, const struct frame *frame) {
    struct worker_job *worker_job = allocate(1, sizeof *worker_job);
    *worker_job =
        (struct worker_job){.task = {make_request, start}, .worker = w, .job_id = frame->job, .parts.cap = SIZE_MAX};
    TAILQ_INSERT_TAIL(&w->jobs, worker_job, link);
    buf_add(&worker_job->parts, frame->parts);
    if (w->llm->runner->model->task.kind != TASK_GENERATE) start_embedding(worker_job);
    else if (wire_job_is_constrained(frame->parts)) thread_pool_add(w->thread_pool, &worker_job->task);
    else {
        make_request(&worker_job->task);
        start(&worker_job->task);
    }
}

static void cancel(struct worker *w, struct worker_job *worker_job) {
    if (worker_job->embedder) embedder_cancel(worker_job->embedder);
    else if (worker_job->id) engine_cancel(w->llm->runner->engine, worker_job->id);
    else worker_job->task.unwanted = true;
}

static void read_frames(struct worker *w) {
    w->shutting_down |= !wire_receive(&w->inbox, SOCKET);
    for (struct frame frame; wire_next(&w->inbox, &frame);) {
        if (frame.kind == FRAME_JOB) take_job(w, &frame);
        if (frame.kind != FRAME_CANCEL) continue;
        for (struct worker_job *worker_job = TAILQ_FIRST(&w->jobs); worker_job;
             worker_job = TAILQ_NEXT(worker_job, link))
            if (worker_job->job_id == frame.job) cancel(w, worker_job);
    }
}

/* Handles all input that is ready: frames from the server, and compiled grammars. */
static void poll_inputs(struct worker *w, bool wait) {
    struct pollfd sources[] = {{SOCKET, POLLIN}, {thread_pool_descriptor(w->thread_pool), POLLIN}};
    int timeout = !wait ? 0 : TAILQ_EMPTY(&w->jobs) ? -1 : HEARTBEAT_MS;
    for (; !w->shutting_down && poll(sources, COUNT(sources), timeout) > 0; timeout = 0) {
        if (sources[0].revents) read_frames(w);
        if (sources[1].revents) thread_pool_collect(w->thread_pool);
    }
}

static void send_outbox(struct worker *w) {
    for (struct str rest = buf_str(&w->outbox); rest.n && !w->shutting_down;) {
        ssize_t n = write(SOCKET, rest.p, rest.n);
        if (n >= 0) rest = str_slice(rest, n, rest.n);
        else w->shutting_down = errno != EINTR;
    }
    buf_cut(&w->outbox, 0);
    w->urgent = false;
    w->sent = clock_seconds();
}

static void send_tokens(void *worker) {
    struct worker *w = worker;
    bool urgent = w->urgent; /* the step's statistics have yet to follow */
    send_outbox(w);
    w->urgent = urgent;
}

static void report(struct worker *w) {
    struct engine_stats stats = engine_stats(w->llm->runner->engine);
    wire_add_value(&w->outbox, FRAME_STATS, 0, &stats, sizeof stats);
    send_outbox(w);
}

static bool serve(struct worker *w, struct error *err) {
    struct engine *engine = w->llm->runner->engine;
    double hold = w->llm->runner->backend->runs_ahead ? HOLD_SECONDS_ON_DEVICE : HOLD_SECONDS;
    for (;;) {
        poll_inputs(w, engine_idle(engine) && !engine_write_back(engine));
        if (w->urgent) report(w);
        if (w->shutting_down) return true;
        double began = clock_seconds();
        if (!engine_step(engine, err)) return false;
        if (w->untrimmed) platform_trim_heap();
        w->untrimmed = false;
        double now = clock_seconds(), next_end = now + (now - began);
        if (w->urgent || engine_idle(engine) || next_end > w->sent + hold) report(w);
    }
}

static bool await_frame(struct worker *w, struct frame *frame, struct error *err) {
    while (!wire_next(&w->inbox, frame))
        if (!wire_receive(&w->inbox, SOCKET)) return fail(err, "no server is listening");
    return true;
}

static bool request_memory(void *context, struct backend *backend, const struct model *model,
                           struct engine_options *options, struct error *err) {
    struct worker *w = context;
    backend->weights_file = w->launch.weights_file;
    struct memory_request memory_request =
        memory_request_measure(backend, &model->program, options, w->launch.options.engine.context, w->n_replicas);
    if (w->llm)
        memory_request.version =
            (struct model_version){llm_vocabulary_digest(w->llm), model->settings, model_files_stamp(model)};
    wire_add_value(&w->outbox, FRAME_MEMORY_REQUEST, 0, &memory_request, sizeof memory_request);
    send_outbox(w);
    struct frame frame;
    if (!await_frame(w, &frame, err)) return false;
    const struct memory_grant *grant = wire_value(frame.parts);
    options->memory = grant->share;
    options->free_bytes =
        w->launch.forecast ? grant->free : plan_steady_free(backend->calls->free_memory(backend), grant->free);
    return !grant->refusal.text[0] || fail(err, "%s", grant->refusal.text);
}

/* Assigns replicas to GPUs round-robin, unless the options name one. */
static void choose_device(struct worker *w, struct worker_launch *launch) {
    const char *device = launch->options.device, *gpu = launch->n_replicas > 1 ? platform_gpu() : NULL;
    int n_gpus = gpu && (device_is_auto(device) || !strcmp(device, gpu)) ? platform_count_gpus() : 1;
    w->n_replicas = launch->n_replicas;
    if (n_gpus < 2) return;
    int index = launch->replica % n_gpus;
    w->n_replicas = DIV_UP(launch->n_replicas - index, n_gpus);
    snprintf(w->device, sizeof w->device, "%s:%d", gpu, index);
    launch->options.device = w->device;
}

/* A model that fits nowhere has a forecast too. The reason is told when it is loaded. */
static bool forecast(struct worker *w, struct error *err) {
    struct model_options options = runner_model_options(&w->launch.options);
    struct model *model = model_load(w->launch.path, &options, err);
    if (!model) return false;
    struct vision_settings vision;
    model_read_vision(w->launch.path, options.random_weights, &vision, err);
    struct model_forecast expected = {.sees = vision.sizing.token_side};
    runner_forecast(model, &w->launch.options, &expected.plan, err);
    model_free(model);
    wire_add_value(&w->outbox, FRAME_FORECAST, 0, &expected, sizeof expected);
    send_outbox(w);
    return true;
}

static bool take_launch(struct worker *w, struct error *err) {
    struct frame frame;
    if (!await_frame(w, &frame, err)) return false;
    buf_cut(&w->opening, 0);
    buf_add(&w->opening, frame.parts);
    w->launch = wire_take_launch(buf_str(&w->opening));
    choose_device(w, &w->launch);
    if (!w->launch.options.threads) w->launch.options.threads = MAX(1, platform_cores() / w->launch.n_replicas);
    w->launch.options.before_load = request_memory;
    w->launch.options.context = w;
    w->launch.options.engine.cache.before_waiting = (struct wait_notice){send_tokens, w};
    return true;
}

static bool load(struct worker *w, void (*warn)(const char *text), struct error *err) {
    do
        if (!take_launch(w, err) || (w->launch.forecast && !forecast(w, err))) return false;
    while (w->launch.forecast);
    struct llm_options options = {w->launch.options, CHAT_NO_TEMPLATE};
    options.runner.warn = warn;
    w->llm = llm_open(w->launch.path, &options, err);
    return w->llm && llm_start(w->llm, err);
}

static bool get_ready(struct worker *w, struct error *err) {
    const struct runner *runner = w->llm->runner;
    struct constraint_factory *constraints = runner->model->task.kind == TASK_GENERATE ? llm_constraints(w->llm) : NULL;
    if (constraints && grammar_available())
        w->grammars = grammar_cache_open(constraint_factory_compiler(constraints), COMPILE_LIMITS);
    w->thread_pool = thread_pool_create(POOL_THREADS, err);
    if (!w->thread_pool) return false;
    struct capacity capacity = {engine_context(runner->engine), engine_slots(runner->engine),
                                runner->model->vocabulary,      runner->model->recurrent,
                                engine_drafts(runner->engine),  runner->model->task};
    memcpy(capacity.sampling, runner->model->sampling, sizeof capacity.sampling);
    memcpy(capacity.device, runner->backend->name, sizeof capacity.device);
    capacity.kv = engine_kv_type(runner->engine);
    snprintf(capacity.kv_name, sizeof capacity.kv_name, "%s", kv_name(runner->backend, capacity.kv));
    capacity.page_bytes = engine_page_bytes(runner->engine);
    wire_add_value(&w->outbox, FRAME_READY, 0, &capacity, sizeof capacity);
    send_outbox(w);
    return true;
}

int worker_spawn(int weights_file, int *socket, struct error *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
        return fail(err, "cannot make a socket for the engine: %s", strerror(errno));
    for (int i = 0; i < 2; i++) fcntl(ends[i], F_SETFD, FD_CLOEXEC);
    int pid = platform_spawn_self((char *[]){"ridge", WORKER_COMMAND, NULL}, ends[1], weights_file, err);
    close(ends[1]);
    if (pid) *socket = ends[0];
    else close(ends[0]);
    return pid;
}

bool worker_run(void (*warn)(const char *text)) {
    platform_become_child("ridge-worker");
    struct worker w = {.opening.cap = SIZE_MAX, .outbox.cap = SIZE_MAX};
    TAILQ_INIT(&w.jobs);
    struct error err;
    bool ok = load(&w, warn, &err) && get_ready(&w, &err) && serve(&w, &err);
    if (!ok) {
        wire_add_value(&w.outbox, FRAME_FAULT, 0, &err, sizeof err);
        send_outbox(&w);
    }
    for (struct worker_job *worker_job = TAILQ_FIRST(&w.jobs); worker_job; worker_job = TAILQ_NEXT(worker_job, link))
        worker_job->task.unwanted = true;
    thread_pool_free(w.thread_pool);
    if (w.llm) { /* constraints use their factory, which uses the tokenizer */
        runner_close(w.llm->runner);
        w.llm->runner = NULL;
    }
    grammar_cache_close(w.grammars);
    llm_free(w.llm);
    for (struct worker_job *worker_job = TAILQ_FIRST(&w.jobs), *next; worker_job; worker_job = next) {
        next = TAILQ_NEXT(worker_job, link);
        worker_job_free(worker_job);
    }
    free(w.inbox.bytes);
    buf_free(&w.opening);
    buf_free(&w.outbox);
    return ok;
}
