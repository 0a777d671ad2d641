#include "text/calls/types.h"

/* Throughout, 0 means that a schema says nothing. */

enum { MAX_VISITS = 1000 }; /* references can loop, or double at every level */

struct walk {
    const json *root;
    int visits;
};

static int both(int a, int b) {
    return a && b ? a & b : a | b;
}

static int types_named(const json *name) {
    static const struct {
        const char *name;
        int types;
    } known[] = {{"string", TYPE_STRING},   {"integer", TYPE_INTEGER}, {"number", TYPE_INTEGER | TYPE_FRACTION},
                 {"boolean", TYPE_BOOLEAN}, {"null", TYPE_NULL},       {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (int i = 0; i < COUNT(known); i++)
        if (json_equals(name, known[i].name)) return known[i].types;
    return 0;
}

static int types_like(const json *value) {
    static const int types[] = {[json_type_null] = TYPE_NULL,     [json_type_boolean] = TYPE_BOOLEAN,
                                [json_type_int] = TYPE_INTEGER,   [json_type_double] = TYPE_INTEGER | TYPE_FRACTION,
                                [json_type_object] = TYPE_OBJECT, [json_type_array] = TYPE_ARRAY,
                                [json_type_string] = TYPE_STRING};
    return types[json_object_get_type(value)];
}

static int any_in(const json *list, int (*types_of)(const json *)) {
    int types = 0;
    for (int i = 0; i < MIN(json_count(list), MAX_VISITS); i++) types |= types_of(json_at(list, i));
    return types;
}

static int own_types(const json *schema) {
    json *type = json_get(schema, "type"), *constant;
    if (json_object_object_get_ex(schema, "const", &constant)) return types_like(constant);
    return both(types_named(type) | any_in(type, types_named), any_in(json_get(schema, "enum"), types_like));
}

static const json *member_schema(const json *schema, const char *key) {
    const json *declared = json_get(json_get(schema, "properties"), key);
    return declared ? declared : json_get(schema, "additionalProperties");
}

/* Of the member `key` of what the schema describes or, with no key, of that itself. */
static int visit(struct walk *w, const json *schema, const char *key) {
    if (++w->visits > MAX_VISITS || !json_object_is_type(schema, json_type_object)) return 0;
    int types = key ? visit(w, member_schema(schema, key), NULL) : own_types(schema);

    struct str reference = json_str(json_get(schema, "$ref"));
    json *target;
    if (str_starts(reference, STR("#")) && !json_pointer_get((json *)w->root, reference.p + 1, &target))
        types = both(types, visit(w, target, key));

    const json *all = json_get(schema, "allOf"), *any = json_get(schema, json_get(schema, "anyOf") ? "anyOf" : "oneOf");
    int either = 0;
    for (int i = 0; i < json_count(all) && w->visits < MAX_VISITS; i++)
        types = both(types, visit(w, json_at(all, i), key));
    for (int i = 0; i < json_count(any) && w->visits < MAX_VISITS; i++) either |= visit(w, json_at(any, i), key);
    return both(types, either);
}

int parameter_types(const json *parameters, const char *key) {
    int types = visit(&(struct walk){.root = parameters}, parameters, key);
    return types ? types : TYPE_ANY;
}
