#include "text/calls/arguments.h"
#include "text/calls/types.h"

#define BEFORE_PARAMETER STR("\n</parameter>\n<parameter=")
#define BEFORE_END STR("\n</parameter>\n</function>")

static void begin_key(struct xml_arguments *a, struct buf *out) {
    a->place = XML_KEY;
    buf_cut(&a->text, 0);
    buf_add_byte(out, '"');
}

void xml_arguments_begin(struct xml_arguments *a, const json *parameters, struct buf *out) {
    a->parameters = parameters;
    a->text.cap = a->ending.cap = SIZE_MAX;
    begin_key(a, out);
}

static void add_to_key(struct xml_arguments *a, char c, struct buf *out) {
    if (c != '>') {
        buf_add_byte(&a->text, c);
        json_escape(c, out);
        return;
    }
    buf_add(out, STR("\":"));
    a->place = XML_AFTER_KEY;
    a->types = parameter_types(a->parameters, buf_str(&a->text).p);
    a->syntax = (struct json_syntax){.max_depth = ARGUMENTS_MAX_DEPTH};
    buf_cut(&a->text, 0);
}

static void begin_string(struct xml_arguments *a, struct buf *out) {
    a->place = XML_STRING;
    buf_add_byte(out, '"');
    for (size_t i = 0; i < a->text.n; i++) json_escape(a->text.p[i], out);
}

/* The types, other than a string, of JSON that starts with this byte. */
static int types_starting(char c) {
    if (c == '-' || (c >= '0' && c <= '9')) return TYPE_INTEGER | TYPE_FRACTION;
    if (c == 't' || c == 'f') return TYPE_BOOLEAN;
    return c == 'n' ? TYPE_NULL : c == '[' ? TYPE_ARRAY : c == '{' ? TYPE_OBJECT : 0;
}

/* Qwen3.5's template shows it Python's words. */
static struct str from_python(struct str word) {
    if (str_equal(word, STR("True"))) return STR("true");
    if (str_equal(word, STR("False"))) return STR("false");
    return str_equal(word, STR("None")) ? STR("null") : STR("");
}

/* The whole value as JSON, or empty if it stays a string. Where a string is allowed, no white space may be lost. */
static struct str converted(const struct xml_arguments *a) {
    struct str value = str_trim_end(str_trim_start(buf_str(&a->text)));
    if (value.n < a->text.n && a->types & TYPE_STRING) return STR("");
    if (!json_syntax_whole(&a->syntax)) value = from_python(value);
    int types = value.n ? types_starting(value.p[0]) : 0;
    if (types & TYPE_INTEGER && strpbrk(value.p, ".eE")) types = TYPE_FRACTION;
    return types & a->types ? value : STR("");
}

/* A string streams from the first byte that rules out every other type. */
static bool may_convert(const struct xml_arguments *a) {
    if (a->types == TYPE_STRING) return false;
    if (!(a->types & TYPE_STRING) || a->text.n <= STR("False").n) return true;
    return a->syntax.place != JSON_BROKEN && types_starting(a->text.p[0]) & a->types;
}

static void add_to_value(struct xml_arguments *a, char c, struct buf *out) {
    if (a->place == XML_STRING) {
        json_escape(c, out);
        return;
    }
    buf_add_byte(&a->text, c);
    json_syntax_add(&a->syntax, c);
    if (!may_convert(a)) begin_string(a, out);
}

static void end_value(struct xml_arguments *a, struct buf *out) {
    if (a->place == XML_UNDECIDED) {
        struct str value = converted(a);
        if (value.n) buf_add(out, value);
        else begin_string(a, out);
    }
    if (a->place == XML_STRING) buf_add_byte(out, '"');
}

bool xml_arguments_add(struct xml_arguments *a, char c, struct buf *out) {
    if (a->place == XML_KEY) {
        add_to_key(a, c, out);
        return false;
    }
    if (a->place == XML_AFTER_KEY) {
        a->place = XML_UNDECIDED;
        if (c == '\n') return false;
    }
    buf_add_byte(&a->ending, c);
    while (!str_starts(BEFORE_PARAMETER, buf_str(&a->ending)) && !str_starts(BEFORE_END, buf_str(&a->ending))) {
        add_to_value(a, a->ending.p[0], out);
        buf_drop(&a->ending, 1);
    }
    bool last = str_equal(buf_str(&a->ending), BEFORE_END);
    if (!last && !str_equal(buf_str(&a->ending), BEFORE_PARAMETER)) return false;
    buf_cut(&a->ending, 0);
    end_value(a, out);
    if (last) return true;
    buf_add_byte(out, ',');
    begin_key(a, out);
    return false;
}

void xml_arguments_cut(struct xml_arguments *a, struct buf *out) {
    for (size_t i = 0; i < a->ending.n; i++) add_to_value(a, a->ending.p[i], out);
    if (a->place == XML_UNDECIDED) begin_string(a, out);
}

void xml_arguments_free(struct xml_arguments *a) {
    buf_free(&a->text);
    buf_free(&a->ending);
}
