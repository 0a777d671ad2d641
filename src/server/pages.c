#include "server/pages.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "server/prepare.h"
#include "text/utf8.h"

/* As a JSON string, with U+FFFD for bytes that form no character. */
static void add_string(struct buf *out, struct str bytes) {
    struct utf8_stream characters = {0};
    struct buf text = {.cap = SIZE_MAX};
    utf8_stream_add(&characters, bytes, &text);
    utf8_stream_end(&characters, &text);
    json *value = json_object_new_string_len(buf_str(&text).p, (int)text.n);
    buf_add(out, str_of(json_text(value)));
    json_object_put(value);
    buf_free(&text);
}

static void add_only_member(struct buf *out, const char *key, struct str text) {
    buf_printf(out, "{\"%s\":", key);
    add_string(out, text);
    buf_add_byte(out, '}');
}

void page_health(const struct served *served, struct buf *out) {
    add_only_member(out, "status", STR("ok"));
}

void page_metrics(const struct served *served, struct buf *out) {
    metrics_write(&served->metrics, &served->instance->stats, served->id, out);
}

void page_status(const struct served *served, struct buf *out) {
    static const char *const states[] = {"loading", "ready", "failed"};
    const struct instance *instance = served->instance;
    int64_t n_ended = 0;
    for (int i = 0; i < N_OUTCOMES; i++) n_ended += served->metrics.outcomes[i];
    buf_add(out, STR("{\"version\":\"" RIDGE_VERSION "\",\"instances\":[{\"model\":"));
    add_string(out, str_of(served->id));
    buf_printf(out,
               ",\"pid\":%d,\"state\":\"%s\",\"served\":%" PRId64 ",\"active\":%d,\"restarts\":0,\"device\":\"%s\","
               "\"context\":%d,\"parallel\":%d}]}",
               instance->pid, states[instance->state], n_ended, instance->n_tickets, served->capacity.device,
               served->capacity.context, served->capacity.slots);
}

/* OpenAI's members, then Anthropic's, then vLLM's. */
void page_model(const struct served *served, struct buf *out) {
    char date[32];
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&(time_t){served->created}, &(struct tm){0}));
    buf_add(out, STR("{\"id\":"));
    add_string(out, str_of(served->id));
    buf_printf(out, ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"ridge\"", served->created);
    buf_printf(out, ",\"type\":\"model\",\"created_at\":\"%s\",\"display_name\":", date);
    add_string(out, str_of(served->id));
    buf_printf(out, ",\"max_input_tokens\":%d,\"max_model_len\":%d}", served->capacity.context,
               served->capacity.context);
}

void page_models(const struct served *served, struct buf *out) {
    buf_add(out, STR("{\"object\":\"list\",\"data\":["));
    page_model(served, out);
    buf_add(out, STR("],\"has_more\":false,\"first_id\":"));
    add_string(out, str_of(served->id));
    buf_add(out, STR(",\"last_id\":"));
    add_string(out, str_of(served->id));
    buf_add_byte(out, '}');
}

bool service_tokenize(const struct served *served, json *body, struct buf *out, struct refusal *refusal) {
    const json *content = json_get(body, "content");
    if (!json_object_is_type(content, json_type_string)) return fail(&refusal->why, "content: must be a string");
    bool framed = false;
    struct tokens tokens = {0};
    bool ok = json_read_bool(body, "add_special", &framed, &refusal->why) &&
              tokenizer_encode(served->codec->tokenizer, json_str(content), framed, &tokens, &refusal->why);
    buf_add(out, STR("{\"tokens\":["));
    for (int i = 0; i < tokens.n; i++) buf_printf(out, "%s%d", i ? "," : "", tokens.ids[i]);
    buf_add(out, STR("]}"));
    free(tokens.ids);
    return ok;
}

bool service_detokenize(const struct served *served, json *body, struct buf *out, struct refusal *refusal) {
    struct tokens tokens = {0};
    struct buf text = {.cap = PROMPT_MAX_BYTES};
    bool ok = read_token_ids(json_get(body, "tokens"), "tokens", served->capacity.vocabulary, &tokens, &refusal->why);
    for (int i = 0; ok && i < tokens.n; i++) buf_add(&text, tokenizer_piece(served->codec->tokenizer, tokens.ids[i]));
    if (text.overflow) ok = fail(&refusal->why, "tokens: their text is larger than the limit of %zu bytes", text.cap);
    if (ok) add_only_member(out, "content", buf_str(&text));
    buf_free(&text);
    free(tokens.ids);
    return ok;
}

bool service_apply_template(const struct served *served, json *body, struct buf *out, struct refusal *refusal) {
    struct order order = order_of(&chat_dialect);
    bool ok = order_read(&order, served, body, refusal);
    if (ok) add_only_member(out, "prompt", buf_str(&order.job.prompt.text));
    order_free(&order);
    return ok;
}
