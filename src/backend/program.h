/* The model as data: a flat array of coarse ops over write-once values of shape [rows, width].
 * src/model writes a program and a back end compiles it once. The formulas here are the contract; ref/ spells them out.
 *
 *     rms(x) = x / sqrt(mean(x^2) + epsilon)        silu(x) = x * sigmoid(x)
 */
#pragma once

#include "weights/matrix.h"

enum { NO_VALUE = -1, LINEAR_MAX_PARTS = 4, CONV_TAPS = 4 };

/* Who writes a value and who reads it. A back end may store each kind in its own way. */
enum value_kind {
    VALUE_STREAM,     /* embed, select or a linear with a residual -> linears with one and the same norm; then, last
                         of all, a linear as its residual, or select */
    VALUE_PROJECTION, /* a plain linear -> attention, deltanet or sample */
    VALUE_FEATURE,    /* attention, deltanet or a SwiGLU linear -> a linear without a norm */
};

struct value {
    enum value_kind kind;
    int width;
    bool selected; /* it comes after select, so it has a row only for each row that is sampled */
    int buffer;    /* values of one kind that are never alive together share one; a sum takes its residual's */
};

struct buffer {
    enum value_kind kind;
    int width; /* of its widest value */
    bool selected;
};

/* The columns of a projection from `offset` on. */
struct view {
    int value, offset;
};

struct embed_op {
    const struct matrix *table; /* [vocabulary, width]. A tied head is a linear whose only part is this pointer */
};

/* y = W (rms(in) * norm) + bias, with the parts' rows one after another in W. Then either out = y + residual, or
 * out = silu(y of part 0) * (y of part 1), or out = y. */
struct linear_op {
    int in;
    const float *norm;                            /* [cols], or NULL to use `in` as it is */
    const struct matrix *parts[LINEAR_MAX_PARTS]; /* all with the same cols and layout */
    int n_parts;
    const float *bias; /* [width] or NULL; only where out = y */
    int residual;      /* or NO_VALUE */
    bool swiglu;
};

/* For each head: q and k become rope(rms(.) * their norm); k and v join the sequence's KV pages; then
 * out = softmax(q . k / sqrt(head_dim)) v over positions up to the row's own, times sigmoid(gate).
 * Query head h uses KV head h / (heads / kv_heads). */
struct attention_op {
    struct view q, k, v;
    int heads, kv_heads, head_dim;
    bool gated;                   /* in q, each head's head_dim queries are followed by head_dim gates */
    const float *q_norm, *k_norm; /* [head_dim], or both NULL for no rms */
    int rope_pairs;               /* elements i and i + rope_pairs turn by the f32 angle position * frequencies[i] */
    const float *frequencies;     /* [rope_pairs] */
};

/* Gated DeltaNet. c = silu(causal convolution of qkv over time) is cut into all q heads, all k heads, all v heads.
 * k /= sqrt(sum(k^2) + 1e-6), and q likewise and by sqrt(key_dim). Value head j uses key head j / (value_heads /
 * key_heads) and an f32 state S[key_dim, value_dim] that is zero at position 0:
 *
 *     S *= exp(decay[j] * softplus(a[j] + dt_bias[j]))
 *     S += k (sigmoid(b[j]) * (v - S'k))'
 *     out = rms(S'q) * norm * silu(z)
 */
struct deltanet_op {
    struct view qkv, z, a, b;
    int key_heads, value_heads, key_dim, value_dim;
    const float *conv;            /* [channels, CONV_TAPS]; the last tap is the current row's */
    const float *decay, *dt_bias; /* [value_heads]; decay is -exp(A_log) */
    const float *norm;            /* [value_dim] */
};

/* Keeps the last n_out rows of each span. With none in a batch, this op and all after it are skipped. */
struct select_op {
    int in;
};

/* Draws a token from each row (sampling.h). It is the last op. */
struct sample_op {
    int logits;
    int n_tokens; /* columns from here on are padding and never drawn */
};

enum op_kind { OP_EMBED, OP_LINEAR, OP_ATTENTION, OP_DELTANET, OP_SELECT, OP_SAMPLE };

struct op {
    enum op_kind kind;
    const char *name; /* its role, the same in every layer: a literal, for profiles and errors */
    int out;          /* NO_VALUE for sample */
    union {
        struct embed_op embed;
        struct linear_op linear;
        struct attention_op attention;
        struct deltanet_op deltanet;
        struct select_op select;
        struct sample_op sample;
    };
};

/* Start from {.epsilon = ...}, add ops in order from one embed to one sample, and finish. */
struct program {
    float epsilon;
    struct op *ops;
    struct value *values; /* values[i] is the output of ops[i] */
    struct buffer *buffers;
    int n_ops, n_buffers;
    void **owned; /* what program_allocate() handed out */
    int n_owned, ops_room, values_room, owned_room;
};

/* Zeroed memory that lives as long as the program: for its matrices and vectors. */
void *program_allocate(struct program *p, size_t count, size_t size);

/* Appends an op, sets its `out` and returns that. Asserts that it fits the values it reads. */
int program_add(struct program *p, struct op op);

void program_finish(struct program *p); /* assigns buffers */
void program_free(struct program *p);

/* The norm of the linears that read this stream, or NULL if none does. */
const float *program_norm_of(const struct program *p, int stream);

int program_tied_head(const struct program *p); /* the linear that multiplies by the embedding table, or -1 */

/* Bytes of matrices in their run-time layouts: all of them, counting a tied head once, or those one token reads. */
size_t program_weight_bytes(const struct program *p);
size_t program_bytes_per_token(const struct program *p);
size_t linear_bytes(const struct linear_op *op);

static inline const struct sample_op *program_sampler(const struct program *p) {
    return &p->ops[p->n_ops - 1].sample;
}

static inline int linear_rows(const struct linear_op *op) {
    int rows = 0;
    for (int i = 0; i < op->n_parts; i++) rows += op->parts[i]->rows;
    return rows;
}

PORTABLE int deltanet_channels(const struct deltanet_op *op) {
    return 2 * op->key_heads * op->key_dim + op->value_heads * op->value_dim;
}
