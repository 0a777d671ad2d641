/* The filters, tests, methods and global functions, and the look-ups that may end in a method. */
#pragma once

#include "text/jinja/value.h"

enum { MAX_PARAMETERS = 4 };

struct arguments {
    struct list positional;
    struct dict named;
};

struct call {
    struct value self;                /* what is filtered or tested, or whose method it is */
    struct value arg[MAX_PARAMETERS]; /* in the order of the parameters; none where not given */
    bool given[MAX_PARAMETERS];
    struct arguments all; /* as they came */
    int variant;
};

/* A table of these ends with one that has no name. */
struct builtin {
    const char *name;
    struct value (*function)(struct run *r, const struct call *c);
    int variant; /* tells apart those that share a function */
    int n_required;
    const char *parameters[MAX_PARAMETERS]; /* {"*"} takes anything, and leaves it in `all` */
};

extern const struct builtin string_methods[], string_filters[];              /* strings.c */
extern const struct builtin value_filters[], list_methods[], dict_methods[]; /* filters.c */

/* NULL if there is none. */
const struct builtin *find_filter(struct run *r, struct str name);
const struct builtin *find_test(struct run *r, struct str name);
const struct builtin *find_global(struct run *r, struct str name);

struct value builtin_call(struct run *r, const struct builtin *b, struct value self, struct arguments args);

/* v.name prefers a method to a key, and v[key] a key to a method. What is missing is undefined. */
struct value value_attribute(struct run *r, struct value v, struct str name);
struct value value_item(struct run *r, struct value v, struct value key);

struct value loop_attribute(struct run *r, struct loop *loop, struct str name); /* eval.c */
