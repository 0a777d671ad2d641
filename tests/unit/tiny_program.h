/* A program of one attention layer, and one deltanet layer if asked, with random weights and a few thousand of them. */
#pragma once

#include "backend/program.h"

enum { TINY_TOKENS = 24, TINY_WIDTH = 16, TINY_HEAD = 8 };

static inline const float *tiny_vector(struct program *p, int n, float value) {
    float *vector = program_allocate(p, n, sizeof *vector);
    for (int i = 0; i < n; i++) vector[i] = value / (float)(1 + i % 3);
    return vector;
}

static inline const struct matrix *tiny_matrix(struct program *p, int rows) {
    struct matrix *m = program_allocate(p, 1, sizeof *m);
    *m = (struct matrix){rows, TINY_WIDTH, layout_default(16), MATRIX_RANDOM, .seed = p->n_ops};
    return m;
}

/* With a residual it reads a feature; without, a stream. */
static inline int tiny_linear(struct program *p, int in, int rows, int residual) {
    const float *norm = residual == NO_VALUE ? tiny_vector(p, TINY_WIDTH, 3) : NULL;
    return program_add(
        p, (struct op){OP_LINEAR, "linear", .linear = {in, norm, {tiny_matrix(p, rows)}, 1, .residual = residual}});
}

static inline int tiny_attention(struct program *p, int stream) {
    int qkv = tiny_linear(p, stream, 4 * TINY_HEAD, NO_VALUE);
    struct attention_op op = {.q = {qkv, 0},
                              .k = {qkv, 2 * TINY_HEAD},
                              .v = {qkv, 3 * TINY_HEAD},
                              .heads = 2,
                              .kv_heads = 1,
                              .head_dim = TINY_HEAD,
                              .rope_pairs = 2,
                              .frequencies = tiny_vector(p, 2, 0.1f)};
    return tiny_linear(p, program_add(p, (struct op){OP_ATTENTION, "attention", .attention = op}), TINY_WIDTH, stream);
}

static inline int tiny_deltanet(struct program *p, int stream) {
    int in = tiny_linear(p, stream, 6 * TINY_HEAD + 4, NO_VALUE);
    struct deltanet_op op = {.qkv = {in, 0},
                             .z = {in, 4 * TINY_HEAD},
                             .a = {in, 6 * TINY_HEAD},
                             .b = {in, 6 * TINY_HEAD + 2},
                             .key_heads = 1,
                             .value_heads = 2,
                             .key_dim = TINY_HEAD,
                             .value_dim = TINY_HEAD,
                             .conv = tiny_vector(p, 4 * TINY_HEAD * CONV_TAPS, 1),
                             .decay = tiny_vector(p, 2, -0.02f),
                             .dt_bias = tiny_vector(p, 2, 0),
                             .norm = tiny_vector(p, TINY_HEAD, 2)};
    return tiny_linear(p, program_add(p, (struct op){OP_DELTANET, "deltanet", .deltanet = op}), TINY_WIDTH, stream);
}

static inline struct program tiny_program(bool recurrent) {
    struct program p = {.epsilon = 1e-6f};
    int stream = program_add(&p, (struct op){OP_EMBED, "embed", .embed = {tiny_matrix(&p, TINY_TOKENS)}});
    if (recurrent) stream = tiny_deltanet(&p, stream);
    stream = program_add(&p, (struct op){OP_SELECT, "select", .select = {tiny_attention(&p, stream)}});
    int logits = tiny_linear(&p, stream, TINY_TOKENS, NO_VALUE);
    program_add(&p, (struct op){OP_SAMPLE, "sample", .sample = {logits, TINY_TOKENS}});
    program_finish(&p);
    return p;
}
