/* Writes the replies of /v1/chat/completions and /v1/completions, as one JSON object or as SSE chunks. */
#include "server/dialects/completion.h"

#include <stdlib.h>
#include <time.h>

#include "llm/timings.h"
#include "server/dialects/emit.h"
#include "server/dialects/raw_input.h"
#include "text/utf8.h"

/* Lists with an entry for each token that no choice has reported yet. The last three are the columns that a raw
 * completion has beside LOGPROBS. */
enum { IDS, LOGPROBS, TOKENS, BEST, OFFSETS, N_LISTS };

struct choice {
    struct writer *writer;
    struct buf lists[N_LISTS];
    int offset; /* characters in the tokens so far */
    int n_calls;
    bool custom;            /* the latest call is to a custom tool */
    struct raw_input input; /* of that call */
    bool has_text;
    bool opened;                       /* it has had its first chunk in a stream */
    struct buf arguments;              /* of the latest call; in a stream, only their latest piece */
    struct buf reasoning, text, calls; /* of a reply that is not streamed; `calls` is JSON */
    bool calling;                      /* the last of `calls` still lacks its arguments */
    struct buf whole;                  /* its JSON, once such a reply has ended */
};

struct writer {
    struct completion_form form;
    struct buf common; /* the members that every chunk starts with */
    struct declared_tools tools;
    const int *listed_prompt;
    struct buf prompt_ids; /* of that prompt, as JSON */
    int n;
    struct choice choices[];
};

/* A raw completion has no `bytes`, so it spells out a token that is not whole characters. */
static void emit_spelling(struct buf *out, struct str token) {
    if (utf8_valid_length(token) == token.n) {
        emit(out, "%q", token);
        return;
    }
    emit(out, "'bytes:");
    for (size_t i = 0; i < token.n; i++) buf_printf(out, "\\\\x%02x", (uint8_t)token.p[i]);
    emit(out, "'");
}

static void note_raw_logprobs(struct choice *c, const struct reply_event *event) {
    for (int list = TOKENS; list <= OFFSETS; list++) emit_comma(&c->lists[list]);
    emit(&c->lists[LOGPROBS], "%f", openai_logprob(event->token->logprob));
    emit_spelling(&c->lists[TOKENS], event->text);
    emit(&c->lists[OFFSETS], "%d", c->offset);
    for (size_t i = 0; i < event->text.n; i++) c->offset += (event->text.p[i] & 0xc0) != 0x80;
    struct buf *best = &c->lists[BEST];
    emit(best, "{");
    for (int i = 0; i < event->token->n_best; i++) {
        if (i) emit(best, ",");
        emit_spelling(best, event->best[i]);
        emit(best, ":%f", openai_logprob(event->token->best[i].logprob));
    }
    emit(best, "}");
}

static void note_token(struct choice *c, const struct reply_event *event) {
    if (c->writer->form.token_ids) {
        emit_comma(&c->lists[IDS]);
        emit(&c->lists[IDS], "%d", event->token->token);
    }
    if (!c->writer->form.logprobs) return;
    emit_comma(&c->lists[LOGPROBS]);
    if (c->writer->form.chat) openai_emit_logprobs(&c->lists[LOGPROBS], event);
    else note_raw_logprobs(c, event);
}

static void list_prompt_ids(struct writer *w, const struct reply_event *event) {
    if (event->prompt == w->listed_prompt) return;
    w->listed_prompt = event->prompt;
    buf_cut(&w->prompt_ids, 0);
    for (int i = 0; i < event->n_prompt; i++) emit(&w->prompt_ids, i ? ",%d" : "%d", event->prompt[i]);
}

static void emit_prompt_ids(struct writer *w, const struct reply_event *event, struct buf *out) {
    list_prompt_ids(w, event);
    emit(out, ",'prompt_token_ids':[%r]", buf_str(&w->prompt_ids));
}

/* Writes the usage, and leaves it open. */
static void begin_usage(struct buf *out, int n_prompt, int n_reply) {
    emit(out, ",'usage':{'prompt_tokens':%d,'completion_tokens':%d,'total_tokens':%d", n_prompt, n_reply,
         n_prompt + n_reply);
}

