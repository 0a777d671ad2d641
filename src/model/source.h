/* Where a model's numbers come from: a checkpoint, or random values. Callers use Hugging Face's names and shapes,
 * counted from the language model: "layers.0.mlp.up_proj", "norm.weight", "lm_head". Every way in which a checkpoint
 * may differ from that is dealt with here. */
#pragma once

#include "model/config.h"
#include "model/model.h"
#include "weights/checkpoint.h"
#include "weights/tally.h"

enum vector_kind {
    VECTOR_BIAS,
    VECTOR_NORM,
    VECTOR_CENTERED_NORM, /* stored as w; comes back as 1 + w */
    VECTOR_DECAY,         /* stored as A_log; comes back as -exp(A_log) */
    VECTOR_CONVOLUTION,   /* [n / CONV_TAPS, 1, CONV_TAPS] */
};

struct source {
    struct checkpoint *checkpoint; /* borrowed; NULL for random values */
    struct layout quant; /* for float and random matrices whose width allows it; without a group they stay floats */
    const char *trunk, *head; /* what the checkpoint puts before names: all others, and lm_head */
    bool from_mlx;            /* centered norms already hold 1 + w, and convolutions are [channels, taps, 1] */
    uint64_t seeds;           /* handed out so far */
    struct tally tally;       /* of the matrices handed out */
};

struct source source_of(struct checkpoint *checkpoint, const struct config *c, const struct model_options *options);

bool source_matrix(struct source *s, const char *module, int rows, int cols, struct matrix *out, struct error *err);
bool source_vector(struct source *s, enum vector_kind kind, const char *name, int n, float *out, struct error *err);

/* Fails if the layers hold a tensor that nobody asked for. Vision towers and MTP heads lie outside them. */
bool source_check_all_used(const struct source *s, struct error *err);
