/* A custom tool takes raw text, but the model calls it with {"input": "..."}. This takes that string out of the
 * arguments as they arrive, wherever they are cut. */
#pragma once

#include "base/buf.h"

/* Start from {0}. */
struct raw_input {
    int quotes;    /* passed so far; the text lies between the third and the fourth */
    char held[14]; /* a quote, the start of an escape or of a surrogate pair of them, and room for a closing quote */
    size_t n_held;
};

void raw_input_add(struct raw_input *r, struct str arguments, struct buf *out);
