/* The model as data: a flat array of coarse ops over write-once values of shape [rows, width].
 * src/model writes a program and a back end compiles it once. The formulas here are the contract; ref/ spells them out.
 *
 *     rms(x) = x / sqrt(mean(x^2) + epsilon)        silu(x) = x * sigmoid(x)
 *
 * rms(x) * weight is RMSNorm. The ops are divided into stages (enum stage_kind). The trunk is the model itself, from
 * the embedding to sampling. A drafter, the multi-token prediction (MTP) head, may follow it; batch.h says when that
 * runs. It has one attention, and no recurrent state but that of its mtp_input op. A DFlash drafter may come last
 * (struct dflash).
 *
 * The residual is `hc_streams` vectors side by side: one, or the four of Flash-Next's hyper-connections. With several,
 * only a hyper_connection op reads it for a matmul, and hc_rms(x) is rms of each stream on its own. A DFlash drafter's
 * residual is always one vector.
 *
 * An encoder (BERT, a vision tower) has only embed, linear, layer_norm, encoder_attention and select, and no LM head.
 * Its linears have no RMSNorm: they read a feature, or the result of a layer_norm, which may also be a residual. It
 * keeps no KV or state, so each span is a whole text, from position 0.
 *
 * A vision tower is an encoder that also has a patches op. Its span is a whole image, with a row for each patch.
 */
#pragma once

#include "weights/matrix.h"

enum {
    NO_VALUE = -1,
    LINEAR_MAX_PARTS = 4,
    CONV_TAPS = 4,
    MAX_HC_STREAMS = 4,
    MAX_ACTIVE_EXPERTS = 16,
    MAX_EXPERTS = 1024,
    DFLASH_MAX_BLOCK = 32,
    TOP_K_CANDIDATES = 16, /* that the top_k op gives for each row */
};

/* A value's kind says which ops write it and which read it. A back end may store each kind in its own way. */
enum value_kind {
    /* The residual stream. embed, mtp_input, block_input, select, a linear `to_stream` or an op with a residual writes
     * it. aux_hidden may read it, and so may a hyper_connection, or ops with one and the same norm; then, last of all,
     * an op as its residual, or select and mtp_input. */
    VALUE_STREAM,
    VALUE_PROJECTION, /* a plain linear -> attention, deltanet, ple, dynamic_conv, sample or top_k */
    VALUE_FEATURE,    /* SwiGLU, or any other op that writes no stream -> plain matmuls */
};

struct value {
    enum value_kind kind;
    int width;
    bool selected; /* it comes after select, so it has only the spans' output rows */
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

/* The token embedding. Every hyper-connection stream starts as the token's row, or as the span's input row. */
struct embed_op {
    const struct matrix *table; /* [vocabulary, width]. A tied LM head is a linear whose only part is this pointer */

    /* An encoder may add the rows of the token's position and of its type (span_token_type()). Either may be NULL. */
    const struct matrix *positions; /* [the context or more, width] */
    const struct matrix *types;     /* [1 or more, width] */

