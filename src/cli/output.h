/* Writing results. Text from a model or its files never drives a terminal: there, control characters other than
 * newline and tab are shown as \u001b and the like. A pipe or a file gets the text as it is. */
#pragma once

#include <stdio.h>

#include "base/json.h"

/* `text` is UTF-8. `dim` has effect only on a terminal. */
void output_text(FILE *to, struct str text, bool dim);

/* Prints the value as one line of standard output, and releases it. */
void output_json(json *value);

/* Members of an object. */
void put_text(json *object, const char *key, struct str text);
void put_int(json *object, const char *key, int64_t number);
void put_real(json *object, const char *key, double number); /* to 7 digits; null unless finite */
void put_bool(json *object, const char *key, bool flag);
json *put(json *object, const char *key, json *value); /* takes the value over, and returns it */
