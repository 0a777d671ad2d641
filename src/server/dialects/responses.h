/* OpenAI's Responses API, as Codex speaks it. Nothing is stored: each request brings its whole history. */
#pragma once

#include "server/dialects/openai.h"

/* The model sees flat functions only. `routes` is an empty object that gets, under each name that the model sees, the
 * client's own {name, namespace, type} of that tool. A tool of type "custom" is shown with one string, `input`. */
bool responses_read(const struct field *body, struct ask *ask, json *routes, struct error *err);
