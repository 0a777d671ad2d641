/* Sampling (sampling.h) as part of MLX's graph, so that only tokens come back to the host. */
#pragma once

#include "backend/mlx/arrays.h"

/* A sequence so far, to draw for its last rows. */
struct Draw {
    const sampling &how;
    const int *earlier; /* the sequence is these `n_earlier` tokens on the host, */
    int n_earlier;
    array recent;          /* and then these, which end with the last row's */
    const uint32_t *masks; /* NULL, or as in a span */
};

using Draws = std::span<const Draw>;

/* Tells whether two draws can share their ops: they differ only in their seeds and their texts. */
bool are_alike(const Draw &a, const Draw &b);

/* Draws for sequences that are alike, which have equally many rows of `logits` [rows, tokens that may be drawn], one
 * after the other. Returns [rows]. */
array draw_tokens(const array &logits, Draws draws, const ComputeMode &mode);

/* Returns the sampled tokens, with SAMPLED_NOT_FINITE for each row of `logits` that has a NaN or an infinity. */
array flag_not_finite(const array &tokens, const array &logits);

/* Returns a `struct candidates` for each row, as uint32. */
array top_candidates(const array &logits);
