/* Runs the jobs of a request's choices (parallel sampling, and batches of prompts), parses their tokens into reply
 * events, and adds up their usage. */
#include "server/choices.h"

#include <stdlib.h>

#include "base/platform.h"
#include "text/line_limit.h"

struct choice {
    struct choices *all;
    const struct packed_prompt *packed;
    struct pending_job pending;
    struct reply *reply; /* NULL until its first token */
    struct line_limit lines;
    double first_token_seconds; /* from the request's arrival */
    bool looped;
    enum ending ending;
};

struct choices {
    struct prepared_request *prepared;
    struct served_model *served;
    struct choices_sink sink;
    double arrival;
    bool started;
    int n, n_submitted, n_ended;
    struct choice at[]; /* those of one prompt are adjacent */
};

static int reasoning_tokens(const struct choice *choice) {
    return choice->reply ? reply_tally(choice->reply).n_reasoning : 0;
}

/* A prompt counts once. Its cached tokens are the fewest that one of its choices found, since the others take the
 * prompt from that one. */
static struct reply_totals totals_of(const struct choices *choices) {
    struct reply_totals totals = {.timings.cache = choices->at->pending.timings.cache};
    struct timings *sum = &totals.timings;
    int per_prompt = choices->prepared->request.n_choices;
    for (const struct choice *first = choices->at; first < choices->at + choices->n; first += per_prompt) {
        int cached = first->pending.timings.cache_n;
        for (const struct choice *choice = first; choice < first + per_prompt; choice++) {
            const struct timings *t = &choice->pending.timings;
            if (t->prompt_n) cached = MIN(cached, t->cache_n);
            sum->prompt_n += t->prompt_n;
            sum->predicted_n += t->predicted_n;
            sum->draft_n += t->draft_n;
            sum->draft_n_accepted += t->draft_n_accepted;
            sum->link = link_usage_join(sum->link, t->link);
            sum->prompt_ms = MAX(sum->prompt_ms, t->prompt_ms);
            sum->predicted_ms = MAX(sum->predicted_ms, t->predicted_ms);
            totals.n_reasoning += reasoning_tokens(choice);
        }
        sum->cache_n += cached;
        totals.n_prompt += first->packed->prompt.tokens.n;
    }
    return totals;
}

static struct reply_event event_of(const struct choice *choice, enum event_kind kind, struct str text) {
    const struct choices *choices = choice->all;
    return (struct reply_event){kind,
                                text,
                                .choice = (int)(choice - choices->at),
                                .context = choices->served->capacity.context,
                                .sampling = &choices->prepared->sampling,
                                .prompt = choice->packed->prompt.tokens.ids,
                                .n_prompt = choice->packed->prompt.tokens.n,
                                .truncated = choice->packed->prompt.truncated,
                                .timings = choice->pending.timings,
                                .n_reasoning = reasoning_tokens(choice)};
}

struct reply_event choices_event(const struct choices *choices, enum event_kind kind) {
    return event_of(choices->at, kind, STR(""));
}

static void send_event(const struct choices *choices, struct reply_event event) {
    choices->sink.event(choices->sink.context, &event);
}

static void send_text(const struct choice *choice, struct str text) {
    if (text.n) send_event(choice->all, event_of(choice, EVENT_TEXT, text));
}

static void on_part(void *context, enum reply_part part, struct str text) {
    static const enum event_kind kinds[] = {[REPLY_REASONING] = EVENT_REASONING,
                                            [REPLY_CALL] = EVENT_CALL,
                                            [REPLY_ARGUMENTS] = EVENT_ARGUMENTS,
                                            [REPLY_CALL_END] = EVENT_CALL_END};
    struct choice *choice = context;
    if (part == REPLY_TEXT) send_text(choice, line_limit_add(&choice->lines, text));
    else if (part != REPLY_REASONING || !choice->all->prepared->request.hide_reasoning)
        send_event(choice->all, event_of(choice, kinds[part], text));
}

static void submit_next(struct choices *choices) {
    if (choices->n_submitted < choices->n)
        replica_set_submit(choices->served->replica_set, &choices->at[choices->n_submitted++].pending);
}

/* Ends a choice. `whole` is false if it was cut off. Tokens that the engine made after this one are not counted. */
static void finish(struct choice *choice, bool whole, bool looped) {
    struct choices *choices = choice->all;
    reply_end(choice->reply, whole);
    send_text(choice, line_limit_end(&choice->lines));
    prompt_note_reply(choices->served->llm->processor, &choice->packed->prompt, &choice->pending.reply);
    struct reply_tally tally = reply_tally(choice->reply);
    struct str stop = choice->lines.reached ? STR("") : tally.stop;
    if (choices->prepared->request.keep_stop) send_text(choice, stop);
    struct reply_event end = event_of(choice, EVENT_END, stop);
    end.ending = choice->ending = stop.n                                             ? ENDED_STOP_STRING
                                  : !whole || tally.in_call || choice->lines.reached ? ENDED_LENGTH
                                  : tally.n_calls                                    ? ENDED_CALLS
                                                                                     : ENDED_STOP_TOKEN;
    end.looped = choice->looped = looped;
    end.more_choices = ++choices->n_ended < choices->n;
    if (!end.more_choices) end.totals = totals_of(choices);
    send_event(choices, end);
    pending_job_end(&choice->pending);
    submit_next(choices);
}

/* Maps a token to a letter if the weights are random. Their tokenizer is only bytes, so most ids have no text, and a
 * stream would be empty. */
static int printable_token(const struct served_model *served, int token) {
    return served->llm->options.model.random_weights ? 'a' + token % 26 : token;
}

