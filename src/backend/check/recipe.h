/* The programs under test: embed, a few blocks, select, head, sample. A block's output is several times the size of
 * the embedding, so that a fault cannot hide behind the residual, nor a wrong scale behind the last norm. */
#pragma once

#include "backend/program.h"

#define SCORE_DEVIATION 2.5f /* of attention scores: enough for a few positions to take most of the weight */

enum weights { WEIGHTS_RANDOM, WEIGHTS_STORED, WEIGHTS_STORED_AS_BF16 /* and quantized while loading */ };
enum decay { DECAY_MIXED, DECAY_SLOW, DECAY_FAST };

/* Where values pass 65,504, the largest f16. The weights that read them are as much smaller, so the rest matters too.
 */
enum outliers { OUTLIERS_NONE, OUTLIERS_STREAM, OUTLIERS_FEATURES, OUTLIERS_V };

/* A field left at 0 takes the value in brackets. */
struct recipe {
    const char *blocks;   /* a letter each: Attention, Deltanet, Feed-forward, and S where select is not last */
    int hidden;           /* [128] */
    int features;         /* of a feed-forward block [128] */
    int vocabulary;       /* [131] */
    int padding;          /* columns after the vocabulary, with the highest logits of all */
    float epsilon;        /* [1e-5] */
    struct layout layout; /* [bf16] */
    enum weights weights;
    enum outliers outliers;
    bool tied;  /* the head is the embedding table */
    bool bias;  /* on the head, and on q, k and v */
    bool parts; /* the head has four, of odd sizes */
    bool ties;  /* the logits take a few exact values, NaN among them */
    bool split; /* a mixer's projections come from two linears */
    struct {
        int heads, kv_heads, head_dim, rope_pairs;
        bool gated, norms;
    } attention;
    struct {
        int key_heads, value_heads, key_dim, value_dim;
        enum decay decay;
    } deltanet;
};

struct program recipe_build(const struct recipe *recipe); /* release with program_free() */
