#include "text/calls/arguments.h"

void json_arguments_begin(struct json_arguments *a) {
    a->syntax = (struct json_syntax){.max_depth = ARGUMENTS_MAX_DEPTH};
    json_syntax_add(&a->syntax, '{');
    a->passed = JSON_OPENED;
    a->held.cap = SIZE_MAX;
}

static void pass_on(struct json_arguments *a, struct buf *out) {
    buf_add(out, buf_str(&a->held));
    buf_cut(&a->held, 0);
    a->passed = a->syntax.place;
}

/* Closes all but the outermost object, and opens a string there. */
static void give_up(struct json_arguments *a, struct buf *out) {
    if (a->passed == JSON_IN_STRING) buf_add_byte(out, '"');
    for (int i = a->syntax.depth - 1; i > 0; i--) buf_add_byte(out, a->syntax.closers[i]);
    if (a->syntax.depth > 1 || a->passed != JSON_OPENED) buf_add_byte(out, ',');
    buf_add(out, STR("\"unparsed\":\""));
    for (size_t i = 0; i < a->held.n; i++) json_escape(a->held.p[i], out);
    buf_cut(&a->held, 0);
}

bool json_arguments_add(struct json_arguments *a, char c, struct buf *out) {
    struct json_syntax *s = &a->syntax;
    if (s->place == JSON_BROKEN) {
        json_escape(c, out);
        return false;
    }
    if (s->place == JSON_IN_STRING && (uint8_t)c < ' ') json_escape(c, &a->held); /* a bare newline has one meaning */
    else if (json_syntax_add(s, c) && !s->depth) {
        pass_on(a, out);
        return true;
    } else buf_add_byte(&a->held, c);

    if (s->place == JSON_BROKEN) give_up(a, out);
    if (s->place == JSON_OPENED || s->place == JSON_AFTER_VALUE || (s->place == JSON_IN_STRING && !s->in_key))
        pass_on(a, out);
    return false;
}

void json_arguments_cut(struct json_arguments *a, struct buf *out) {
    pass_on(a, out);
}

void json_arguments_free(struct json_arguments *a) {
    buf_free(&a->held);
}
