/* The statistics of repeated runs. What cannot be known is NaN. */
#pragma once

#include <math.h>

#include "base/common.h"

/* Start from {0}, and release `values` with free(). */
struct sample {
    double *values;
    int n, room;
};

void sample_add(struct sample *s, double value); /* passes over a value that is not finite */

struct summary {
    int n;                   /* 0 if there are no values, or if a tool gave only their mean and SD */
    double median, mean, sd; /* the sample SD */
    double least, most;
    double p95; /* by nearest rank */
    bool p95_is_most;
};

struct summary summarize(const struct sample *s);

struct ratio {
    double value;     /* of the means */
    double low, high; /* a 95% interval: Welch's t on the logarithm of the ratio */
};

struct ratio ratio_of(const struct summary *top, const struct summary *bottom);

struct line {
    double slope, intercept;
};

struct line fit_line(const double *x, const double *y, int n); /* least squares */
