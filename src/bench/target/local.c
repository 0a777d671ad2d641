/* Benchmarks a model in this process. The grid's prompts are token ids, so their lengths are exact and tokenizing is
 * not timed. A chunk is the tokens of one engine step. */
#include <stdlib.h>

#include "base/json_put.h"
#include "base/platform.h"
#include "bench/artifact.h"
#include "bench/corpus.h"
#include "bench/suite/shapes.h"
#include "bench/suite/suite.h"
#include "engine/host_weights.h"

struct local {
    struct target base;
    struct llm *llm;
    struct tokens corpus;
};

struct step_clock {
    double start;
    double now; /* at the first token of the step under way, or 0 */
};

/* One request under way. */
struct in_flight {
    struct prompt prompt;
    json *tools;
    int64_t id;
    struct reply *reply; /* of a task */
    struct stream *stream;
    struct step_clock *clock;
    bool not_finite;
};

static void take_text(void *context, enum reply_part part, struct str text) {
    struct in_flight *f = context;
    if (part == REPLY_TEXT) buf_add(&f->stream->text, text);
    if (part == REPLY_CALL) buf_add(&f->stream->tool, text);
    if (part == REPLY_ARGUMENTS) buf_add(&f->stream->arguments, text);
}

static void take_token(void *context, const struct token_event *event) {
    struct in_flight *f = context;
    struct stream *s = f->stream;
    s->cached_tokens = event->timings.cache_n;
    s->generated_tokens = event->timings.predicted_n;
    s->drafted = event->timings.draft_n;
    s->accepted = event->timings.draft_n_accepted;
    s->link = event->timings.link;
    if (event->finish == FINISH_STOP) strcpy(s->stop, "stop");
    if (event->finish == FINISH_LENGTH) strcpy(s->stop, "length");
    f->not_finite = event->finish == FINISH_NOT_FINITE;
    if (event->token < 0) return;
    if (!f->clock->now) f->clock->now = clock_seconds() - f->clock->start;
    if (s->n_chunks && s->chunks[s->n_chunks - 1].seconds == f->clock->now) s->chunks[s->n_chunks - 1].tokens++;
    else stream_add_chunk(s, f->clock->now, 1);
    if (f->reply && event->finish != FINISH_STOP) reply_add(f->reply, event->token);
}

/* Builds a grid prompt from the corpus. Random weights get random ids, since a text's few distinct bytes would reach
 * too few experts. */
static bool make_filler(const struct local *l, const struct trial_spec *spec, int index, struct tokens *out,
                        struct error *err) {
    int length = spec->work.depth + spec->work.prompt, n_ids = l->base.runner->model->program.n_tokens;
    if (l->llm->options.model.random_weights) {
        while (out->n < length) tokens_add(out, (int)(random_bits(spec->nonce + index, out->n) % n_ids));
        return true;
    }
    if (!tokenizer_encode(l->llm->processor->tokenizer, str_of(nonce_of(spec->nonce, index).text), false, out, err))
        return false;
    for (int at = index * CORPUS_STRIDE; out->n < length; at++) tokens_add(out, l->corpus.ids[at % l->corpus.n]);
    out->n = length;
    return true;
}

/* Builds a task's prompt. Random weights have no chat template, so they get the bare text. */
static bool make_chat(const struct local *l, const struct trial_spec *spec, struct in_flight *f, struct error *err) {
    const struct processor *processor = l->llm->processor;
    struct chat chat = task_chat(spec->task, nonce_of(spec->nonce, 0));
    bool ok = l->llm->options.model.random_weights ? prompt_start_text(buf_str(&spec->task->prompt), &f->prompt, err)
                                                   : prompt_start_chat(processor, &chat, &f->prompt, err);
    f->tools = json_object_get(chat.tools);
    task_chat_free(&chat);
    f->reply =
        reply_open(&(struct reply_setup){.tokenizer = processor->tokenizer,
                                         .prompt = prompt_tail(&f->prompt),
                                         .raw = f->prompt.raw,
                                         .rules = {f->tools ? processor_call_form(processor) : CALLS_NONE, f->tools},
                                         .sink = take_text,
                                         .context = f});
    return ok && prompt_tokenize(processor, &f->prompt, err);
}

