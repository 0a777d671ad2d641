/* Matrices as MLX's arrays, in the layouts of weights/mlx_layout.h. */
#pragma once

#include "backend/mlx/staging.h"

/* Matrices whose rows follow one another. Each is given for every expert, or once: [parts][experts]. */
using Parts = std::vector<std::vector<const matrix *>>;

class Weights {
  public:
    Weights(const Parts &parts, const ComputeMode &mode, int threads, Staging &staging);
    static size_t bytes(const Parts &parts, const ComputeMode &mode);
    static size_t requantized_bytes(const Parts &parts, const ComputeMode &mode); /* the part of bytes() that is */

    /* Multiplies x [..., cols] by the matrix, and returns [..., rows]. */
    array times(const array &x) const;

    /* Multiplies rows of x [..., 1, cols] by `experts`. `rows` has that one's shape, and says which row each takes.
     * Without it, there is a row for each, and they are sorted. */
    array times(const array &x, const array &experts, const std::optional<array> &rows) const;

    /* Tells whether MLX would read an expert once for all its uses, if so many came sorted. */
    bool gains_from_sorting(int uses) const;

    /* These two are for a single matrix. The first dequantizes some rows, and the second returns the matrix cut
     * short. */
    array look_up(const array &rows, mx::Dtype type) const;
    Weights first_rows(int n) const;

  private:
    /* Parts of one layout, which share a matmul. */
    struct Block {
        layout form;
        array data; /* [rows, cols] floats or [rows, cols * bits / 32] words, after an axis of experts if it has any */
        std::optional<array> scales, biases;
        std::optional<array> row_scales; /* [rows], after that axis: NVFP4's scales for whole tensors */
    };
    std::vector<Block> blocks;

    static Block load(const Parts &parts, const ComputeMode &mode, int threads, Staging &staging);
};
