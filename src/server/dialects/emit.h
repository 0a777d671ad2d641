/* Writes JSON straight into a buffer, with no tree of values: an event for each token must cost next to nothing. */
#pragma once

#include "base/buf.h"

#define REPLY_BUF ((struct buf){.cap = SIZE_MAX}) /* for what a reply holds, which the context bounds */

/* Like printf. A ' in the pattern is written as ", and the conversions are these:
 *
 *   %d  an int                %s  a C string, quoted; or null for NULL
 *   %f  a finite double       %q  a struct str, quoted
 *   %l  an int64_t            %r  a struct str that is JSON already
 *
 * In quoted text, bytes that are not UTF-8 become U+FFFD. */
void emit(struct buf *out, const char *pattern, ...);

void emit_comma(struct buf *list); /* unless the list is empty */

/* A server-sent event whose data is an object with this `type`. More members go between the two, after a comma. */
void event_begin(struct buf *out, const char *type);
void event_end(struct buf *out);

struct id {
    char text[48];
};

struct id id_create(const char *prefix); /* the prefix and 128 random bits */