/* Returns the tokens to cache before the clock starts. A prompt's last token is always computed again. */
static int primed_tokens(const struct trial_spec *spec, const struct in_flight *f) {
    return spec->warm ? f->prompt.tokens.n - 1 : spec->work.depth;
}

static bool submit(const struct local *l, const struct trial_spec *spec, bool priming, int index, struct in_flight *f,
                   struct error *err) {
    struct reply_options options = {spec->work.generated, spec->sampling, .ignore_eos = !spec->task, .logprobs = -1};
    struct request request = llm_request(l->llm, &f->prompt, &options);
    request.sampling.seed += (uint64_t)index;
    request.cold = !primed_tokens(spec, f);
    request.no_drafts = spec->no_drafts;
    request.sink = take_token;
    request.context = f;
    if (priming) {
        request.n_prompt = MAX(primed_tokens(spec, f), 1);
        request.max_tokens = 1;
    }
    f->stream->prompt_tokens = request.n_prompt;
    f->id = engine_add(l->base.runner->engine, &request, err);
    return f->id;
}

static enum trial_status run_requests(const struct local *l, const struct trial_spec *spec, bool priming,
                                      struct in_flight *requests, struct error *err) {
    struct engine *engine = l->base.runner->engine;
    struct step_clock clock = {clock_seconds()};
    enum trial_status status = TRIAL_OK;
    for (int i = 0; status == TRIAL_OK && i < spec->work.batch; i++) {
        requests[i].clock = &clock;
        if (!submit(l, spec, priming, i, &requests[i], err)) status = TRIAL_FAILED;
    }
    while (!engine_idle(engine)) {
        if (*l->base.cancel) status = TRIAL_INTERRUPTED;
        for (int i = 0; status != TRIAL_OK && i < spec->work.batch; i++)
            if (requests[i].id) engine_cancel(engine, requests[i].id);
        clock.now = 0;
        if (!engine_step(engine, err)) return TRIAL_BROKEN;
    }
    for (int i = 0; status == TRIAL_OK && i < spec->work.batch; i++) {
        if (!requests[i].not_finite) continue;
        error_set(err, NOT_FINITE_MESSAGE);
        status = TRIAL_FAILED;
    }
    return status;
}

static bool check_primed(const struct trial_spec *spec, const struct in_flight *requests, struct error *err) {
    for (int i = 0; i < spec->work.batch; i++)
        if (requests[i].stream->cached_tokens < primed_tokens(spec, &requests[i]))
            return fail(err, "the memory does not hold %d requests at a depth of %d; lower --batch or --depth",
                        spec->work.batch, primed_tokens(spec, &requests[i]));
    return true;
}

static enum trial_status send_local(struct target *t, const struct trial_spec *spec, bool priming,
                                    struct stream *streams, struct error *err) {
    struct local *l = (struct local *)t;
    struct in_flight *requests = allocate(spec->work.batch, sizeof *requests);
    bool ok = true;
    for (int i = 0; ok && i < spec->work.batch; i++) {
        requests[i].stream = &streams[i];
        ok = spec->task ? make_chat(l, spec, &requests[i], err)
                        : make_filler(l, spec, i, &requests[i].prompt.tokens, err);
    }
    if (priming) engine_clear_cache(t->runner->engine); /* it would keep earlier, longer prompts rather than these */
    t->runner->backend->op_seconds = priming ? NULL : spec->op_seconds;
    enum trial_status status = ok ? run_requests(l, spec, priming, requests, err) : TRIAL_FAILED;
    t->runner->backend->op_seconds = NULL;
    if (status == TRIAL_OK && !priming && !check_primed(spec, requests, err)) status = TRIAL_FAILED;
    for (struct in_flight *f = requests; f < requests + spec->work.batch; f++) {
        if (f->reply) reply_end(f->reply, !strcmp(f->stream->stop, "stop"));
        reply_free(f->reply);
        json_object_put(f->tools);
        prompt_free(&f->prompt);
    }
    free(requests);
    return status;
}

