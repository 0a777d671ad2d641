/* The settings that point each coding agent at a server. They are variables and flags alone, so no file is written. */
#pragma once

#include "base/common.h"

#define AGENT_NAMES "claude|codex|opencode"

/* What an agent must be told. The texts are UTF-8. */
struct target {
    const char *url; /* without /v1 */
    const char *model;
    int context;
};

enum { AGENT_MAX_SETTINGS = 16 };

/* Start from {0}. The texts in `variables` and `args` are owned. */
struct agent {
    const char *key_variable;  /* where it looks for the server's key */
    const char *const *hidden; /* variables that would send it or the user's own key elsewhere; ends with NULL */
    struct {
        const char *name;
        char *value;
    } variables[AGENT_MAX_SETTINGS];
    char *args[AGENT_MAX_SETTINGS]; /* they go before the user's, which therefore win */
    int n_variables, n_args;
};

typedef void agent_setup(struct agent *agent, const struct target *target);

agent_setup *agent_find(const char *name); /* by the name of its program; or NULL */
void agent_free(struct agent *agent);
