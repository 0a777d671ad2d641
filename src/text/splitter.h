/* A tokenizer's "pre_tokenizer": a chain of regular expressions that cut text into the words that BPE encodes. */
#pragma once

#include "base/json.h"

struct splitter;

struct splitter *splitter_create(const json *pre_tokenizer, struct error *err);
void splitter_free(struct splitter *s); /* accepts NULL */

typedef void word_sink(void *context, struct str word);

/* Hands over the words of valid UTF-8 text, in order. Fails only if an expression backtracks without measure. */
bool splitter_run(const struct splitter *s, struct str text, word_sink *sink, void *context, struct error *err);
