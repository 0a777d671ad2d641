/* One reply of `ridge run`, shown as it is made: text on standard output and a closing line of rates on standard
 * error, or one JSON object. Reasoning is dimmed on a terminal; when standard output is not one, it goes to standard
 * error. */
#pragma once

#include "llm/llm.h"

/* Release with answer_free(), even after a failure. */
struct answer {
    struct buf parts[2]; /* by enum reply_part */
    enum finish finish;
};

/* Ctrl-C ends the reply, as FINISH_CANCELLED. A second one, before the step under way is over, ends the program. */
bool answer_show(struct llm *llm, const struct prompt *prompt, const struct reply_options *options, bool as_json,
                 struct answer *out, struct error *err);
void answer_free(struct answer *answer);
