/* The grammars that a request's rules ask for. Each refuses a schema that is invalid, that nothing satisfies or that
 * is past the limits of ebnf.h. A keyword that a grammar cannot express only loosens its own value. */
#pragma once

#include "text/grammar.h"
#include "text/tools.h"

/* One call to any of the tools, from just after <tool_call> up to and including `end_token`, which is </tool_call>. */
struct grammar *grammar_of_call(struct grammar_compiler *c, enum call_form form, const json *tools, int end_token,
                                struct error *err);

struct grammar *grammar_of_json(struct grammar_compiler *c, const json *schema, struct error *err);
