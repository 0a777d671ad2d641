#include "base/json_syntax.h"

static bool is_one_of(char c, const char *set) {
    return c && strchr(set, c);
}

static enum json_place open_string(struct json_syntax *s, bool is_key) {
    s->in_key = is_key;
    return JSON_IN_STRING;
}

static enum json_place open_value(struct json_syntax *s, char c) {
    if (c == '"') return open_string(s, false);
    if (c == '-') return JSON_MINUS;
    if (c >= '0' && c <= '9') return c == '0' ? JSON_ZERO : JSON_INTEGER;
    if (is_one_of(c, "{[") && s->depth < s->max_depth) {
        s->closers[s->depth++] = c == '{' ? '}' : ']';
        return JSON_OPENED;
    }
    s->word = c == 't' ? "rue" : c == 'f' ? "alse" : c == 'n' ? "ull" : NULL;
    return s->word ? JSON_IN_WORD : JSON_BROKEN;
}

static enum json_place between_tokens(struct json_syntax *s, enum json_place place, char c) {
    if (is_one_of(c, " \t\n\r")) return place;
    if (place == JSON_BEFORE_VALUE) return open_value(s, c);
    if (place == JSON_AFTER_KEY) return c == ':' ? JSON_BEFORE_VALUE : JSON_BROKEN;
    if (!s->depth) return JSON_BROKEN;
    char closer = s->closers[s->depth - 1];
    if (c == closer && place != JSON_BEFORE_KEY) {
        s->depth--;
        return JSON_AFTER_VALUE;
    }
    if (place == JSON_AFTER_VALUE) return c != ',' ? JSON_BROKEN : closer == '}' ? JSON_BEFORE_KEY : JSON_BEFORE_VALUE;
    return closer == ']' ? open_value(s, c) : c == '"' ? open_string(s, true) : JSON_BROKEN;
}

static bool ends_number(enum json_place place) {
    return place == JSON_ZERO || place == JSON_INTEGER || place == JSON_FRACTION || place == JSON_EXPONENT;
}

static enum json_place in_number(struct json_syntax *s, char c) {
    enum json_place place = s->place;
    if (c >= '0' && c <= '9' && place != JSON_ZERO) {
        if (place == JSON_MINUS && c == '0') return JSON_ZERO;
        return place <= JSON_INTEGER ? JSON_INTEGER : place <= JSON_FRACTION ? JSON_FRACTION : JSON_EXPONENT;
    }
    if (!ends_number(place)) return place == JSON_E && is_one_of(c, "+-") ? JSON_E_SIGN : JSON_BROKEN;
    if (c == '.' && place <= JSON_INTEGER) return JSON_POINT;
    if (is_one_of(c, "eE") && place <= JSON_FRACTION) return JSON_E;
    return between_tokens(s, JSON_AFTER_VALUE, c);
}

static enum json_place next_place(struct json_syntax *s, char c) {
    switch (s->place) {
    case JSON_IN_STRING:
        if (c == '"') return s->in_key ? JSON_AFTER_KEY : JSON_AFTER_VALUE;
        return c == '\\' ? JSON_IN_ESCAPE : (uint8_t)c < ' ' ? JSON_BROKEN : JSON_IN_STRING;
    case JSON_IN_ESCAPE:
        s->n_hex = 4;
        return c == 'u' ? JSON_IN_HEX : is_one_of(c, "\"\\/bfnrt") ? JSON_IN_STRING : JSON_BROKEN;
    case JSON_IN_HEX:
        return !is_one_of(c, "0123456789abcdefABCDEF") ? JSON_BROKEN : --s->n_hex ? JSON_IN_HEX : JSON_IN_STRING;
    case JSON_IN_WORD: return c != *s->word++ ? JSON_BROKEN : *s->word ? JSON_IN_WORD : JSON_AFTER_VALUE;
    case JSON_BROKEN: return JSON_BROKEN;
    default: return s->place >= JSON_MINUS ? in_number(s, c) : between_tokens(s, s->place, c);
    }
}

bool json_syntax_add(struct json_syntax *s, char c) {
    s->place = next_place(s, c);
    return s->place != JSON_BROKEN;
}

bool json_syntax_whole(const struct json_syntax *s) {
    return !s->depth && (s->place == JSON_AFTER_VALUE || ends_number(s->place));
}

void json_escape(char c, struct buf *out) {
    static const char bytes[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    if (is_one_of(c, bytes)) buf_add(out, (struct str){(char[]){'\\', letters[strchr(bytes, c) - bytes]}, 2});
    else if ((uint8_t)c < ' ') buf_printf(out, "\\u%04x", c);
    else buf_add_byte(out, c);
}
