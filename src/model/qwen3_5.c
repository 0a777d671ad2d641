/* Qwen3.5, 3.6 and 3.8, dense. Three layers in four mix tokens with Gated DeltaNet, and the fourth with gated
 * attention:
 *
 *     x += mixer(rms(x) * (1 + w));    x += mlp(rms(x) * (1 + w))
 *
 * For text, the multimodal RoPE has the same position on all three axes, which makes it the plain one. */
#include "model/builder.h"

static int gated_deltanet(struct builder *b, int x, const float *norm) {
    const struct config *c = b->config;
    struct deltanet_op op = {
        .key_heads = c->key_heads, .value_heads = c->value_heads, .key_dim = c->key_dim, .value_dim = c->value_dim};
    op.heads_cycle = b->source.heads_cycle;
    int channels = deltanet_channels(&op);
    const struct projection inputs[] = {
        {"linear_attn.in_proj_qkv", channels, .out = &op.qkv},
        {"linear_attn.in_proj_z", c->value_heads * c->value_dim, .out = &op.z},
        {"linear_attn.in_proj_b", c->value_heads, .out = &op.b},
        {"linear_attn.in_proj_a", c->value_heads, .out = &op.a},
    };
    build_projections(b, "deltanet.in", x, norm, inputs, COUNT(inputs));
    op.conv = build_vector(b, VECTOR_CONVOLUTION, "linear_attn.conv1d.weight", channels * CONV_TAPS);
    op.decay = build_vector(b, VECTOR_DECAY, "linear_attn.A_log", c->value_heads);
    op.dt_bias = build_vector(b, VECTOR_BIAS, "linear_attn.dt_bias", c->value_heads);
    op.norm = build_vector(b, VECTOR_NORM, "linear_attn.norm.weight", c->value_dim); /* the one norm without 1 + */
    int mixed = build_op(b, (struct op){OP_DELTANET, "deltanet", .deltanet = op});
    return build_residual(b, "deltanet.out", x, "linear_attn.out_proj", mixed);
}

static int gated_attention(struct builder *b, int x, const float *norm) {
    struct attention_op op = build_attention_shape(b);
    const struct projection inputs[] = {
        {"self_attn.q_proj", op.heads * 2 * op.head_dim, .out = &op.q}, /* each head's queries, then its gates */
        {"self_attn.k_proj", op.kv_heads * op.head_dim, .out = &op.k},
        {"self_attn.v_proj", op.kv_heads * op.head_dim, .out = &op.v},
    };
    build_projections(b, "attention.qkv", x, norm, inputs, COUNT(inputs));
    op.gated = true;
    op.q_norm = build_vector(b, VECTOR_CENTERED_NORM, "self_attn.q_norm.weight", op.head_dim);
    op.k_norm = build_vector(b, VECTOR_CENTERED_NORM, "self_attn.k_norm.weight", op.head_dim);
    int mixed = build_op(b, (struct op){OP_ATTENTION, "attention", .attention = op});
    return build_residual(b, "attention.out", x, "self_attn.o_proj", mixed);
}

void build_qwen3_5(struct builder *b) {
    const struct config *c = b->config;
    int x = build_embedding(b);
    for (int layer = 0; layer < c->layers; layer++) {
        build_enter_layer(b, layer);
        const float *norm = build_vector(b, VECTOR_CENTERED_NORM, "input_layernorm.weight", c->hidden);
        x = c->recurrent[layer] ? gated_deltanet(b, x, norm) : gated_attention(b, x, norm);
        x = build_mlp(b, x, VECTOR_CENTERED_NORM);
    }
    build_head(b, x, VECTOR_CENTERED_NORM);
}
