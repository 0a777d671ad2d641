#include "base/json_put.h"

#include <math.h>
#include <stdio.h>

json *put(json *object, const char *key, json *value) {
    json_object_object_add(object, key, value);
    return value;
}

void put_text(json *object, const char *key, struct str text) {
    put(object, key, json_object_new_string_len(text.p, (int)text.n));
}

void put_int(json *object, const char *key, int64_t number) {
    put(object, key, json_object_new_int64(number));
}

void put_real(json *object, const char *key, double number) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.7g", number);
    put(object, key, isfinite(number) ? json_object_new_double_s(number, digits) : NULL);
}

void put_bool(json *object, const char *key, bool flag) {
    put(object, key, json_object_new_boolean(flag));
}

void put_name(json *object, const char *key, const char *name) {
    put(object, key, name && *name ? json_object_new_string(name) : NULL);
}

void put_count(json *object, const char *key, double number) {
    put(object, key, fabs(number) < 0x1p62 ? json_object_new_int64(llround(number)) : NULL);
}

json *append(json *array, json *value) {
    json_object_array_add(array, value);
    return value;
}
