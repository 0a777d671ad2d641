/* What OpenAI's three APIs share. */
#pragma once

#include "server/dialects/request.h"

/* parallel_tool_calls, and tool_choice unless it is an object, which is left in *named for the caller. */
bool openai_read_choice(const struct field *body, struct ask *ask, struct field *named, struct error *err);

/* Reads a content part that is text, in any of OpenAI's spellings. For any other part, text->value is NULL. */
bool openai_read_text(const struct field *part, struct field *text, struct error *err);

void openai_refuse(const struct refusal *refusal, struct buf *out);
void openai_emit_error(struct buf *out, const struct refusal *refusal); /* {message, type, param, code} */

/* For an EVENT_TOKEN: {token, logprob, bytes, top_logprobs}. */
void openai_emit_logprobs(struct buf *out, const struct reply_event *event);

double openai_logprob(float logprob); /* -9999 stands for "never", which JSON cannot write */