static size_t measure(struct target *t, int n_tokens) {
    const struct local *l = (struct local *)t;
    size_t bytes = 0;
    for (int i = 0; i < n_tokens; i++)
        bytes += tokenizer_piece(l->llm->processor->tokenizer, l->corpus.ids[i % l->corpus.n]).n;
    return bytes;
}

static void close_local(struct target *t) {
    struct local *l = (struct local *)t;
    llm_free(l->llm);
    free(l->corpus.ids);
    free(l);
}

static void describe(struct local *l) {
    const struct runner *runner = l->llm->runner;
    const struct model *model = runner->model;
    struct draft_setup drafts = engine_drafts(runner->engine);
    const struct moe_op *moe = program_first_moe(&model->program);
    const struct limits *limits = engine_limits(runner->engine);
    json *about = l->base.about;
    put_name(about, "weights", model->weights);
    put_bool(about, "random_weights", l->llm->options.model.random_weights);
    put_int(about, "experts", moe ? moe->n_experts : 0);
    put_int(about, "weight_bytes_per_token", (int64_t)program_bytes_per_token(&model->program));
    put_name(about, "device", runner->backend->name);
    put_name(about, "device_description", runner->backend->description);
    put_int(about, "threads", l->llm->options.threads);
    put_name(about, "kv_type", kv_name(runner->backend, engine_kv_type(runner->engine)));
    put_int(about, "prefill_chunk", limits_move_weights(limits) ? engine_prefill_rows(runner->engine) : l->base.chunk);
    if (model->program.routing.forced) put_real(about, "expert_reuse", model->program.routing.reuse);
    if (limits->streamed_ops)
        put_int(about, "streamed_bytes", (int64_t)host_weights_streamed_bytes(&model->program, limits));
    put_name(about, "draft", draft_name(drafts));
    put_count(about, "draft_max", l->base.drafts ? (double)drafts.max : NAN);
}

static bool start(struct local *l, struct error *err) {
    if (!l->llm || !llm_start(l->llm, err) ||
        !tokenizer_encode(l->llm->processor->tokenizer, corpus, false, &l->corpus, err))
        return false;
    const struct runner *runner = l->llm->runner;
    l->base.runner = runner;
    l->base.context = engine_context(runner->engine);
    l->base.chunk = runner->backend->chunk_rows;
    l->base.sampling = runner->model->sampling[true]; /* what a Qwen3.5 does unless told otherwise */
    l->base.drafts = draft_any(engine_drafts(runner->engine));
    describe(l);
    return true;
}

struct target *target_of_model(const char *name, struct local_options options, const atomic_bool *cancel,
                               struct error *err) {
    static const struct target_calls calls = {send_local, measure, close_local};
    const struct model_shape *shape = options.llm.runner.model.random_weights ? shape_find(name) : NULL;
    char *config = shape ? shape_write(shape, err) : NULL;
    if (shape && !config) return NULL;
    if (!options.llm.runner.threads) options.llm.runner.threads = platform_cores();
    struct local *l = allocate(1, sizeof *l);
    l->base = (struct target){&calls, json_object_new_object(), .cancel = cancel};
    l->llm = options.load(shape ? config : name, options.llm, err);
    bool ok = start(l, err) && artifact_describe(l->base.about, shape ? shape->name : name, l->llm, options.notes, err);
    shape_remove(config);
    if (ok) return &l->base;
    target_close(&l->base);
    return NULL;
}