static void emit_total_usage(struct buf *out, const struct reply_totals *totals) {
    begin_usage(out, totals->n_prompt, totals->timings.predicted_n);
    emit(out, ",'prompt_tokens_details':{'cached_tokens':%d},'completion_tokens_details':{'reasoning_tokens':%d}}",
         totals->timings.cache_n, totals->n_reasoning);
}

static void emit_timings(struct buf *out, const struct reply_totals *totals) {
    emit(out, ",'timings':");
    timings_write(&totals->timings, out);
}

static bool is_last(const struct reply_event *event) {
    return event->kind == EVENT_END && !event->more_choices;
}

static void emit_logprobs(struct buf *out, const struct choice *c) {
    const struct buf *lists = c->lists;
    if (!lists[LOGPROBS].n) emit(out, ",'logprobs':null");
    else if (c->writer->form.chat) emit(out, ",'logprobs':{'content':[%r]}", buf_str(&lists[LOGPROBS]));
    else
        emit(out, ",'logprobs':{'tokens':[%r],'token_logprobs':[%r],'top_logprobs':[%r],'text_offset':[%r]}",
             buf_str(&lists[TOKENS]), buf_str(&lists[LOGPROBS]), buf_str(&lists[BEST]), buf_str(&lists[OFFSETS]));
}

static bool shows_prompt_ids(const struct writer *w, const struct reply_event *event) {
    return w->form.token_ids && (!w->form.stream || event->kind == EVENT_START);
}

/* Writes what follows the message, delta or text of a choice. vLLM puts a prompt's ids inside the choice only
 * if the prompt is raw. */
static void end_choice(struct choice *c, const struct reply_event *event, struct buf *out) {
    static const char *const reasons[] = {[ENDED_STOP_TOKEN] = "stop",
                                          [ENDED_STOP_STRING] = "stop",
                                          [ENDED_CALLS] = "tool_calls",
                                          [ENDED_LENGTH] = "length"};
    emit(out, ",'finish_reason':%s", event->kind == EVENT_END ? reasons[event->ending] : NULL);
    if (event->looped) emit(out, ",'stop_reason':'loop'");
    emit_logprobs(out, c);
    if (c->writer->form.token_ids) emit(out, ",'token_ids':[%r]", buf_str(&c->lists[IDS]));
    for (int list = 0; list < N_LISTS; list++) buf_cut(&c->lists[list], 0);
    if (!c->writer->form.chat && shows_prompt_ids(c->writer, event)) emit_prompt_ids(c->writer, event, out);
    emit(out, "}");
}

static void end_choices(struct writer *w, const struct reply_event *event, struct buf *out) {
    emit(out, "]");
    if (w->form.chat && shows_prompt_ids(w, event)) emit_prompt_ids(w, event, out);
}

static void note_call(struct choice *c, struct str shown) {
    const struct declared_tool *tool = declared_tools_find(&c->writer->tools, shown);
    c->n_calls++;
    c->custom = tool && tool->custom;
    c->input = (struct raw_input){0};
}

static void note_arguments(struct choice *c, struct str piece) {
    if (c->writer->form.stream) buf_cut(&c->arguments, 0);
    if (c->custom) raw_input_add(&c->input, piece, &c->arguments);
    else buf_add(&c->arguments, piece);
}

/* Writes the start of a tool call, up to the value of its arguments or input. */
static void begin_call(struct buf *out, const struct choice *c, struct str shown) {
    emit(out, "'id':%s,", id_create("call_").text);
    emit(out,
         c->custom ? "'type':'custom','custom':{'name':%q,'input':"
                   : "'type':'function','function':{'name':%q,'arguments':",
         declared_tools_client_name(&c->writer->tools, shown));
}

static void emit_delta(struct buf *out, const struct choice *c, const struct reply_event *event) {
    switch (event->kind) {
    case EVENT_START: emit(out, "'delta':{'role':'assistant','content':null}"); break;
    case EVENT_REASONING: emit(out, "'delta':{'reasoning_content':%q}", event->text); break;
    case EVENT_TEXT: emit(out, "'delta':{'content':%q}", event->text); break;
    case EVENT_CALL:
        emit(out, "'delta':{'tool_calls':[{'index':%d,", c->n_calls - 1);
        begin_call(out, c, event->text);
        emit(out, "''}}]}");
        break;
    case EVENT_ARGUMENTS:
        emit(out, "'delta':{'tool_calls':[{'index':%d,", c->n_calls - 1);
        emit(out, c->custom ? "'custom':{'input':%q}}]}" : "'function':{'arguments':%q}}]}", buf_str(&c->arguments));
        break;
    default: emit(out, c->has_text || c->n_calls ? "'delta':{}" : "'delta':{'content':''}"); break;
    }
}

