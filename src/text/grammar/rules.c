#include "text/grammar/rules.h"

struct grammar *grammar_of_call(struct grammar_compiler *c, enum call_form form, const json *tools, int end_token,
                                struct error *err) {
    return grammar_compile(c, STR(""), err);
}

struct grammar *grammar_of_json(struct grammar_compiler *c, const json *schema, struct error *err) {
    return grammar_compile(c, STR(""), err);
}
