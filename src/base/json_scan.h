/* Reads JSON text in place, for tables so large that a tree of them would cost hundreds of megabytes.
 * Every call first passes over white space. Only what is read is checked, not what is skipped. */
#pragma once

#include "base/buf.h"

struct json_scan {
    struct str text;
    size_t at; /* the next byte to read */
};

/* Each returns false if something else comes next. */
bool json_scan_take(struct json_scan *s, char punctuation);
bool json_scan_string(struct json_scan *s, struct buf *out);        /* replaces what `out` held; UTF-8 is not checked */
bool json_scan_raw_string(struct json_scan *s, struct str *inside); /* what stands between its quotes */
bool json_scan_count(struct json_scan *s, int *out);                /* a whole number from 0; INT_MAX if it is larger */

/* Passes over a value and returns its text, which runs to the end if the value is never closed. */
struct str json_scan_skip(struct json_scan *s);

/* Moves from the start of an object to the value of its member `key`, if it has one. */
bool json_scan_enter(struct json_scan *s, const char *key);
