/* The tools that a reply may call, and how a model writes a call. The reply parser and the grammar share this. */
#pragma once

#include "base/json.h"

enum call_form {
    CALLS_NONE, /* the template knows no tools, or the tokenizer has no <tool_call> token */
    CALLS_XML,  /* Qwen3.5 on:
                   <tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call> */
    CALLS_JSON, /* Qwen2.5 and 3: <tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call> */
};

enum tool_choice { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED };

/* What a request asks of its reply's shape. Zero asks nothing. Nothing is owned. */
struct reply_rules {
    enum call_form form;
    json *tools; /* those that may be called: [{type: "function", function: {name, parameters}}], or NULL */
    enum tool_choice choice;
    bool single_call; /* the reply ends after its first call */
    json *schema;     /* NULL, or what the text after the reasoning must be; {"type": "object"} for any object */
};
