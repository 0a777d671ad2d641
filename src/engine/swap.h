/* Preemption: a sequence's state and KV wait on the host while others use its slot and pages. They are copied, since
 * computing them again, or taking another's from the cache, could round differently and change the text. Nothing may be
 * in flight. */
#pragma once

#include "engine/slots.h"

/* Frees the sequence's slot and pages, and sets its `swap` unless it has computed nothing yet. */
bool swap_out(struct slots *s, struct sequence *q, struct error *err);

/* There must be an idle slot. It gets none unless there are pages for this many positions, and `spare` more. */
bool swap_in(struct slots *s, struct sequence *q, int positions, int spare, struct error *err);

void swap_free(struct swap *swap); /* accepts NULL */
