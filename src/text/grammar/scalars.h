/* The parts of a schema that hold no other schema. Each call adds alternatives to a body, or none if no value fits.
 * A `bare` value is the whole of an XML parameter: a string has no quotes, and Python's spellings count too. */
#pragma once

#include "text/grammar/ebnf.h"

/* Whether the schema sets such a bound, as a number. */
bool scalar_bound(const json *schema, const char *key, double *out);

void scalar_constant(struct ebnf *e, struct buf *body, const json *value, bool bare);
void scalar_string(struct ebnf *e, struct buf *body, const json *schema, bool bare);
void scalar_integer(struct ebnf *e, struct buf *body, const json *schema);
void scalar_number(struct buf *body, const json *schema);
void scalar_boolean(struct buf *body, bool bare);
