/* Models by size on each machine, and the fit of a decode step's time to the bytes that it reads:
 *
 *     seconds a token = bytes a token / effective bandwidth + fixed cost
 *
 * It takes single requests at no depth and without accepted drafts. A mixture of experts is shown but not fitted, since
 * its scattered reads and its many small products follow another line. NaN is unknown. */
#pragma once

#include "report/groups.h"

struct rung {
    const struct group *group; /* NULL for a size that was not run, and is only predicted */
    struct label size;         /* or the model's name, if that has none */
    double bytes;
    bool sparse;
    double prefill, decode;             /* tokens a second */
    double prefill_ratio, decode_ratio; /* to the base machine's */
    double predicted;                   /* decode, by the fit */
    double residual;                    /* seconds a token, measured less predicted */
};

/* A machine with its engine's settings and a workload. */
struct ladder_machine {
    const struct group *first;
    char *name;
    char *title;                       /* the name, with the workload if the ladder has several */
    const struct ladder_machine *base; /* the ladder's, under this workload if it ran that too */
    struct rung *rungs;                /* those that were run come first, and all are in order of size */
    int n_rungs, room, n_fitted;
    double bandwidth, fixed_seconds; /* the fit */
    double nominal, measured;        /* bytes a second: the maker's figure, and a read test's */
    double nominal_ratio, measured_ratio;
};

struct ladder {
    struct ladder_machine *machines;
    int n_machines, room;
    const struct ladder_machine *base; /* NULL if there are no machines */
};

/* `base` is a label or a machine's name, or NULL for the slowest. Free the ladder even after a failure. */
bool ladder_build(const struct report *r, const char *base, struct ladder *out, struct error *err);
void ladder_free(struct ladder *ladder);
