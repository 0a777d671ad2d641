/* Builds JSON: sets the members of an object. */
#pragma once

#include "base/json.h"

void put_text(json *object, const char *key, struct str text);
void put_name(json *object, const char *key, const char *name); /* null for NULL or "" */
void put_int(json *object, const char *key, int64_t number);
void put_real(json *object, const char *key, double number);  /* to 7 digits; null unless finite */
void put_count(json *object, const char *key, double number); /* rounded; null unless finite */
void put_bool(json *object, const char *key, bool flag);

/* These take the value over, and return it. */
json *put(json *object, const char *key, json *value);
json *append(json *array, json *value);
