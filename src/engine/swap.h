/* Preemption: a sequence's state, checkpoint and KV wait on the host while others use its slot and pages. They are
 * copied, since computing them again could round differently and change the text. Nothing may be in flight. */
#pragma once

#include "engine/slots.h"

/* Frees the sequence's slot and pages, and sets its `swap` unless it has computed nothing yet. */
bool swap_out(struct slots *s, struct sequence *q, struct error *err);

/* There must be an idle slot, and pages for this many positions. */
bool swap_in(struct slots *s, struct sequence *q, int positions, struct error *err);

void swap_free(struct swap *swap); /* accepts NULL */