static bool is_client_stop_token(const struct api_request *request, const struct token_event *token) {
    for (int i = 0; i < request->n_stop_tokens; i++)
        if (request->stop_tokens[i] == token->token) return token->timings.predicted_n > request->min_tokens;
    return false;
}

static void report_token(struct choice *choice, const struct token_event *token, int id) {
    struct served_model *served = choice->all->served;
    const struct tokenizer *tokenizer = served->llm->processor->tokenizer;
    if (token->timings.predicted_n == 1) choice->first_token_seconds = clock_seconds() - choice->all->arrival;
    metrics_add_token(&served->metrics, &token->timings, choice->first_token_seconds);
    struct reply_event event = event_of(choice, EVENT_TOKEN, tokenizer_piece(tokenizer, id));
    event.token = token;
    for (int i = 0; i < token->n_best; i++) event.best[i] = tokenizer_piece(tokenizer, token->best[i].token);
    send_event(choice->all, event);
}

static void take_token(struct choice *choice, const struct token_event *token) {
    const struct api_request *request = &choice->all->prepared->request;
    bool whole = token->finish == FINISH_STOP, stopped = is_client_stop_token(request, token);
    if (token->token >= 0) {
        int id = printable_token(choice->all->served, token->token);
        report_token(choice, token, id);
        choice->lines.last_line = request->soft_limit_ms && token->timings.predicted_ms > request->soft_limit_ms;
        /* A client's stop token may close a call. If it does not, that call is cut off. */
        if (!stopped || request->keep_stop || reply_tally(choice->reply).in_call)
            whole = whole || !reply_add(choice->reply, id);
        whole = whole || (stopped && !reply_tally(choice->reply).in_call);
    }
    if (whole || stopped || token->finish || choice->lines.reached)
        finish(choice, whole, !whole && token->finish == FINISH_LOOP);
}

static void on_token(void *context, const struct token_event *token) {
    struct choice *choice = context;
    struct choices *choices = choice->all;
    if (!choice->reply)
        choice->reply =
            prepared_request_open_reply(choices->prepared, choice->packed, choices->served, on_part, choice);
    if (choices->prepared->request.prefill_only) {
        choice->pending.timings.predicted_n = 0;
        finish(choice, false, false);
    } else {
        take_token(choice, token);
    }
    choices->sink.flush(choices->sink.context);
}

static void on_accepted(void *context) {
    struct choices *choices = ((struct choice *)context)->all;
    if (choices->started) return;
    choices->started = true;
    send_event(choices, choices_event(choices, EVENT_START));
    choices->sink.flush(choices->sink.context);
}

static void on_failed(void *context, const struct refusal *refusal) {
    const struct choices_sink *sink = &((struct choice *)context)->all->sink;
    sink->failed(sink->context, refusal);
}

struct choices *choices_start(struct prepared_request *prepared, struct served_model *served, int most_jobs,
                              double arrival, struct choices_sink sink) {
    const struct api_request *request = &prepared->request;
    int n = api_request_n_replies(request);
    struct choices *choices = allocate(1, sizeof *choices + sizeof *choices->at * n);
    *choices = (struct choices){prepared, served, sink, arrival, .n = n};
    for (int i = 0; i < n; i++) {
        struct choice *choice = &choices->at[i];
        const struct packed_prompt *packed = &prepared->prompts[i / request->n_choices];
        *choice = (struct choice){choices, packed, .lines = {request->min_indent}};
        choice->pending = (struct pending_job){on_accepted,
                                               on_token,
                                               on_failed,
                                               choice,
                                               .job = buf_str(&packed->job),
                                               .sample = i % request->n_choices,
                                               .prefix = packed->prefix,
                                               .has_schemas = prepared->has_schemas,
                                               .grammar_bytes = prepared->grammar_bytes,
                                               .grammar_digest = prepared->grammar_digest};
    }
    for (int i = 0; i < most_jobs; i++) submit_next(choices);
    return choices;
}

void choices_cancel(struct choices *choices) {
    for (int i = 0; choices && i < choices->n; i++) pending_job_end(&choices->at[i].pending);
}

void choices_free(struct choices *choices) {
    for (int i = 0; choices && i < choices->n; i++) {
        pending_job_free(&choices->at[i].pending);
        reply_free(choices->at[i].reply);
        line_limit_free(&choices->at[i].lines);
    }
    free(choices);
}

bool choices_started(const struct choices *choices) {
    return choices && choices->started;
}

bool choices_ended(const struct choices *choices) {
    return choices->n_ended == choices->n;
}

void choices_add_metrics(const struct choices *choices, const enum outcome *failure) {
    for (const struct choice *choice = choices->at; choice < choices->at + choices->n; choice++) {
        enum outcome outcome = failure ? *failure : choice->ending == ENDED_LENGTH ? OUTCOME_LENGTH : OUTCOME_STOP;
        if (choice->pending.started)
            metrics_add_reply(&choices->served->metrics, outcome, &choice->pending.timings,
                              clock_seconds() - choices->arrival);
    }
}

/* The ending, the first token's time and the cache miss are those of the first choice. */
struct request_log_entry choices_log_entry(const struct choices *choices) {
    static const char *const endings[] = {"stop token", "stop string", "tool calls", "length"};
    const struct choice *first = choices->at;
    struct reply_totals totals = totals_of(choices);
    struct request_log_entry entry = {
        .model = choices->served->config->id,
        .ending = first->looped ? "loop" : endings[first->ending],
        .n_prompt = totals.n_prompt,
        .timings = totals.timings,
        .first_token_seconds = first->first_token_seconds,
        .miss = prompt_explain_miss(choices->served->llm->processor, &first->packed->prompt, &first->pending.timings)};
    for (int i = 0; i < choices->n; i++) entry.resumptions += choices->at[i].pending.resumptions;
    return entry;
}