    /* 0, or in a vision tower the side of a square grid of position embeddings, which `table` holds row by row. The
     * grid is stretched over the image, corner patch to corner patch, and read bilinearly. Tokens are ignored. */
    int grid_side;
};

/* A patch's pixels as [y, x, channel], each (pixel / 255 - mean) / deviation. See patches.h. */
struct patches_op {
    int side;
    float mean[3], deviation[3];
};

/* erf:  x (1 + erf(x / sqrt(2))) / 2        tanh:  x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2 */
enum gelu { GELU_NONE, GELU_ERF, GELU_TANH };

/* A matmul with RMSNorm fused before it: y = W (rms(in) * norm) + bias, with the parts' rows one after another in W.
 * Then either out = y + residual, or out = silu(y of part 0) * (y of part 1), which is SwiGLU, or out = y. With
 * hyper-connections, each stream of the residual gets y times its gain from the last hyper_connection op. */
struct linear_op {
    int in;
    const float *norm;                            /* [cols], or NULL to use `in` as it is */
    const struct matrix *parts[LINEAR_MAX_PARTS]; /* with the same cols and, except in a SwiGLU, the same layout */
    int n_parts;
    const float *bias; /* [width] or NULL; only where out = y, or in an encoder without SwiGLU */
    int residual;      /* or NO_VALUE */
    bool swiglu;
    enum gelu gelu; /* out = gelu(y), a feature. Only in an encoder, and without a residual or SwiGLU */
    bool to_stream; /* out = y is a stream, which later linears read through a norm */
};

/* LayerNorm: out = rms(in - mean(in)) * weight + bias. Both `in` and `out` are of the kind VALUE_STREAM. */
struct layer_norm_op {
    int in;
    const float *weight, *bias; /* [width] */
};

/* A SwiGLU MLP: down (silu(gate x) * up x). Each matrix has its own layout. */
struct expert {
    const struct matrix *gate, *up, *down;
};

/* Mixture of experts (MoE) with top-k routing. With x = rms(in) * norm, the n_active experts with the highest
 * `router x` are chosen, the lower index among equals, and weighted by the softmax of the chosen logits:
 *
 *     y = sum of weight * expert(x) + sigmoid(shared_gate x) * shared(x)
 *
 * The shared expert is optional. y is added to the residual as a linear's is. */
struct moe_op {
    int in, residual;
    const float *norm;                /* [cols], or NULL to use `in` as it is */
    const struct matrix *router;      /* [n_experts, cols] */
    const struct matrix *shared_gate; /* [1, cols] in the router's layout, or NULL for no shared expert */
    const struct expert *routed;      /* [n_experts], alike in shape and layouts */
    struct expert shared;             /* all NULL without shared_gate */
    int n_experts, n_active;
    bool softmax_over_all; /* the weights come from the softmax of all logits, and are not renormalized */
};

/* The indexer of sparse attention, which chooses the top-k among blocks of INDEX_BLOCK positions. `qk` has `heads`
 * queries and then one key, each `dim` wide; the key joins the KV pages as it is. It uses the attention's RoPE:
 *
 *     query = rope(rms(q) * q_norm)        block = rope(rms(mean of its keys) * k_norm) at its first position
 *     score = sum over the heads of max(0, query . block)
 *
 * A row sees the `budget` best of the blocks that are complete at its position, the earlier among equals, and the
 * positions after the last complete one. */
enum { INDEX_BLOCK = 4 };

struct indexer {
    struct view qk;
    int heads, dim; /* 0 heads for dense attention */
    int budget;
    const float *q_norm, *k_norm; /* [dim] */
};

/* Causal paged attention with grouped KV heads (GQA), QK-norm, RoPE and an output gate.
 * For each head: q and k become rope(rms(.) * their norm); k and v join the sequence's KV pages; then
 * out = softmax(q . k / sqrt(head_dim)) v over positions up to the row's own, times sigmoid(gate).
 * Query head h uses KV head h / (heads / kv_heads).
 *
 * OP_APPEND_KV only has k and v join the KV pages, in the same way. It has no q and no result. A DFlash layer's
 * attention names it as its `cache`, and so sees keys that were made from other rows than its own.
 *
 * OP_ENCODER_ATTENTION is the non-causal form: a row sees every row of its own span and no other, and there is no KV
 * cache. It has as many KV heads as heads, perhaps RoPE, and no gate, norms or indexer. */
struct attention_op {
    struct view q, k, v;
    int heads, kv_heads, head_dim;
    bool gated;                   /* in q, each head's head_dim queries are followed by head_dim gates */
    bool axial_rope;              /* 2D RoPE in place of M-RoPE, only in a vision tower; see rope_pair_axis() */
    const float *q_norm, *k_norm; /* [head_dim], or both NULL for no rms */
    int rope_pairs;               /* elements i and i + rope_pairs turn by the f32 angle position * frequencies[i] */
    const float *frequencies;     /* [rope_pairs] */
    int mrope_pairs[2];           /* how many pairs take M-RoPE's height and its width; see rope_axis() */
    struct indexer indexer;

