#include "text/calls/scanner.h"

#include <stdlib.h>

#include "text/calls/arguments.h"

#define TAG STR("<tool_call>")

/* What stands around the arguments. In these patterns a space is any white space, or none, and * is the name. */
struct frame {
    const char *head, *tail;
    const char *bare; /* a whole call without arguments */
};

static const struct frame xml_frame = {" <tool_call> <function=*> <parameter=", " </tool_call>",
                                       " <tool_call> <function=*> </function> </tool_call>"};
static const struct frame json_frame = {" <tool_call> { \"name\" : \"*\" , \"arguments\" : {", " } </tool_call>",
                                        " <tool_call> { \"name\" : \"*\" } </tool_call>"};

struct scanner {
    const struct reply_rules *rules;
    const struct frame *frame;
    reply_sink *sink;
    void *context;

    enum { OUTSIDE, IN_ARGUMENTS, IN_TAIL } place;
    struct frame rest; /* what each pattern still expects, or NULL if it has failed */
    struct buf held;   /* what they have matched */
    struct buf name;
    struct xml_arguments xml;
    struct json_arguments json;

    bool after_call; /* no text has come since one ended */
    size_t unsettled;
    struct buf out; /* text if OUTSIDE, else arguments: gathered so that a token makes one event */
};

struct scanner *scanner_create(const struct reply_rules *rules, reply_sink *sink, void *context) {
    const struct frame *frame = rules->form == CALLS_JSON ? &json_frame : &xml_frame;
    struct scanner *s = allocate(1, sizeof *s);
    *s = (struct scanner){.rules = rules, .frame = frame, .sink = sink, .context = context, .rest = *frame};
    s->held.cap = s->name.cap = s->out.cap = SIZE_MAX; /* the context bounds them */
    return s;
}

void scanner_free(struct scanner *s) {
    if (!s) return;
    xml_arguments_free(&s->xml);
    json_arguments_free(&s->json);
    buf_free(&s->held);
    buf_free(&s->name);
    buf_free(&s->out);
    free(s);
}

/* What a pattern expects after one more byte, or NULL. */
static const char *step(const char *rest, char c) {
    if (!rest || (*rest == ' ' && ascii_is_space(c))) return rest;
    if (*rest == ' ') rest++;
    if (*rest == '*' && c != rest[1]) return c == '<' || c == '\n' ? NULL : rest;
    if (*rest == '*') rest++;
    return *rest == c ? rest + 1 : NULL;
}

static bool is_matched(const char *rest) {
    return rest && !*rest;
}

static void flush(struct scanner *s) {
    if (s->out.n) s->sink(s->context, s->place == OUTSIDE ? REPLY_TEXT : REPLY_ARGUMENTS, buf_str(&s->out));
    buf_cut(&s->out, 0);
}

/* The first n held bytes are text. */
static void settle(struct scanner *s, size_t n) {
    struct str text = str_slice(buf_str(&s->held), 0, n);
    if (s->after_call) text = str_trim_start(text);
    buf_add(&s->out, text);
    buf_drop(&s->held, n);
    if (!text.n) return;
    s->after_call = false;
    s->unsettled = s->held.n;
}

/* What is held is text, but for an end that may lead to a call. No pattern takes a second tag, so none is missed. */
static void start_over(struct scanner *s) {
    struct str held = buf_str(&s->held);
    size_t of_tag = TAG.n - 1;
    while (!str_ends(held, str_slice(TAG, 0, of_tag))) of_tag--;
    settle(s, str_trim_end(str_slice(held, 0, held.n - of_tag)).n);
    size_t matched = of_tag ? 1 + of_tag : 0;
    s->rest = (struct frame){s->frame->head + matched, s->frame->tail, s->frame->bare + matched};
    buf_cut(&s->name, 0);
}

static const json *find_function(const struct reply_rules *rules, struct str name) {
    for (int i = 0; name.n && i < json_count(rules->tools); i++) {
        const json *function = json_get(json_at(rules->tools, i), "function");
        if (str_equal(json_str(json_get(function, "name")), name)) return function;
    }
    return NULL;
}

static void begin_call(struct scanner *s) {
    flush(s);
    s->sink(s->context, REPLY_CALL, buf_str(&s->name));
    s->place = IN_ARGUMENTS;
    buf_cut(&s->held, 0);
    buf_add_byte(&s->out, '{');
}

static void end_call(struct scanner *s) {
    buf_add_byte(&s->out, '}');
    flush(s);
    s->sink(s->context, REPLY_CALL_END, STR(""));
    s->place = OUTSIDE;
    s->after_call = true;
    start_over(s);
}

static void add_outside(struct scanner *s, char c) {
    const char *before = s->rest.head;
    s->rest.head = step(before, c);
    s->rest.bare = step(s->rest.bare, c);
    buf_add_byte(&s->held, c);
    if (before && *before == '*' && s->rest.head == before) buf_add_byte(&s->name, c);
    bool matched = is_matched(s->rest.head) || is_matched(s->rest.bare);
    if (!matched && (s->rest.head || s->rest.bare)) return;

    const json *function = matched ? find_function(s->rules, buf_str(&s->name)) : NULL;
    if (!function) {
        start_over(s);
        return;
    }
    begin_call(s);
    if (is_matched(s->rest.bare)) end_call(s);
    else if (s->frame == &json_frame) json_arguments_begin(&s->json);
    else xml_arguments_begin(&s->xml, json_get(function, "parameters"), &s->out);
}

static void add_to_arguments(struct scanner *s, char c) {
    if (s->frame == &json_frame ? json_arguments_add(&s->json, c, &s->out) : xml_arguments_add(&s->xml, c, &s->out))
        s->place = IN_TAIL;
}

/* The arguments are whole, so a wrong tail does not undo the call: it is text. */
static void add_to_tail(struct scanner *s, char c) {
    s->rest.tail = step(s->rest.tail, c);
    buf_add_byte(&s->held, c);
    if (is_matched(s->rest.tail)) buf_cut(&s->held, 0);
    if (!s->rest.tail || !*s->rest.tail) end_call(s);
}

void scanner_add(struct scanner *s, struct str characters) {
    for (size_t i = 0; i < characters.n; i++) {
        s->unsettled++;
        if (s->place == OUTSIDE) add_outside(s, characters.p[i]);
        else if (s->place == IN_ARGUMENTS) add_to_arguments(s, characters.p[i]);
        else add_to_tail(s, characters.p[i]);
    }
    flush(s);
}

size_t scanner_unsettled(const struct scanner *s) {
    return s->unsettled;
}

bool scanner_end(struct scanner *s, bool whole) {
    if (s->place == IN_TAIL && whole) {
        buf_cut(&s->held, 0);
        end_call(s);
    }
    if (s->place == OUTSIDE) settle(s, s->held.n);
    if (s->place == IN_ARGUMENTS && s->frame == &json_frame) json_arguments_cut(&s->json, &s->out);
    if (s->place == IN_ARGUMENTS && s->frame == &xml_frame) xml_arguments_cut(&s->xml, &s->out);
    flush(s);
    return s->place == OUTSIDE && s->after_call;
}
