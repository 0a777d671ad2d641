/* Tells tool calls from the text around them. A call begins once it has named a declared tool and opened its
 * arguments; whatever falls short of that is text. White space next to a call is left out. */
#pragma once

#include "text/reply.h"

struct scanner;

/* The sink gets every part but reasoning. The rules outlive the scanner. */
struct scanner *scanner_create(const struct reply_rules *rules, reply_sink *sink, void *context);
void scanner_free(struct scanner *s); /* accepts NULL */

void scanner_add(struct scanner *s, struct str characters);

/* How many of the last bytes have not been found to be text: white space, calls, and what may become one. */
size_t scanner_unsettled(const struct scanner *s);

/* Hands over what was held back, and returns whether the last thing written was a finished call. If the turn is
 * `whole`, a call needs no more than the end of its arguments to be finished. */
bool scanner_end(struct scanner *s, bool whole);