    /* Only in a DFlash drafter. */
    int cache;          /* 0, or the earlier OP_APPEND_KV whose share of the pages this op writes and reads */
    int window;         /* 0, or sliding window attention: a row sees no key that is this far behind it, or further */
    bool bidirectional; /* a row also sees the later rows of its span */
};

/* These two return the first position that a row sees, and the one after the last. */
PORTABLE int attention_first_seen(const struct attention_op *op, int position) {
    return op->window && position >= op->window ? position + 1 - op->window : 0;
}

PORTABLE int attention_end_seen(const struct attention_op *op, int position, int span_end) {
    return op->bidirectional ? span_end : position + 1;
}

/* Returns the axis whose position turns a pair. Interleaved M-RoPE deals the pairs to time, height and width in turn,
 * until height or width has its share; time gets the rest. */
PORTABLE int rope_axis(const struct attention_op *op, int pair) {
    int axis = pair % 3;
    return axis && pair / 3 < (axis == 1 ? op->mrope_pairs[0] : op->mrope_pairs[1]) ? axis : 0;
}

/* As rope_axis(), but it also knows 2D RoPE, where the first half of the pairs take the height and the rest the width.
 */
static inline int rope_pair_axis(const struct attention_op *op, int pair) {
    return op->axial_rope ? 1 + (pair >= op->rope_pairs / 2) : rope_axis(op, pair);
}

/* Gated DeltaNet. c = silu(causal convolution of qkv over time) is cut into all q heads, all k heads, all v heads.
 * k /= sqrt(sum(k^2) + 1e-6), and q likewise and by sqrt(key_dim). Value head j uses deltanet_key_head() and an
 * f32 state S[key_dim, value_dim] that is zero at position 0:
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
    bool sigmoid_gate;            /* sigmoid(z) takes the place of silu(z) */
    bool heads_cycle;             /* GGUF's order of value heads */
};

/* A hyper-connection blends the residual's streams into one block's input, and leaves each row's gains for the op
 * that adds the block's result:
 *
 *     n     = hc_rms(in) * norm
 *     out   = mean over the streams of sigmoid(up silu(down n / hc_streams)) * n
 *     gains = 2 sigmoid(inject n / hc_streams)
 */
struct hyper_connection_op {
    int in;
    const float *norm;           /* [hc_streams * width] */
    const struct matrix *down;   /* [rank, hc_streams * width] */
    const struct matrix *up;     /* [hc_streams * width, rank] */
    const struct matrix *inject; /* [hc_streams, hc_streams * width] in down's layout; NULL before the LM head */
};

/* The lookup of PLE, Flash-Next's hashed n-gram embedding: one row of a huge table for each head, side by side, chosen
 * by the row's token and the two before it. The table is never repacked or moved to a device: the host reads it with
 * ple_lookup(). */
enum { PLE_NGRAM_TOKENS = 3, PLE_MAX_HEADS = 32 };

struct ple_lookup_op {
    const struct matrix *pieces; /* [n_pieces], whose rows follow one another; all but the last are equally long */
    int n_pieces;
    int heads;                     /* the first half hash two tokens, the rest three */
    int end_token;                 /* stands for all tokens before it, and before position 0 */
    const int64_t *multipliers;    /* [PLE_NGRAM_TOKENS] */
    const int64_t *sizes, *starts; /* [heads]: each head's run of rows */
};

/* PLE adds an n-gram's value to each stream as far as its key agrees with that stream. Y is zero before position 0.
 *
 *     a   = (hc_rms(key) * key_norm) . (hc_rms(residual) * query_norm) / sqrt(width), for each stream
 *     U   = sigmoid(sign(a) sqrt(max(|a|, 1e-6))) * value
 *     Y   = hc_rms(U) * conv_norm
 *     out = residual + U + silu(causal convolution of Y over time, with taps PLE_NGRAM_TOKENS positions apart)
 */
enum { PLE_HISTORY = (CONV_TAPS - 1) * PLE_NGRAM_TOKENS };

struct ple_op {
    int residual;
    struct view key, value;                         /* [hc_streams * width] and [width] */
    const float *key_norm, *query_norm, *conv_norm; /* [hc_streams * width] */
    const float *conv; /* [hc_streams * width, CONV_TAPS]; the last tap is the current row's */
};

