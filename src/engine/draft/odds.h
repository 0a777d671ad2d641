/* How often something has lately come true. Start from {0}. */
#pragma once

enum {
    ODDS_MEMORY = 64, /* a count has faded to 1/e after this many more */
    ODDS_PRIOR = 4,   /* the tries that a prior counts as */
};

struct odds {
    float hits, tries;
};

/* Each count fades the ones before it, so counts of no tries take the chance back to its prior. */
static inline void odds_count(struct odds *o, int hits, int tries) {
    o->hits += (float)hits - o->hits / ODDS_MEMORY;
    o->tries += (float)tries - o->tries / ODDS_MEMORY;
}

static inline float odds_chance(struct odds o, float prior) {
    return (o.hits + ODDS_PRIOR * prior) / (o.tries + ODDS_PRIOR);
}
