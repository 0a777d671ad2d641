/* JSON's grammar exactly as RFC 8259 has it, a byte at a time, for text that is still being written or that json-c
 * would let pass. UTF-8 is not checked. */
#pragma once

#include "base/buf.h"
#include "base/json.h"

/* What has just been read. */
enum json_place {
    JSON_BEFORE_VALUE,
    JSON_BEFORE_KEY,
    JSON_OPENED, /* an object or an array */
    JSON_AFTER_KEY,
    JSON_AFTER_VALUE,
    JSON_IN_STRING,
    JSON_IN_ESCAPE,
    JSON_IN_HEX,
    JSON_IN_WORD,
    JSON_MINUS,
    JSON_ZERO,
    JSON_INTEGER,
    JSON_POINT,
    JSON_FRACTION,
    JSON_E,
    JSON_E_SIGN,
    JSON_EXPONENT,
    JSON_BROKEN, /* no JSON text starts like this; the other fields stay as they were */
};

/* Start from {.max_depth = N}. */
struct json_syntax {
    int max_depth; /* at most JSON_MAX_DEPTH */
    enum json_place place;
    bool in_key;
    int n_hex;        /* digits still to come */
    const char *word; /* the rest of true, false or null */
    int depth;
    char closers[JSON_MAX_DEPTH]; /* of what is open, outermost first */
};

bool json_syntax_add(struct json_syntax *s, char c); /* false once it is broken */
bool json_syntax_whole(const struct json_syntax *s); /* whether the text may end here */

void json_escape(char c, struct buf *out); /* appends a byte as it stands inside a string */
