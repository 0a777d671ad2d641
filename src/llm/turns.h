/* The turns of a chat's prompt, as its template laid them out: where the cache should keep state, and which turn a token
 * is in. A turn ends with the tokenizer's end token. */
#pragma once

#include "llm/codec.h"

/* Sets the forks of a tokenized prompt: after the tools, after the system turn, at the starts of the last few turns,
 * and where the next turn's prompt will leave it. */
void prompt_find_forks(const struct codec *codec, const struct chat *chat, struct prompt *prompt);

struct turn_place {
    int number;    /* from 1 */
    char role[16]; /* the word that the turn starts with */
};

struct turn_place prompt_locate(const struct codec *codec, const struct tokens *tokens, int pos);
