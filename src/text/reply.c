#include "text/reply.h"

#include <stdlib.h>

#include "text/utf8.h"

#define THINK STR("<think>")
#define THINK_END STR("</think>")

struct reply {
    const struct tokenizer *tokenizer;
    reply_sink *sink;
    void *context;
    enum reply_part part;
    struct reply_tally tally;
    bool may_open;  /* the next token is the first, and the tags count */
    bool after_tag; /* nothing but padding has come since a tag */
    struct utf8_stream characters;
    struct buf pending; /* between tokens, only the white space that ends the reasoning so far */
};

static bool is_space(char c) {
    return c == ' ' || (c >= '\t' && c <= '\r');
}

/* Text may open with an indented line, so it loses only newlines. */
static bool is_padding(enum reply_part part, char c) {
    return part == REPLY_TEXT ? c == '\n' : is_space(c);
}

bool reply_starts_in_reasoning(struct str prompt) {
    while (prompt.n && is_space(prompt.p[prompt.n - 1])) prompt.n--;
    return str_ends(prompt, THINK);
}

struct reply *reply_open(const struct reply_setup *setup) {
    const struct tokenizer *t = setup->tokenizer;
    bool has_tags = !setup->raw && tokenizer_find(t, THINK_END) >= 0;
    bool reasoning = has_tags && reply_starts_in_reasoning(setup->prompt);
    struct reply *r = allocate(1, sizeof *r);
    *r = (struct reply){.tokenizer = t,
                        .sink = setup->sink,
                        .context = setup->context,
                        .part = reasoning ? REPLY_REASONING : REPLY_TEXT,
                        .may_open = has_tags,
                        .after_tag = reasoning,
                        .pending = {.cap = SIZE_MAX}}; /* the context bounds it */
    return r;
}

/* Hands over the first n pending bytes. */
static void hand_over(struct reply *r, size_t n) {
    if (!n) return;
    r->sink(r->context, r->part, (struct str){r->pending.p, n});
    memmove(r->pending.p, r->pending.p + n, r->pending.n - n);
    buf_cut(&r->pending, r->pending.n - n);
}

static void add_bytes(struct reply *r, struct str bytes) {
    while (r->after_tag && bytes.n && is_padding(r->part, bytes.p[0])) bytes = str_slice(bytes, 1, bytes.n);
    if (bytes.n) r->after_tag = false;
    size_t held = r->pending.n;
    utf8_stream_add(&r->characters, bytes, &r->pending);
    size_t ready = r->pending.n;
    while (r->part == REPLY_REASONING && ready > held && is_space(r->pending.p[ready - 1])) ready--;
    if (ready > held) hand_over(r, ready);
}

static void pass_tag(struct reply *r, enum reply_part next) {
    if (!r->characters.n) buf_cut(&r->pending, 0); /* held white space goes if it touches the tag */
    utf8_stream_end(&r->characters, &r->pending);
    hand_over(r, r->pending.n);
    r->part = next;
    r->after_tag = true;
}

bool reply_add(struct reply *r, int token) {
    struct str piece = tokenizer_piece(r->tokenizer, token);
    r->tally.n_reasoning += r->part == REPLY_REASONING;
    if (r->may_open && str_equal(piece, THINK)) pass_tag(r, REPLY_REASONING);
    else if (r->part == REPLY_REASONING && str_equal(piece, THINK_END)) pass_tag(r, REPLY_TEXT);
    else if (!tokenizer_is_special(r->tokenizer, token)) add_bytes(r, piece);
    r->may_open = false;
    return true;
}

void reply_end(struct reply *r, bool whole) {
    utf8_stream_end(&r->characters, &r->pending);
    hand_over(r, r->pending.n);
}

struct reply_tally reply_tally(const struct reply *r) {
    return r->tally;
}

void reply_free(struct reply *r) {
    if (!r) return;
    buf_free(&r->pending);
    free(r);
}