/* A chunk has one choice, and its running usage is that choice's. Only the last chunk has the totals. */
static void write_chunk(struct choice *c, const struct reply_event *event, struct buf *out) {
    struct writer *w = c->writer;
    emit(out, "data: {%r,'choices':[{'index':%d,", buf_str(&w->common), event->choice);
    if (w->form.chat) emit_delta(out, c, event);
    else emit(out, "'text':%q", event->kind == EVENT_TEXT ? event->text : STR(""));
    end_choice(c, event, out);
    end_choices(w, event, out);
    if (w->form.running_usage && is_last(event)) emit_total_usage(out, &event->totals);
    else if (w->form.running_usage) {
        begin_usage(out, event->n_prompt, event->timings.predicted_n);
        emit(out, "}");
    }
    if (is_last(event) && w->form.usage) {
        emit(out, "}\n\ndata: {%r,'choices':[]", buf_str(&w->common));
        emit_total_usage(out, &event->totals);
    }
    if (is_last(event)) emit_timings(out, &event->totals);
    emit(out, "}\n\n");
}

/* The first chunk waits for the first token, because benchmarks such as llama-benchy take it for the end of prefill. A
 * chat's choices open in order, whichever has a token first, since OpenAI's SDK lists them as they appear. */
static void open_stream(struct writer *w, const struct reply_event *event, struct buf *out) {
    if (w->choices[event->choice].opened) return;
    if (event->kind == EVENT_START || event->kind == EVENT_WAITING || event->kind == EVENT_FAILED) return;
    for (int i = w->form.chat ? 0 : event->choice; i <= event->choice; i++) {
        struct reply_event start = {EVENT_START, .choice = i, .prompt = event->prompt, .n_prompt = event->n_prompt};
        bool has_content = w->form.chat || w->form.token_ids;
        if (!w->choices[i].opened && has_content) write_chunk(&w->choices[i], &start, out);
        w->choices[i].opened = true;
    }
}

static void stream_event(struct choice *c, const struct reply_event *event, struct buf *out) {
    if (event->kind == EVENT_START || event->kind == EVENT_CALL_END) return;
    if (event->kind == EVENT_ARGUMENTS && !c->arguments.n) return;
    if (event->kind == EVENT_WAITING) {
        emit(out, ": waiting\n\n");
        return;
    }
    if (event->kind == EVENT_FAILED) {
        emit(out, "data: {'error':");
        openai_emit_error(out, event->refusal);
        emit(out, "}\n\n");
    } else {
        write_chunk(c, event, out);
    }
    if (is_last(event) || event->kind == EVENT_FAILED) emit(out, "data: [DONE]\n\n");
}

static void end_call(struct choice *c) {
    if (c->calling) emit(&c->calls, "%q}}", buf_str(&c->arguments));
    buf_cut(&c->arguments, 0);
    c->calling = false;
}

static void emit_message(struct buf *out, const struct choice *c) {
    if (c->n_calls && !c->has_text) emit(out, "'message':{'role':'assistant','content':null");
    else emit(out, "'message':{'role':'assistant','content':%q", buf_str(&c->text));
    if (c->reasoning.n) emit(out, ",'reasoning_content':%q", buf_str(&c->reasoning));
    if (c->n_calls) emit(out, ",'tool_calls':[%r]", buf_str(&c->calls));
    emit(out, "}");
}

static void keep_whole(struct choice *c, const struct reply_event *event) {
    end_call(c);
    emit(&c->whole, "{'index':%d,", event->choice);
    if (c->writer->form.chat) emit_message(&c->whole, c);
    else emit(&c->whole, "'text':%q", buf_str(&c->text));
    end_choice(c, event, &c->whole);
}

