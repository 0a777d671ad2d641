#include "base/json.h"

#include <limits.h>
#include <math.h>

#include "base/file.h"

static int line_at(struct str text, size_t offset) {
    int line = 1;
    for (size_t i = 0; i < MIN(offset, text.n); i++) line += text.p[i] == '\n';
    return line;
}

bool json_parse(struct str text, json **out, struct error *err) {
    *out = NULL;
    if (text.n > INT_MAX) return fail(err, "JSON text is larger than 2 GiB");
    struct json_tokener *parser = json_tokener_new_ex(JSON_MAX_DEPTH);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
    json *value = json_tokener_parse_ex(parser, text.n ? text.p : "", (int)text.n);
    size_t end = json_tokener_get_parse_end(parser);
    if (json_tokener_get_error(parser) == json_tokener_continue) /* a NUL ends a bare number or literal */
        value = json_tokener_parse_ex(parser, "", 1);
    enum json_tokener_error status = json_tokener_get_error(parser);
    json_tokener_free(parser);
    if (status == json_tokener_success && end == text.n) {
        *out = value;
        return true;
    }
    json_object_put(value);
    return fail(err, "invalid JSON at line %d (%s)", line_at(text, end),
                status == json_tokener_success ? "more text after the value" : json_tokener_error_desc(status));
}

static bool parse_file(const char *path, struct str text, json **out, struct error *err) {
    const struct str byte_order_mark = STR("\xef\xbb\xbf");
    if (str_starts(text, byte_order_mark)) text = str_slice(text, byte_order_mark.n, text.n);
    if (!file_check_not_pointer(path, text, err)) return false;
    if (!json_parse(text, out, err)) return fail_in(err, "%s", path);
    return json_object_is_type(*out, json_type_object) || fail(err, "%s: expected a JSON object", path);
}

json *json_load(const char *path, struct error *err) {
    return json_load_capped(path, JSON_MAX_FILE, err);
}

json *json_load_capped(const char *path, size_t cap, struct error *err) {
    struct buf text = {.cap = cap};
    json *value = NULL;
    bool ok = file_read(path, &text, err) && parse_file(path, buf_str(&text), &value, err);
    buf_free(&text);
    if (ok) return value;
    json_object_put(value);
    return NULL;
}

json *json_get(const json *object, const char *key) {
    return json_object_object_get(object, key);
}

struct str json_str(const json *value) {
    if (!json_object_is_type(value, json_type_string)) return STR("");
    return (struct str){json_object_get_string((json *)value), (size_t)json_object_get_string_len(value)};
}

bool json_equals(const json *value, const char *text) {
    return json_object_is_type(value, json_type_string) && str_equal(json_str(value), str_of(text));
}

int json_count(const json *value) {
    return json_object_is_type(value, json_type_array) ? (int)json_object_array_length(value) : 0;
}

json *json_at(const json *array, int index) {
    return index >= 0 && index < json_count(array) ? json_object_array_get_idx(array, (size_t)index) : NULL;
}

const char *json_text(const json *value) {
    return json_object_to_json_string_ext((json *)value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}

double json_number(const json *value) {
    bool numeric = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return numeric ? json_object_get_double(value) : NAN;
}

bool json_read_bool(const json *object, const char *key, bool *out, struct error *err) {
    const json *value = json_get(object, key);
    if (!value) return true;
    if (!json_object_is_type(value, json_type_boolean)) return fail(err, "\"%s\" must be true or false", key);
    *out = json_object_get_boolean(value);
    return true;
}

bool json_read_int(const json *object, const char *key, int low, int high, int *out, struct error *err) {
    const json *value = json_get(object, key);
    if (!value) return true;
    double number = json_number(value);
    if (!(number >= low && number <= high && number == floor(number)))
        return fail(err, "\"%s\" must be a whole number from %d to %d", key, low, high);
    *out = (int)number;
    return true;
}

bool json_read_float(const json *object, const char *key, float low, float high, float *out, struct error *err) {
    const json *value = json_get(object, key);
    if (!value) return true;
    float number = (float)json_number(value);
    if (!(number >= low && number <= high)) return fail(err, "\"%s\" must be a number from %g to %g", key, low, high);
    *out = number;
    return true;
}

bool json_read_string(const json *object, const char *key, const char **out, struct error *err) {
    const json *value = json_get(object, key);
    if (!value) return true;
    if (!json_object_is_type(value, json_type_string)) return fail(err, "\"%s\" must be a string", key);
    *out = json_str(value).p;
    return true;
}
