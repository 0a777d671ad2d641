/* Writes the text of a grammar, in xgrammar's EBNF, and keeps count of what compiling it will cost.
 *
 * A rule is a number above 0, written "r%d"; 0 stands for one that nothing matches. A body is a buffer of
 * alternatives. Every grammar also has JSON's own rules by name: see ebnf.c. */
#pragma once

#include "base/buf.h"
#include "base/json.h"

enum {
    EBNF_MAX_BYTES = 1 << 20,
    EBNF_MAX_SPELLED = 32 << 10, /* bytes of names and enum values: each is a state with a mask of its own */
};

struct ebnf {
    struct buf text;
    int n_rules;
    size_t spelled;
    int passes; /* over the whole vocabulary, that patterns and lengths have been granted */
};

#define EBNF_BODY ((struct buf){.cap = EBNF_MAX_BYTES})

struct ebnf ebnf_create(void);
void ebnf_free(struct ebnf *e);
bool ebnf_check_size(const struct ebnf *e, struct error *err);

void ebnf_or(struct buf *body);                                            /* starts an alternative */
void ebnf_quote(struct buf *body, struct str bytes);                       /* appends them in quotes */
void ebnf_spell(struct ebnf *e, struct buf *body, struct str bytes);       /* the same, as a literal to be matched */
void ebnf_spell_json(struct ebnf *e, struct buf *body, struct str string); /* a literal of it as a JSON string */

/* Both free the body. An empty one makes no rule, and gives 0. */
int ebnf_define(struct ebnf *e, int rule, struct buf *body); /* for a number taken earlier from ++n_rules */
int ebnf_add(struct ebnf *e, struct buf *body);

/* Rules of which each may come once, in any order. */
struct members {
    int *rules; /* the required ones first */
    int n, n_required;
    bool last_repeats; /* it stands for any key */
};

/* A rule for one or more of them with `separator` between, all the required ones among them. Remembering k members
 * takes 2^k rules, so past a few the optional ones may repeat, and then the required ones must keep their order. */
int ebnf_members(struct ebnf *e, struct members members, const char *separator);
