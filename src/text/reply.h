/* Turns generated tokens into whole UTF-8 characters of reasoning and of text, as they arrive. */
#pragma once

#include "base/buf.h"
#include "text/tokenizer.h"

enum reply_part { REPLY_REASONING, REPLY_TEXT };

/* Gets valid UTF-8, never empty: bytes that form no character arrive as U+FFFD. */
typedef void reply_sink(void *context, enum reply_part part, struct str text);

struct reply;

/* Whether a rendered prompt ends by opening a <think> block. One that a message merely mentions does not count. */
bool reply_starts_in_reasoning(struct str prompt);

/* The reply is reasoning from where the prompt, or its own first token, opens <think>, until the first </think>. The
 * tags, the white space inside them, the newlines after them and special tokens are left out. With `raw`, all but
 * special tokens is text, as it is where the tokenizer has no </think> token. */
struct reply *reply_open(const struct tokenizer *t, struct str prompt, bool raw, reply_sink *sink, void *context);
void reply_add(struct reply *r, int token);
void reply_close(struct reply *r); /* hands over what was held back, and frees; accepts NULL */
