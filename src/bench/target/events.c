/* Parses a completion's server-sent events (SSE) into token times and counts. */
#include "bench/target/events.h"

#include <stdio.h>

enum { MAX_LINE = 64 << 20 }; /* one may list the ids of the whole prompt */

struct event_reader event_reader_of(struct stream *stream, int max_tokens) {
    return (struct event_reader){stream, 4 * max_tokens + 1024, {.cap = MAX_LINE}};
}

const char *events_error_message(const json *body) {
    const json *error = json_get(body, "error");
    struct str message = json_str(json_get(error ? error : body, "message"));
    return message.n ? message.p : json_str(error).n ? json_str(error).p : json_text(body);
}

static void take_count(const json *object, const char *key, double *out) {
    double count = json_number(json_get(object, key));
    if (count >= 0 && count <= INT32_MAX) *out = count;
}

static double amount_in(const json *timings, const char *key) {
    double amount = json_number(json_get(timings, key));
    return amount > 0 && amount < 0x1p53 ? amount : 0;
}

/* Only Ridge gives these, and only where weights lie on the host. */
static struct link_usage link_usage_in(const json *timings) {
    return (struct link_usage){
        {amount_in(timings, "expert_hits"), amount_in(timings, "expert_misses"), amount_in(timings, "copied_bytes")},
        amount_in(timings, "link_bytes_per_second"),
        amount_in(timings, "cached_expert_share")};
}

/* `timings` is llama-server's, which Ridge gives too. Only its numbers are kept. */
static void take_counts(struct stream *s, const json *event) {
    json *usage = json_get(event, "usage"), *timings = json_get(event, "timings");
    take_count(timings, "cache_n", &s->cached_tokens);
    take_count(timings, "draft_n", &s->drafted);
    take_count(timings, "draft_n_accepted", &s->accepted);
    take_count(usage, "prompt_tokens", &s->prompt_tokens);
    take_count(usage, "completion_tokens", &s->generated_tokens);
    take_count(json_get(usage, "prompt_tokens_details"), "cached_tokens", &s->cached_tokens);
    if (!json_object_is_type(timings, json_type_object)) return;
    s->link = link_usage_in(timings);
    if (!s->timings) s->timings = json_object_new_object();
    json_object_object_foreach(timings, key, value) {
        if (!isnan(json_number(value))) json_object_object_add(s->timings, key, json_object_get(value));
    }
}

static bool take_text(struct buf *to, const json *object, const char *key) {
    struct str text = json_str(json_get(object, key));
    if (to) buf_add(to, text);
    return text.n;
}

/* An event that brings nothing, such as the one that opens the assistant's turn, is no chunk. */
static void take_choice(struct stream *s, const json *choice, double seconds) {
    const json *delta = json_get(choice, "delta");
    const json *function = json_get(json_at(json_get(delta, "tool_calls"), 0), "function");
    int n_ids = json_count(json_get(choice, "token_ids"));
    int n_texts = take_text(&s->text, choice, "text") + take_text(&s->text, delta, "content") +
                  take_text(NULL, delta, "reasoning_content") + take_text(NULL, delta, "reasoning") +
                  take_text(&s->tool, function, "name") + take_text(&s->arguments, function, "arguments");
    if (n_ids || n_texts) stream_add_chunk(s, seconds, n_ids);
    struct str stop = json_str(json_get(choice, "finish_reason"));
    if (stop.n) snprintf(s->stop, sizeof s->stop, "%.*s", (int)strspn(stop.p, "abcdefghijklmnopqrstuvwxyz_"), stop.p);
}

/* A server that is asked for a reply's token ids sends the prompt's too. Parsing 65,000 takes as long as ten decode
 * steps, and would make the next chunks seem late, so they are cut out. */
static void drop_prompt_ids(struct buf *line) {
    const struct str key = STR("\"prompt_token_ids\":[");
    char *found = memmem(line->p, line->n, key.p, key.n);
    if (!found) return;
    char *ids = found + key.n;
    size_t n = strspn(ids, "0123456789,");
    memmove(ids, ids + n, line->p + line->n - (ids + n));
    buf_cut(line, line->n - n);
}

static bool take_line(struct event_reader *r, struct str line, double seconds, struct error *err) {
    if (!str_starts(line, STR("data:"))) return true;
    line = str_trim_end(str_trim_start(str_slice(line, strlen("data:"), line.n)));
    r->done |= str_equal(line, STR("[DONE]"));
    if (r->done || !line.n) return true;
    json *event;
    if (!json_parse(line, &event, err)) return fail_in(err, "the server sent a broken event");
    bool ok = !json_get(event, "error") || fail(err, "the server failed: %.300s", events_error_message(event));
    take_choice(r->stream, json_at(json_get(event, "choices"), 0), seconds);
    take_counts(r->stream, event);
    json_object_put(event);
    return ok && (r->stream->n_chunks <= r->most_chunks || fail(err, "the server went on far past max_tokens"));
}

bool events_add(struct event_reader *r, struct str bytes, double seconds, struct error *err) {
    while (bytes.n) {
        const char *newline = memchr(bytes.p, '\n', bytes.n);
        size_t n = newline ? (size_t)(newline + 1 - bytes.p) : bytes.n;
        buf_add(&r->line, str_slice(bytes, 0, n));
        bytes = str_slice(bytes, n, bytes.n);
        if (r->line.overflow) return fail(err, "the server sent a line of more than %d bytes", MAX_LINE);
        if (!newline) break;
        drop_prompt_ids(&r->line);
        if (!take_line(r, buf_str(&r->line), seconds, err)) return false;
        buf_cut(&r->line, 0);
    }
    return true;
}

bool events_end(struct event_reader *r, struct error *err) {
    struct stream *s = r->stream;
    if (isnan(s->generated_tokens)) s->generated_tokens = s->n_chunks;
    if (r->done || *s->stop) return true;
    return fail(err, s->n_chunks ? "the stream broke off" : "the server did not stream a reply");
}