static void write_whole(struct writer *w, const struct reply_event *event, struct buf *out) {
    emit(out, "{%r,'choices':[", buf_str(&w->common));
    for (int i = 0; i < w->n; i++) emit(out, i ? ",%r" : "%r", buf_str(&w->choices[i].whole));
    end_choices(w, event, out);
    emit_total_usage(out, &event->totals);
    emit_timings(out, &event->totals);
    emit(out, "}");
}

static void gather_event(struct choice *c, const struct reply_event *event) {
    switch (event->kind) {
    case EVENT_REASONING: buf_add(&c->reasoning, event->text); break;
    case EVENT_TEXT: buf_add(&c->text, event->text); break;
    case EVENT_CALL:
        emit(&c->calls, c->calls.n ? ",{" : "{");
        begin_call(&c->calls, c, event->text);
        c->calling = true;
        break;
    case EVENT_CALL_END: end_call(c); break;
    case EVENT_END: keep_whole(c, event); break;
    default: break;
    }
}

/* A long prompt's ids take milliseconds to write, so that is done here, during its prefill. */
static void start(struct writer *w, const struct reply_event *event) {
    const char *object = !w->form.chat    ? "text_completion"
                         : w->form.stream ? "chat.completion.chunk"
                                          : "chat.completion";
    emit(&w->common, "'id':%s,'object':%s,'model':%s", id_create(w->form.chat ? "chatcmpl-" : "cmpl-").text, object,
         event->model);
    buf_printf(&w->common, ",\"created\":%lld", (long long)time(NULL));
    if (w->form.token_ids) list_prompt_ids(w, event);
}

static void write_event(void *writer, const struct reply_event *event, struct buf *out) {
    struct writer *w = writer;
    struct choice *c = &w->choices[event->choice];
    if (event->kind == EVENT_START) start(w, event);
    if (w->form.stream) open_stream(w, event, out);
    if (event->kind == EVENT_CALL) note_call(c, event->text);
    if (event->kind == EVENT_ARGUMENTS) note_arguments(c, event->text);
    c->has_text |= event->kind == EVENT_TEXT;
    if (event->kind == EVENT_TOKEN) note_token(c, event);
    else if (w->form.stream) stream_event(c, event, out);
    else gather_event(c, event);
    if (!w->form.stream && is_last(event)) write_whole(w, event, out);
}

static void *open_as(bool chat, json *body, struct api_request *request, struct refusal *refusal) {
    struct completion_form form = {.chat = chat};
    struct declared_tools tools = {0};
    refusal->kind = REFUSED_INVALID;
    if (!completion_read(&(struct field){body}, request, &form, &tools, &refusal->why)) {
        declared_tools_free(&tools);
        return NULL;
    }
    int n = api_request_n_replies(request);
    struct writer *w = allocate(1, sizeof *w + sizeof *w->choices * n);
    *w = (struct writer){form, REPLY_BUF, tools, .prompt_ids = REPLY_BUF, .n = n};
    for (struct choice *c = w->choices; c < w->choices + n; c++) {
        c->writer = w;
        c->reasoning = c->text = c->arguments = c->calls = c->whole = REPLY_BUF;
        for (int list = 0; list < N_LISTS; list++) c->lists[list] = REPLY_BUF;
    }
    return w;
}

static void *open_chat(json *body, struct api_request *request, struct refusal *refusal) {
    return open_as(true, body, request, refusal);
}

static void *open_raw(json *body, struct api_request *request, struct refusal *refusal) {
    return open_as(false, body, request, refusal);
}

static void choice_free(struct choice *c) {
    struct buf *bufs[] = {&c->reasoning, &c->text, &c->arguments, &c->calls, &c->whole};
    for (int i = 0; i < COUNT(bufs); i++) buf_free(bufs[i]);
    for (int list = 0; list < N_LISTS; list++) buf_free(&c->lists[list]);
}

static void close_writer(void *writer) {
    struct writer *w = writer;
    for (int i = 0; i < w->n; i++) choice_free(&w->choices[i]);
    buf_free(&w->common);
    buf_free(&w->prompt_ids);
    declared_tools_free(&w->tools);
    free(w);
}

const struct dialect chat_dialect = {open_chat, write_event, close_writer, openai_refuse};
const struct dialect completions_dialect = {open_raw, write_event, close_writer, openai_refuse};
