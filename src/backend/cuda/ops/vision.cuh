/* The kernels of a vision tower, whose rows are the patches of one image. */
#pragma once

#include "backend/cuda/pass.cuh"

struct Image {
    const uint8_t *pixels; /* RGB, row by row */
    const int3 *places;    /* by patch: y is its row, and z its column */
    int rows, cols;        /* of patches */
};

/* Starts the stream with `grid`, a square of position embeddings, interpolated over the image. */
void embed_positions(const Gpu &gpu, const Image &image, Rows<float> grid, int grid_side, int width,
                     Rows<float> stream);

void cut_patches(const Gpu &gpu, const Image &image, const patches_op &op, Operand out);

/* LayerNorm of the stream. Each row of `out` takes `merges` results side by side. */
struct VisionNorm {
    static constexpr int MAX_WIDTH = 4096;

    Rows<float> stream;
    const float *weight, *bias;
    int width; /* a multiple of 4 */
    float epsilon;
    int merges;
    Operand out;
};

void vision_norm(const Gpu &gpu, const VisionNorm &norm, int n_rows);

/* 2D RoPE turns the whole of each head, and overwrites q and k. */
struct VisionAttention {
    attention_op op;
    const int3 *places;
    int n_rows;
    Rows<bf16> q, k, v;
    Operand out;
};

void vision_attention(const Gpu &gpu, const VisionAttention &a);
