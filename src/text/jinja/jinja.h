/* The Jinja of chat templates, set up as transformers sets it up. docs/templates.md lists what it supports.
 *
 *     source -> lexer.c -> parser.c -> eval.c -> text
 *
 * A compiled template never changes, so threads may share it. Errors start with "NAME:LINE: ". */
#pragma once

#include "base/buf.h"
#include "base/json.h"

enum { JINJA_MAX_SOURCE = 1 << 20 };

struct jinja_variable {
    const char *name;
    const json *value;
};

struct jinja_limits {
    size_t work;   /* about one unit for each byte touched, and a few dozen for each operation */
    size_t memory; /* bytes of values alive at once; the text may take as many again */
};

struct jinja;

struct jinja *jinja_compile(const char *name, struct str source, struct error *err);
void jinja_free(struct jinja *t); /* accepts NULL */

/* Appends to `out`, or leaves it as it was. Of two variables with one name, the later counts. */
bool jinja_render(const struct jinja *t, const struct jinja_variable *variables, int n_variables,
                  struct jinja_limits limits, struct buf *out, struct error *err);
