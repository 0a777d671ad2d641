/* Asks a running server what it serves. */
#pragma once

#include "base/json.h"

/* Gets `url`/v1/models, where `url` is http://HOST[:PORT][/PATH]. `key` may be NULL. Returns the reply, or NULL. */
json *remote_models(const char *url, const char *key, struct error *err);
