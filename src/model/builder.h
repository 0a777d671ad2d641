/* What an architecture is written with. Each call fetches weights by their Hugging Face names, counted from the current
 * layer, and appends ops. Values are program.h's; x is always the residual stream.
 *
 * The first failure sticks, and later calls do nothing, so an architecture has no error paths. */
#pragma once

#include "backend/program.h"
#include "model/source.h"

struct builder {
    struct program *program;
    const struct config *config;
    struct source source;
    struct error *err;
    int n_tokens; /* that may be sampled */
    bool failed;
    char scope[24];           /* put before names: "layers.7." or "" */
    const float *frequencies; /* the config's, in the program's memory */
    int64_t parameters;       /* fetched so far */
};

/* One of several products with the same input. */
struct projection {
    const char *module;
    int rows;
    bool biased;
    struct view *out; /* set to where the result is */
};

const float *build_vector(struct builder *b, enum vector_kind kind, const char *name, int n);
int build_op(struct builder *b, struct op op);

/* The first op. Returns x. */
int build_embedding(struct builder *b);

void build_enter_layer(struct builder *b, int layer);

/* Multiplies rms(x) * norm by each matrix. Neighbours that share a layout become one op. */
void build_projections(struct builder *b, const char *role, int x, const float *norm, const struct projection *list,
                       int n);

/* The config's heads and RoPE. The caller adds the views, and any norms or gate. */
struct attention_op build_attention_shape(struct builder *b);

/* Returns x + MODULE feature. */
int build_residual(struct builder *b, const char *role, int x, const char *module, int feature);

/* Returns x + down_proj(silu(gate_proj h) * up_proj h), where h = rms(x) * post_attention_layernorm. */
int build_mlp(struct builder *b, int x, enum vector_kind norm_kind);

/* The last ops: select, the final norm with the head, and sample. */
void build_head(struct builder *b, int x, enum vector_kind norm_kind);

/* The architectures, a file each. */
void build_qwen3_5(struct builder *b);
void build_transformer(struct builder *b);
