/* Reads the arguments of one call, a byte at a time, and appends them to a buffer as JSON. The caller writes the braces
 * around them. What has been appended is always the start of a valid object, whatever the model writes. */
#pragma once

#include "base/json_syntax.h"

/* Well short of JSON_MAX_DEPTH, since a call comes back inside the next request. */
enum { ARGUMENTS_MAX_DEPTH = 100 };

/* Reads from after the first "<parameter=" through "</function>". A value is what stands between the newline after its
 * key and "\n</parameter>\n", if another parameter or the function's end follows; all else is data. It becomes JSON of
 * a type that the schema allows, if it reads as that, and otherwise a string. */
struct xml_arguments {
    const json *parameters; /* the tool's schema */
    enum { XML_KEY, XML_AFTER_KEY, XML_UNDECIDED, XML_STRING } place;
    int types;                 /* that the value may have */
    struct json_syntax syntax; /* of an undecided value */
    struct buf text;           /* the key so far, or an undecided value */
    struct buf ending;         /* what may be the start of the value's end */
};

void xml_arguments_begin(struct xml_arguments *a, const json *parameters, struct buf *out);
bool xml_arguments_add(struct xml_arguments *a, char c, struct buf *out); /* true at the last byte */
void xml_arguments_cut(struct xml_arguments *a, struct buf *out);         /* appends what is held back */
void xml_arguments_free(struct xml_arguments *a);                         /* accepts {0} */

/* Reads from after the opening brace through the closing one, and passes them on as written. If they stop being JSON,
 * they never end: all that follows becomes a string under the key "unparsed". */
struct json_arguments {
    struct json_syntax syntax;
    enum json_place passed; /* where what was passed on ends: a place from which brackets and a quote can close it */
    struct buf held;        /* since then */
};

void json_arguments_begin(struct json_arguments *a);
bool json_arguments_add(struct json_arguments *a, char c, struct buf *out); /* true at the last byte */
void json_arguments_cut(struct json_arguments *a, struct buf *out);         /* appends what is held back */
void json_arguments_free(struct json_arguments *a);                         /* accepts {0} */
