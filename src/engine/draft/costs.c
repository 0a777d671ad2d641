#include "engine/draft/costs.h"

#include <stdlib.h>

#include "base/common.h"

enum {
    TABLES = 9,    /* for 1, 2-3, 4-7 and so on up to COSTS_MAX_ROWS sequences */
    SAMPLES = 2,   /* make a size known. The least counts, since a first run may build a graph or fault pages in */
    MEMORY = 1024, /* steps, after which a size that has not run is unknown again */
};

static const double DOUBLING = 0.25; /* the guess at what twice the rows add to a cost, until more is seen */
static const double RATE = 0.25;     /* of a step's error that is learned */
static const double HICCUP = 1.25;   /* a step that is slower than expected counts as at most this much slower */

struct cell {
    double cost;
    int samples;
    int64_t last_step;
};

/* A step takes pace * cost seconds. */
struct table {
    double pace;
    int64_t n_steps;
    struct cell cells[COSTS_MAX_ROWS + 1]; /* by rows */
};

struct costs {
    struct table tables[TABLES];
};

struct costs *costs_create(void) {
    struct costs *c = allocate(1, sizeof *c);
    for (int i = 0; i < TABLES; i++) c->tables[i].pace = 1;
    return c;
}

void costs_free(struct costs *c) {
    free(c);
}

static int table_of(int n_spans) {
    int i = 0;
    while (n_spans >> (i + 1)) i++;
    return i;
}

static bool is_fresh(const struct table *t, int rows) {
    return t->n_steps - t->cells[rows].last_step < MEMORY;
}

static bool is_known(const struct table *t, int rows) {
    return t->cells[rows].samples >= SAMPLES && is_fresh(t, rows);
}

/* Draws straight lines through the known sizes, and on to `max_rows`. Returns false if none is `n_spans` or below. */
static bool draw_curve(const struct table *t, int n_spans, int max_rows, double *cost) {
    int first = n_spans;
    while (first && !is_known(t, first)) first--;
    if (!first) return false;
    int last = first;
    cost[first] = t->cells[first].cost;
    for (int next = first + 1; next <= COSTS_MAX_ROWS; next++) {
        if (!is_known(t, next)) continue;
        double slope = (t->cells[next].cost - cost[last]) / (next - last);
        for (; last < next; last++) cost[last + 1] = cost[last] + slope;
    }
    for (int rows = last - 1; rows >= first; rows--) cost[rows] = MIN(cost[rows], cost[rows + 1]);
    double slope = MAX(DOUBLING * cost[last] / last, (cost[last] - cost[first]) / MAX(last - first, 1));
    for (; last < max_rows; last++) cost[last + 1] = cost[last] + slope;
    return true;
}

bool costs_estimate(const struct costs *c, int n_spans, int max_rows, double *cost) {
    double curve[COSTS_MAX_ROWS + 1];
    if (!draw_curve(&c->tables[table_of(n_spans)], n_spans, max_rows, curve)) return false;
    for (int rows = n_spans; rows <= max_rows; rows++) cost[rows] = curve[rows] / curve[n_spans];
    return true;
}

/* While one size runs, a change in its time is the pace. Only a step of another size than the last tells how the two
 * compare. */
void costs_learn(struct costs *c, int n_spans, int rows, double drafting, double seconds) {
    struct table *t = &c->tables[table_of(n_spans)];
    struct cell *cell = &t->cells[rows];
    double cost = seconds / t->pace, curve[COSTS_MAX_ROWS + 1];
    if (drafting && draw_curve(t, n_spans, rows, curve)) cost /= 1 + drafting * curve[n_spans] / curve[rows];
    if (!is_fresh(t, rows)) cell->samples = 0;
    if (cell->samples < SAMPLES) {
        cell->cost = cell->samples++ ? MIN(cell->cost, cost) : cost;
    } else {
        double change = 1 + RATE * (MIN(cost / cell->cost, HICCUP) - 1);
        t->pace *= change;
        if (cell->last_step < t->n_steps) cell->cost *= change;
    }
    cell->last_step = ++t->n_steps;
}
