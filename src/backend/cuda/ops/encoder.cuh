/* The ops that only encoders have: position and type embeddings, LayerNorm, GELU and non-causal attention. */
#pragma once

#include "backend/cuda/pass.cuh"

/* The tables that an encoder adds to its token embeddings. Either may be null. */
struct AddedEmbeddings {
    Rows<float> positions, types;
};

/* For the rows of one text. `second_text` is as in struct span. */
void add_embeddings(const Gpu &gpu, const AddedEmbeddings &tables, int second_text, int n_rows, int width,
                    Rows<float> stream);

/* The result is written twice: as f32 for a residual, and as bf16 for matmuls. */
struct LayerNorm {
    const float *weight, *bias;
    int width;
    float epsilon;
    Rows<float> in, out;
    Operand operand;
};

void layer_norm(const Gpu &gpu, const LayerNorm &norm, int n_rows);

void apply_gelu(const Gpu &gpu, enum gelu gelu, Rows<float> in, int n_rows, int width, Operand out);

/* For one text. The views start at multiples of 8 columns. RoPE overwrites q and k. */
struct EncoderAttention {
    attention_op op;
    Span span;
    Rows<bf16> q, k, v;
    Operand out;
};

void encoder_attention(const Gpu &gpu, const EncoderAttention &a);
