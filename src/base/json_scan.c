#include "base/json_scan.h"

#include <limits.h>

#include "base/json.h"

/* The next byte that is not white space, or NUL at the end. */
static char peek(struct json_scan *s) {
    for (; s->at < s->text.n; s->at++) {
        char c = s->text.p[s->at];
        if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
    }
    return 0;
}

bool json_scan_take(struct json_scan *s, char punctuation) {
    if (peek(s) != punctuation) return false;
    s->at++;
    return true;
}

bool json_scan_raw_string(struct json_scan *s, struct str *inside) {
    if (!json_scan_take(s, '"')) return false;
    size_t begin = s->at, end = begin;
    while (end < s->text.n && s->text.p[end] != '"') end += s->text.p[end] == '\\' ? 2 : 1;
    s->at = MIN(end + 1, s->text.n);
    if (end >= s->text.n) return false;
    *inside = str_slice(s->text, begin, end);
    return true;
}

bool json_scan_string(struct json_scan *s, struct buf *out) {
    struct str inside;
    if (!json_scan_raw_string(s, &inside)) return false;
    json *unescaped = NULL;
    if (memchr(inside.p, '\\', inside.n)) {
        struct error ignored;
        if (!json_parse((struct str){inside.p - 1, inside.n + 2}, &unescaped, &ignored)) return false;
        inside = json_str(unescaped);
    }
    buf_cut(out, 0);
    buf_add(out, inside);
    json_object_put(unescaped);
    return !out->overflow;
}

bool json_scan_count(struct json_scan *s, int *out) {
    peek(s);
    size_t begin = s->at;
    for (*out = 0; s->at < s->text.n && s->text.p[s->at] >= '0' && s->text.p[s->at] <= '9'; s->at++)
        *out = (int)MIN(*out * 10LL + (s->text.p[s->at] - '0'), INT_MAX);
    return s->at > begin;
}

/* Inside an array or an object, only quotes and brackets matter. */
static size_t next_mark(struct str text, size_t at) {
    static const bool marks[256] = {['"'] = true, ['['] = true, [']'] = true, ['{'] = true, ['}'] = true, [0] = true};
    while (at < text.n && !marks[(uint8_t)text.p[at]]) at++;
    return at;
}

struct str json_scan_skip(struct json_scan *s) {
    peek(s);
    size_t begin = s->at, depth = 0;
    struct str inside;
    for (char c; (c = peek(s));) {
        if (json_scan_raw_string(s, &inside) || s->at == s->text.n) continue;
        bool closes = c == '}' || c == ']';
        if (!depth && (closes || c == ',')) break;
        depth += (c == '{' || c == '[') - closes;
        s->at = depth ? next_mark(s->text, s->at + 1) : s->at + 1;
    }
    return str_slice(s->text, begin, s->at);
}

bool json_scan_enter(struct json_scan *s, const char *key) {
    if (!json_scan_take(s, '{')) return false;
    do {
        struct str name;
        if (!json_scan_raw_string(s, &name) || !json_scan_take(s, ':')) return false;
        if (str_equal(name, str_of(key))) return true;
        json_scan_skip(s);
    } while (json_scan_take(s, ','));
    return false;
}