/* The MTP drafter's first op. Its row at a position takes that position's token and the hidden state h of the position
 * before, so that the drafter's KV, like the trunk's, depends on no later token. h is zero before position 0, and part
 * of a slot's state.
 *
 *     h               = rms(hidden) * trunk_norm; or, where only the drafter has run, rms(its result) * draft_norm
 *     a stream of out = fc concat(rms(embedding) * embedding_norm, that stream of rms(h) * hidden_norm)
 */
struct mtp_input_op {
    int hidden;                           /* the result of STAGE_LAYERS */
    const float *trunk_norm, *draft_norm; /* [hc_streams * width], or both NULL for no RMSNorm */
    const float *embedding_norm;          /* [width] */
    const float *hidden_norm;             /* [hc_streams * width] */
    const struct matrix *fc;              /* [width, 2 * width] */
};

/* Gathers the trunk's auxiliary hidden states for a DFlash drafter. out is `joined`, with the columns from `offset` on
 * set to the mean of the streams of `in`. These ops lie between the trunk's layers, and together set every column. */
struct aux_hidden_op {
    int in;
    int joined; /* the result of the aux_hidden op before, or NO_VALUE in the first */
    int offset, width;
};

/* A DFlash block's first op. A span's first row, the anchor, is the embedding of its token. The others are `mask`. */
struct block_input_op {
    const float *mask; /* [hidden_size] */
};

/* DFlash 2's causal convolution along a span's rows, whose taps depend on the row. x = rms(in) * norm, or without a
 * norm the projection `in`. It is zero before the span's first row, so there is no state.
 *
 *     y[i][c] = sum over the taps t of (base[t][c] + deltas[i][t][c / group]) * x[i - t][c]
 *
 * out = y + residual, or without a residual the feature y. */
struct dynamic_conv_op {
    int in;
    const float *norm;  /* [hidden_size] or NULL */
    const float *base;  /* [taps, hidden_size] */
    struct view deltas; /* [taps, hidden_size / group] */
    int taps, group;
    int residual; /* or NO_VALUE */
};

/* Keeps the last n_out rows of each span, so that the final norm and the LM head run on no others. */
struct select_op {
    int in;

    /* 0, or in a vision tower how many consecutive rows go side by side into each row of the result, a feature. All
     * rows are then kept. */
    int merges;
};

/* Samples a token from each row of logits, as sampling.h defines. OP_TOP_K instead gives a span its `candidates`. */
struct sample_op {
    int logits;
    int n_tokens; /* columns from here on are padding and never drawn */
};

enum op_kind {
    OP_EMBED,
    OP_LINEAR,
    OP_MOE,
    OP_ATTENTION,
    OP_DELTANET,
    OP_HYPER_CONNECTION,
    OP_PLE_LOOKUP,
    OP_PLE,
    OP_MTP_INPUT,
    OP_SELECT,
    OP_SAMPLE,
    OP_LAYER_NORM,
    OP_ENCODER_ATTENTION, /* its member is `attention` */
    OP_PATCHES,
    OP_AUX_HIDDEN,
    OP_APPEND_KV, /* its member is `attention` */
    OP_BLOCK_INPUT,
    OP_DYNAMIC_CONV,
    OP_TOP_K, /* its member is `sample` */
};

struct op {
    enum op_kind kind;
    const char *name; /* its role, the same in every layer: a literal, for profiles and errors */
    int out;          /* NO_VALUE for sample and top_k; append_kv's has no columns */
    union {
        struct embed_op embed;
        struct linear_op linear;
        struct moe_op moe;
        struct attention_op attention;
        struct deltanet_op deltanet;
        struct hyper_connection_op hyper_connection;
        struct ple_lookup_op ple_lookup;
        struct ple_op ple;
        struct mtp_input_op mtp_input;
        struct select_op select;
        struct sample_op sample;
        struct layer_norm_op layer_norm;
        struct patches_op patches;
        struct aux_hidden_op aux_hidden;
        struct block_input_op block_input;
        struct dynamic_conv_op dynamic_conv;
    };
};

