/* The fields that the dialects read alike. A setting that one API names is understood in all of them. */
#pragma once

#include "server/ask.h"
#include "server/dialects/field.h"

/* stream, and how tokens are drawn. Ranges are left to validate_sampling(), whose names are the same. */
bool read_generation(const struct field *body, struct ask *ask, struct error *err);

/* chat_template_kwargs, enable_thinking, reasoning_effort, reasoning, and the names of the thinking budget. */
bool read_thinking(const struct field *body, struct ask *ask, struct error *err);

bool read_effort(const struct field *object, const char *key, struct ask *ask, struct error *err);
bool read_max_tokens(const struct field *body, const char *key, struct ask *ask, struct error *err);
bool read_stops(const struct field *body, const char *key, struct ask *ask, struct error *err);

/* A format, which may be absent: text, json_object or json_schema. The schema is the member `schema` of the format
 * or, given `within`, of that member of it. */
bool read_format(const struct field *format, const char *within, struct ask *ask, struct error *err);

/* A field that would change the reply is refused, unless it has the value that asks for nothing. */
struct unsupported {
    const char *key;
    const char *harmless; /* as compact JSON, or NULL */
    const char *remedy;
};

bool refuse_unsupported(const struct field *body, const struct unsupported *fields, int n, struct error *err);

/* Checks the name, description and schema of a tool's declaration. */
bool check_tool(const struct field *declaration, const char *schema_key, struct error *err);

/* Appends a tool in OpenAI's shape to ask->tools or ask->deferred, and returns it. The values stay the caller's too.
 * `declaration` is blamed for a name that is taken, or for one tool too many. */
json *add_tool(struct ask *ask, bool deferred, const struct field *declaration, json *name, json *description,
               json *schema, struct error *err);

/* Once the tools are in. With TOOLS_REQUIRED, `name` is a string or NULL for any tool. */
bool choose_tool(struct ask *ask, const struct field *tool_choice, enum tool_choice choice, const json *name,
                 struct error *err);
