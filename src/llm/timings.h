/* A reply's timings as others see them. */
#pragma once

#include "base/buf.h"
#include "engine/engine.h"

void timings_write(const struct timings *t, struct buf *out); /* a JSON object with llama-server's names */

/* Of a reply that one engine began and another resumed. What the second computed again counts as time of the reply. */
struct timings timings_join(const struct timings *begun, const struct timings *resumed);
