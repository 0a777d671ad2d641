#include "base/json.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/file.h"
#include "base/json_syntax.h"

static int line_at(struct str text, size_t offset) {
    int line = 1;
    for (size_t i = 0; i < MIN(offset, text.n); i++) line += text.p[i] == '\n';
    return line;
}

/* As json-c reads it, which takes much that is not JSON. Its strict mode is of no use: in 0.18 that refuses all but
 * ASCII where char is signed. */
static bool parse_loosely(struct str text, json **out, struct error *err) {
    if (text.n > INT_MAX) return fail(err, "JSON text is larger than 2 GiB");
    struct json_tokener *parser = json_tokener_new_ex(JSON_MAX_DEPTH);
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

/* The code unit of a \u escape at `at`, or 0. */
static int32_t escaped_unit(struct str text, size_t at) {
    if (text.n - at < 6 || text.p[at] != '\\' || text.p[at + 1] != 'u') return 0;
    char digits[5] = {0};
    memcpy(digits, text.p + at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (int32_t)strtol(digits, NULL, 16) : 0;
}

/* json-c 0.16 reads the escaped surrogate pairs for U+xD800 to U+xDFFF as U+FFFD, so it is given UTF-8 instead. */
static void unescape_pairs(struct str text, struct buf *out) {
    size_t copied = 0;
    for (size_t at = 0; at < text.n; at++) {
        if (text.p[at] != '\\') continue;
        int32_t high = escaped_unit(text, at), low = (high & 0xfc00) == 0xd800 ? escaped_unit(text, at + 6) : 0;
        if ((low & 0xfc00) == 0xdc00) {
            uint8_t bytes[4];
            utf8proc_encode_char(0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff)), bytes);
            buf_add(out, str_slice(text, copied, at));
            buf_add(out, (struct str){(char *)bytes, sizeof bytes});
            copied = at + 12;
        }
        at = MAX(at + 2, copied) - 1;
    }
    buf_add(out, str_slice(text, copied, text.n));
}

/* Of the NaN or Infinity that stands at `at` in the place of a number, or 0. */
static size_t python_word_length(const struct json_syntax *syntax, struct str text, size_t at) {
    if (syntax->place != JSON_BEFORE_VALUE && syntax->place != JSON_OPENED && syntax->place != JSON_MINUS) return 0;
    struct str rest = str_slice(text, at, text.n);
    return str_starts(rest, STR("NaN")) ? strlen("NaN") : str_starts(rest, STR("Infinity")) ? strlen("Infinity") : 0;
}

static bool check_strictly(struct str text, bool as_python, struct error *err) {
    struct json_syntax syntax = {.max_depth = JSON_MAX_DEPTH};
    for (size_t at = 0; at < text.n;) {
        const uint8_t *bytes = (const uint8_t *)text.p + at;
        utf8proc_ssize_t n =
            *bytes < 0x80 ? 1 : utf8proc_iterate(bytes, (utf8proc_ssize_t)(text.n - at), &(int32_t){0});
        size_t word = as_python ? python_word_length(&syntax, text, at) : 0;
        if (n < 0 || !json_syntax_add(&syntax, (char)(word ? '0' : text.p[at])))
            return fail(err, "invalid JSON at line %d (%s)", line_at(text, at),
                        n < 0 ? "invalid utf-8 string" : "unexpected character");
        at += word ? word : (size_t)n;
    }
    return json_syntax_whole(&syntax) || fail(err, "invalid JSON at line %d (number expected)", line_at(text, text.n));
}

static bool parse(struct str text, bool as_python, json **out, struct error *err) {
    struct buf plain = {.cap = text.n};
    unescape_pairs(text, &plain);
    *out = NULL;
    bool ok = parse_loosely(buf_str(&plain), out, err) && check_strictly(text, as_python, err);
    buf_free(&plain);
    if (ok) return true;
    json_object_put(*out);
    *out = NULL;
    return false;
}

bool json_parse(struct str text, json **out, struct error *err) {
    return parse(text, false, out, err);
}

static bool parse_file(const char *path, struct str text, json **out, struct error *err) {
    text = str_slice(text, str_mark_length(text), text.n);
    if (!file_check_not_pointer(path, text, err)) return false;
    if (!parse(text, true, out, err)) return fail_in(err, "%s", path);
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
