/* Anthropic's Messages API, as Claude Code speaks it. */
#pragma once

#include "server/dialects/request.h"

bool messages_read(const struct field *body, struct ask *ask, struct error *err); /* set ask->kind first */
