/* Which groups are worth comparing, and what differs between two. */
#pragma once

#include "report/groups.h"

struct comparisons {
    struct comparison {
        const struct group *group, *base;
    } * all; /* release with free() */
    int n, room;
};

/* Each batch is set against one request of the same set-up, and each group against the first of another set-up that did
 * the same work, with a model of the same size if there is one. Two groups alone are always compared. */
struct comparisons comparisons_find(const struct report *r);

struct difference {
    const char *key, *value, *base_value; /* NULL is unknown */
    int at, base_at;
};

/* Walks the conditions that differ. Start from {0}. */
bool difference_next(struct comparison c, struct difference *d);
