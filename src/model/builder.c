#include "model/builder.h"

#include <stdio.h>
#include <stdlib.h>

static void fetch_vector(struct builder *b, enum vector_kind kind, const char *name, const char *suffix, int n,
                         float *out) {
    char *whole = format("%s%s%s", b->scope, name, suffix);
    b->failed = b->failed || !source_vector(&b->source, kind, whole, n, out, b->err);
    b->parameters += n;
    free(whole);
}

const float *build_vector(struct builder *b, enum vector_kind kind, const char *name, int n) {
    if (b->failed) return NULL;
    float *vector = program_allocate(b->program, n, sizeof *vector);
    fetch_vector(b, kind, name, "", n, vector);
    return vector;
}

/* Never NULL, even after a failure. */
static struct matrix *fetch_matrix(struct builder *b, const char *module, int rows, int cols) {
    struct matrix *m = program_allocate(b->program, 1, sizeof *m);
    char *whole = format("%s%s", b->scope, module);
    b->failed = b->failed || !source_matrix(&b->source, whole, rows, cols, m, b->err);
    b->parameters += (int64_t)rows * cols;
    free(whole);
    return m;
}

int build_op(struct builder *b, struct op op) {
    return b->failed ? NO_VALUE : program_add(b->program, op);
}

static int add_linear(struct builder *b, const char *role, struct linear_op op) {
    return build_op(b, (struct op){OP_LINEAR, role, .linear = op});
}

int build_embedding(struct builder *b) {
    const struct matrix *table = fetch_matrix(b, "embed_tokens", b->config->vocabulary, b->config->hidden);
    return build_op(b, (struct op){OP_EMBED, "embed", .embed = {table}});
}

void build_enter_layer(struct builder *b, int layer) {
    snprintf(b->scope, sizeof b->scope, "layers.%d.", layer);
}

/* Makes one op of `op`'s parts, which are the matrices of the first projections in `list`. */
static void add_joined(struct builder *b, const char *role, struct linear_op op, const struct projection *list) {
    float *bias = NULL;
    for (int i = 0, offset = 0; i < op.n_parts; offset += list[i++].rows) {
        if (!list[i].biased) continue;
        if (!bias) bias = program_allocate(b->program, linear_rows(&op), sizeof *bias);
        fetch_vector(b, VECTOR_BIAS, list[i].module, ".bias", list[i].rows, bias + offset);
    }
    op.bias = bias;
    int value = add_linear(b, role, op);
    for (int i = 0, offset = 0; i < op.n_parts; offset += list[i++].rows) *list[i].out = (struct view){value, offset};
}

void build_projections(struct builder *b, const char *role, int x, const float *norm, const struct projection *list,
                       int n) {
    assert(n <= LINEAR_MAX_PARTS);
    struct linear_op op = {.in = x, .norm = norm, .residual = NO_VALUE};
    for (int i = 0; i < n; i++) {
        const struct matrix *m = fetch_matrix(b, list[i].module, list[i].rows, b->config->hidden);
        if (b->failed) return;
        if (op.n_parts && !layout_equal(m->layout, op.parts[0]->layout)) {
            add_joined(b, role, op, list + i - op.n_parts);
            op = (struct linear_op){.in = x, .norm = norm, .residual = NO_VALUE};
        }
        op.parts[op.n_parts++] = m;
    }
    add_joined(b, role, op, list + n - op.n_parts);
}

struct attention_op build_attention_shape(struct builder *b) {
    const struct config *c = b->config;
    if (!b->frequencies) {
        float *copy = program_allocate(b->program, c->rope_pairs, sizeof *copy);
        b->frequencies = memcpy(copy, c->frequencies, c->rope_pairs * sizeof *copy);
    }
    return (struct attention_op){.heads = c->heads,
                                 .kv_heads = c->kv_heads,
                                 .head_dim = c->head_dim,
                                 .rope_pairs = c->rope_pairs,
                                 .frequencies = b->frequencies};
}

int build_residual(struct builder *b, const char *role, int x, const char *module, int feature) {
    if (b->failed) return NO_VALUE;
    const struct matrix *m = fetch_matrix(b, module, b->config->hidden, b->program->values[feature].width);
    return add_linear(b, role, (struct linear_op){.in = feature, .parts = {m}, .n_parts = 1, .residual = x});
}

int build_mlp(struct builder *b, int x, enum vector_kind norm_kind) {
    const struct config *c = b->config;
    const float *norm = build_vector(b, norm_kind, "post_attention_layernorm.weight", c->hidden);
    struct matrix *gate = fetch_matrix(b, "mlp.gate_proj", c->mlp_width, c->hidden);
    struct matrix *up = fetch_matrix(b, "mlp.up_proj", c->mlp_width, c->hidden);
    gate->layout = up->layout = layout_widest(gate->layout, up->layout);
    struct linear_op both = {x, norm, {gate, up}, 2, .residual = NO_VALUE, .swiglu = true};
    return build_residual(b, "mlp.down", x, "mlp.down_proj", add_linear(b, "mlp.gate_up", both));
}

void build_head(struct builder *b, int x, enum vector_kind norm_kind) {
    const struct config *c = b->config;
    if (b->failed) return;
    b->scope[0] = 0;
    const float *norm = build_vector(b, norm_kind, "norm.weight", c->hidden);
    const struct matrix *head =
        c->tied ? b->program->ops[0].embed.table : fetch_matrix(b, "lm_head", c->vocabulary, c->hidden);
    int selected = build_op(b, (struct op){OP_SELECT, "select", .select = {x}});
    int logits = add_linear(b, "head", (struct linear_op){selected, norm, {head}, 1, .residual = NO_VALUE});
    build_op(b, (struct op){OP_SAMPLE, "sample", .sample = {logits, b->n_tokens}});
}
