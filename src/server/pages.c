#include "server/pages.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "server/dialects/emit.h"
#include "server/prepare.h"

void page_health(const struct served *served, struct buf *out) {
    emit(out, "{'status':'ok'}");
}

void page_metrics(const struct served *served, struct buf *out) {
    metrics_write(&served->metrics, &served->instance->stats, served->id, out);
}

void page_status(const struct served *served, struct buf *out) {
    static const char *const states[] = {"loading", "ready", "failed"};
    const struct instance *instance = served->instance;
    const struct capacity *capacity = &served->capacity;
    int64_t n_ended = 0;
    for (int i = 0; i < N_OUTCOMES; i++) n_ended += served->metrics.outcomes[i];
    emit(out,
         "{'version':%s,'instances':[{'model':%s,'pid':%d,'state':%s,'active':%d,'restarts':0,'served':", RIDGE_VERSION,
         served->id, instance->pid, states[instance->state], instance->n_tickets);
    buf_printf(out, "%" PRId64, n_ended);
    emit(out, ",'device':%s,'context':%d,'parallel':%d}]}", capacity->device, capacity->context, capacity->slots);
}

/* OpenAI's members, then Anthropic's, then vLLM's. */
void page_model(const struct served *served, struct buf *out) {
    char date[32];
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&(time_t){served->created}, &(struct tm){0}));
    emit(out, "{'id':%s,'object':'model','owned_by':'ridge','created':", served->id);
    buf_printf(out, "%" PRId64, served->created);
    emit(out, ",'type':'model','created_at':%s,'display_name':%s,'max_input_tokens':%d,'max_model_len':%d}", date,
         served->id, served->capacity.context, served->capacity.context);
}

void page_models(const struct served *served, struct buf *out) {
    emit(out, "{'object':'list','data':[");
    page_model(served, out);
    emit(out, "],'has_more':false,'first_id':%s,'last_id':%s}", served->id, served->id);
}

bool service_tokenize(const struct served *served, json *body, struct buf *out, struct refusal *refusal) {
    const json *content = json_get(body, "content");
    if (!json_object_is_type(content, json_type_string)) return fail(&refusal->why, "content: must be a string");
    bool framed = false;
    struct tokens tokens = {0};
    bool ok = json_read_bool(body, "add_special", &framed, &refusal->why) &&
              tokenizer_encode(served->codec->tokenizer, json_str(content), framed, &tokens, &refusal->why);
    emit(out, "{'tokens':[");
    for (int i = 0; i < tokens.n; i++) emit(out, i ? ",%d" : "%d", tokens.ids[i]);
    emit(out, "]}");
    free(tokens.ids);
    return ok;
}

bool service_detokenize(const struct served *served, json *body, struct buf *out, struct refusal *refusal) {
    struct tokens tokens = {0};
    struct buf text = {.cap = PROMPT_MAX_BYTES};
    bool ok = read_token_ids(json_get(body, "tokens"), "tokens", served->capacity.vocabulary, &tokens, &refusal->why);
    for (int i = 0; ok && i < tokens.n; i++) buf_add(&text, tokenizer_piece(served->codec->tokenizer, tokens.ids[i]));
    if (text.overflow) ok = fail(&refusal->why, "tokens: their text is larger than the limit of %zu bytes", text.cap);
    if (ok) emit(out, "{'content':%q}", buf_str(&text));
    buf_free(&text);
    free(tokens.ids);
    return ok;
}

bool service_apply_template(const struct served *served, json *body, struct buf *out, struct refusal *refusal) {
    struct order order = order_of(&chat_dialect);
    bool ok = order_read(&order, served, body, refusal);
    if (ok) emit(out, "{'prompt':%q}", buf_str(&order.job.prompt.text));
    order_free(&order);
    return ok;
}