/* The stages of a program, in the order of their ops. EMBED, LAYERS and FINAL_NORM are required. LM_HEAD and SAMPLE
 * come together or not at all, and so do the stages of each drafter, which need them. */
enum stage_kind {
    STAGE_EMBED,      /* starts with the embed op */
    STAGE_LAYERS,     /* the transformer layers, over every row of a span */
    STAGE_FINAL_NORM, /* starts with select. With `final_norm` applied, its result is a span's `hidden` */
    STAGE_LM_HEAD,    /* one linear, which gives the logits */
    STAGE_SAMPLE,     /* one sample op */

    STAGE_MTP, /* the MTP module: mtp_input, then its layer */
    STAGE_MTP_FINAL_NORM,
    STAGE_MTP_LM_HEAD, /* one linear, with the matrix of STAGE_LM_HEAD */
    STAGE_MTP_SAMPLE,

    /* Has no ops of its own: it is STAGE_MTP through its attention, which then only appends to the KV cache. */
    STAGE_MTP_KV,

    STAGE_DFLASH_KV,         /* after the trunk, over every row: turns aux_hidden into each DFlash layer's KV */
    STAGE_DFLASH,            /* this and the rest run over blocks: block_input, then the layers */
    STAGE_DFLASH_FINAL_NORM, /* one select. With dflash.final_norm applied, its result is a block's `hidden` */
    STAGE_DFLASH_SELECTOR,   /* in DFlash 2 only: one linear, which gives a block's `projected` */
    STAGE_DFLASH_LM_HEAD,    /* one linear, with the matrix of STAGE_LM_HEAD */
    STAGE_DFLASH_TOP_K,
    N_STAGES,
};

struct stage {
    int first, end; /* its ops. An absent stage has none, and lies where they would be */
    int out;        /* its result: the value of its last op or, if it has none, of the op before it */
    bool kv_only;   /* its last op is an attention that only appends to the KV cache */
};

/* DFlash, a block diffusion drafter: a few layers that draft a whole block of tokens in one pass. They attend to keys
 * and values made from the trunk's hidden states, which lie in the KV pages beside the trunk's own. */
struct dflash {
    int block; /* rows: the anchor, then one for each draft. 0 if the program has no such drafter */
    const float *final_norm;

    /* DFlash 2's candidate selector, or both NULL: [vocabulary, the width of STAGE_DFLASH_SELECTOR]. They are never
     * moved to a device, since the host reads only a few rows for each draft. */
    const struct matrix *predecessors, *successors;
};

/* For timing an expert cache with random weights, whose routers never return to recent experts as trained ones do. In
 * decode, each of a row's experts is then that of the position before with the chance `reuse`, and otherwise a random
 * one. Only an expert cache honours it. */
struct forced_routing {
    bool forced;
    float reuse; /* under 1 */
};

/* To build one, start from {.epsilon = ...}, begin each stage and add its ops, and call program_finish(). */
struct program {
    float epsilon;
    bool encoder;   /* it has only the ops of encoders, which the top of this file lists */
    int hc_streams; /* hyper-connection streams in the residual; 0 becomes 1 */

    /* NULL, or the weight of the RMSNorm that ends STAGE_FINAL_NORM. It is no op, since the LM head has it fused in. */
    const float *final_norm;
    struct dflash dflash;
    struct forced_routing routing;

    /* The calls below set the rest. */
    struct stage stages[N_STAGES];
    const struct matrix *embedding; /* [vocabulary, hidden_size] */
    int hidden_size, vocabulary;
    int n_tokens; /* how many tokens can be sampled, which is the width of a span's logits; 0 without STAGE_SAMPLE */
    struct op *ops;
    struct value *values; /* values[i] is the output of ops[i] */
    struct buffer *buffers;
    int n_ops, n_buffers;
    enum stage_kind building; /* the stage that program_add() appends to */
    void **owned;             /* what program_allocate() handed out */
    int n_owned, ops_room, values_room, owned_room;
};

/* Returns zeroed memory that lives as long as the program, for its matrices and vectors. */
void *program_allocate(struct program *p, size_t count, size_t size);

