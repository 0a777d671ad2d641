/* Writes JSON straight into a buffer, with no tree of values. */
#pragma once

#include "base/buf.h"

/* Like printf. A ' in the pattern is written as ", and the conversions are these:
 *
 *   %d  an int                %s  a C string, quoted; or null for NULL
 *   %f  a double, or null      %q  a struct str, quoted
 *   %l  an int64_t            %r  a struct str that is JSON already
 *
 * In quoted text, bytes that are not UTF-8 become U+FFFD. */
void emit(struct buf *out, const char *pattern, ...);
