/* Finds the first stop string in text that arrives in pieces, and holds back only what may yet turn out to be one. */
#pragma once

#include "base/buf.h"

struct stops;

struct stops *stops_create(const struct str *strings, int n); /* the strings outlive it; empty ones never match */
void stops_free(struct stops *s);                             /* accepts NULL */

/* Appends to `out` the text that is now known to precede any match. Returns the string that matched, or an empty one.
 * The first to be completed wins, and of two at once, the longer. */
struct str stops_add(struct stops *s, struct str text, struct buf *out);

void stops_flush(struct stops *s, struct buf *out); /* appends what is held back; no match will span this point */