/* Makes later ops belong to this stage. Stages begin in the order of enum stage_kind. */
void program_begin_stage(struct program *p, enum stage_kind kind);

/* Appends an op, sets its `out` and returns that. Asserts that it fits the values it reads. */
int program_add(struct program *p, struct op op);

void program_finish(struct program *p); /* checks the stages, and assigns buffers to values */
void program_free(struct program *p);

/* Returns the RMSNorm weight of the linears or MoE that read this stream, or NULL if none does. */
const float *program_norm_of(const struct program *p, int stream);

/* Returns the first op after `op` before which a vision tower may be cut into parts (struct batch), or else n_ops. Such
 * an op is a layer_norm, whose input is then the only value alive. */
int program_next_cut(const struct program *p, int op);

int program_tied_lm_head(const struct program *p); /* the linear that multiplies by the embedding table, or -1 */

/* These return bytes of matrices in their run-time layouts, without the tables that stay on the host: all of them,
 * each counted once, or those that the trunk reads for one token. */
size_t program_weight_bytes(const struct program *p);
size_t program_bytes_per_token(const struct program *p);
size_t linear_bytes(const struct linear_op *op);
size_t expert_bytes(struct expert e);
size_t op_bytes_per_token(const struct op *op);

/* Writes the ple_lookup op's output for a position, from the sequence's tokens up to there. Any thread may call it. */
void ple_lookup(const struct ple_lookup_op *op, const int *tokens, int position, float *out);

PORTABLE bool stage_contains(struct stage stage, int op) {
    return op >= stage.first && op < stage.end;
}

static inline bool program_has_stage(const struct program *p, enum stage_kind kind) {
    return p->stages[kind].first < p->stages[kind].end;
}

static inline bool program_has_mtp(const struct program *p) {
    return program_has_stage(p, STAGE_MTP);
}

/* Returns whether the op is a drafter's LM head, which shares the trunk's matrix and may read only a part of it. */
static inline bool program_is_draft_lm_head(const struct program *p, int op) {
    return stage_contains(p->stages[STAGE_MTP_LM_HEAD], op) || stage_contains(p->stages[STAGE_DFLASH_LM_HEAD], op);
}

/* Returns NULL for a dense model. All of a model's MoE ops have the same number of experts. */
static inline const struct moe_op *program_first_moe(const struct program *p) {
    for (int i = 0; i < p->n_ops; i++)
        if (p->ops[i].kind == OP_MOE) return &p->ops[i].moe;
    return NULL;
}

/* Returns the number of streams in a stage's residual. */
static inline int program_hc_streams(const struct program *p, enum stage_kind kind) {
    return kind >= STAGE_DFLASH_KV ? 1 : p->hc_streams;
}

/* Returns the number of floats in each row of a DFlash block's `projected`, which is 0 without a selector. */
static inline int program_selector_rank(const struct program *p) {
    return p->dflash.successors ? p->dflash.successors->cols : 0;
}

/* Returns how many rows of a span make one output row in a vision tower, and 0 for any other program. */
static inline int program_merges(const struct program *p) {
    return p->ops[p->stages[STAGE_FINAL_NORM].first].select.merges;
}

/* Returns the number of floats in each row of a span's `hidden`. */
static inline int program_output_width(const struct program *p) {
    return p->values[p->stages[STAGE_FINAL_NORM].out].width;
}

/* Returns the number of floats in each row of the residual stream. */
static inline int program_stream_width(const struct program *p) {
    return p->hc_streams * p->hidden_size;
}

static inline int linear_rows(const struct linear_op *op) {
    int rows = 0;
    for (int i = 0; i < op->n_parts; i++) rows += op->parts[i]->rows;
    return rows;
}

PORTABLE int deltanet_channels(const struct deltanet_op *op) {
    return 2 * op->key_heads * op->key_dim + op->value_heads * op->value_dim;
}

PORTABLE int deltanet_key_head(const struct deltanet_op *op, int value_head) {
    return op->heads_cycle ? value_head % op->key_heads : value_head / (op->value_heads / op->key_heads);
}
