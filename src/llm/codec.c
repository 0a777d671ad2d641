#include "llm/codec.h"

#include <stdlib.h>

#include "text/reply.h"

struct codec *codec_load(const char *folder, const char *template_file, struct error *err) {
    struct codec *codec = allocate(1, sizeof *codec);
    char *path = folder ? format("%s/tokenizer.json", folder) : NULL;
    codec->tokenizer = path ? tokenizer_load(path, err) : tokenizer_of_bytes();
    free(path);
    codec->template = codec->tokenizer ? chat_template_load(folder, template_file, err) : NULL;
    if (!codec->template) {
        codec_free(codec);
        return NULL;
    }
    struct str eos = chat_template_eos(codec->template);
    codec->eos = eos.n ? tokenizer_find(codec->tokenizer, eos) : -1;
    codec->n_tokens = folder ? tokenizer_size(codec->tokenizer) : 0;
    return codec;
}

void codec_free(struct codec *codec) {
    if (!codec) return;
    tokenizer_free(codec->tokenizer);
    chat_template_free(codec->template);
    free(codec);
}

bool prompt_of_text(const struct codec *codec, struct str text, struct prompt *out, struct error *err) {
    *out = (struct prompt){.text.cap = PROMPT_MAX_BYTES, .raw = true, .thinks = reply_starts_in_reasoning(text)};
    buf_add(&out->text, text);
    if (out->text.overflow) return fail(err, "the prompt is larger than the limit of %d bytes", PROMPT_MAX_BYTES);
    return tokenizer_encode(codec->tokenizer, text, true, &out->tokens, err) || fail_in(err, "the prompt");
}

static bool render(const struct codec *codec, json *messages, enum think think, struct prompt *out, struct error *err) {
    *out = (struct prompt){.text.cap = PROMPT_MAX_BYTES};
    struct chat chat = {.messages = messages, .variables = json_object_new_object(), .add_generation_prompt = true};
    if (think != THINK_DEFAULT)
        json_object_object_add(chat.variables, "enable_thinking", json_object_new_boolean(think == THINK_ON));
    bool rendered = chat_render(codec->template, &chat, &out->text, err);
    json_object_put(chat.variables);
    if (!rendered) return false;
    out->thinks = think == THINK_ON || reply_starts_in_reasoning(buf_str(&out->text));
    return tokenizer_encode(codec->tokenizer, buf_str(&out->text), false, &out->tokens, err) ||
           fail_in(err, "the prompt");
}

/* Only the template knows what it will rewrite, so it is shown a made-up next turn. If it refuses that, the cost is
 * only that nothing is kept. */
static int lasting_tokens(const struct codec *codec, json *messages, enum think think, const struct prompt *now) {
    int n_messages = json_count(messages), same = 0;
    messages_add(messages, "assistant", STR("Yes."), now->thinks ? STR("Well.") : STR(""));
    messages_add(messages, "user", STR("Go on."), STR(""));
    struct prompt next;
    struct error ignored;
    if (render(codec, messages, think, &next, &ignored))
        while (same < MIN(now->tokens.n, next.tokens.n) && now->tokens.ids[same] == next.tokens.ids[same]) same++;
    prompt_free(&next);
    messages_cut(messages, n_messages);
    return same;
}

bool prompt_of_chat(const struct codec *codec, json *messages, enum think think, bool goes_on, struct prompt *out,
                    struct error *err) {
    if (!render(codec, messages, think, out, err)) return false;
    if (goes_on) out->checkpoint = lasting_tokens(codec, messages, think, out);
    return true;
}

void prompt_free(struct prompt *prompt) {
    buf_free(&prompt->text);
    free(prompt->tokens.ids);
}

void messages_add(json *messages, const char *role, struct str content, struct str reasoning) {
    json *message = json_object_new_object();
    json_object_object_add(message, "role", json_object_new_string(role));
    json_object_object_add(message, "content", json_object_new_string_len(content.p, (int)content.n));
    if (reasoning.n)
        json_object_object_add(message, "reasoning_content", json_object_new_string_len(reasoning.p, (int)reasoning.n));
    json_object_array_add(messages, message);
}

void messages_cut(json *messages, int n) {
    if (n < json_count(messages)) json_object_array_del_idx(messages, n, json_count(messages) - n);
}
