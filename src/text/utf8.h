/* Checks UTF-8, and mends it as it arrives in pieces. */
#pragma once

#include "base/buf.h"

size_t utf8_valid_length(struct str bytes); /* of the longest start that is whole, valid characters */

/* Holds back the start of a character until the rest of it arrives. Start from {0}.
 * Broken bytes become U+FFFD as Unicode recommends: one for each longest start of a character, or else for each byte.
 */
struct utf8_stream {
    char held[4];
    size_t n;
};

void utf8_stream_add(struct utf8_stream *s, struct str bytes, struct buf *out); /* appends whole characters */
void utf8_stream_end(struct utf8_stream *s, struct buf *out); /* what is held back is broken; the stream starts anew */
