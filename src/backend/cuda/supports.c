/* Checks a program's shapes against the limits of the CUDA kernels. */
#include "backend/cuda/planning.h"

static bool supports_attention(const struct attention_op *a, struct error *err) {
    if (a->head_dim != 64 && a->head_dim != 128 && a->head_dim != 256)
        return fail(err, "attention heads must be 64, 128 or 256 wide, not %d", a->head_dim);
    if (a->heads / a->kv_heads > CUDA_QUERY_GROUP)
        return fail(err, "at most %d query heads may share a KV head", CUDA_QUERY_GROUP);
    if (a->q.offset % 8) return fail(err, "q must start at a multiple of 8 columns");
    return !a->indexer.heads || (a->indexer.heads <= CUDA_INDEX_HEADS && a->indexer.dim == CUDA_INDEX_DIM) ||
           fail(err, "the indexer must have at most %d heads, %d wide", CUDA_INDEX_HEADS, CUDA_INDEX_DIM);
}

static bool supports_encoder_attention(const struct attention_op *a, struct error *err) {
    if (a->head_dim != 32 && a->head_dim != 64 && a->head_dim != 72)
        return fail(err, "an encoder's attention heads must be 32, 64 or 72 wide, not %d", a->head_dim);
    return (a->q.offset | a->k.offset | a->v.offset) % 8 == 0 ||
           fail(err, "q, k and v must start at multiples of 8 columns");
}

static bool supports_deltanet(const struct deltanet_op *d, struct error *err) {
    if (d->key_dim != CUDA_DELTANET_DIM || d->value_dim != CUDA_DELTANET_DIM)
        return fail(err, "DeltaNet's heads must be %d wide", CUDA_DELTANET_DIM);
    return (d->qkv.offset | d->z.offset) % 8 == 0 || fail(err, "qkv and z must start at multiples of 8 columns");
}

/* An expert's tile rows must end with it. Its gate and up alternate in one matrix, unless they differ in layout. */
static bool fills_tiles(struct expert e) {
    return !e.up || e.up->rows % (CUDA_TILE_OUTPUTS / (layout_equal(e.gate->layout, e.up->layout) ? 2 : 1)) == 0;
}

static bool supports_moe(const struct moe_op *moe, int width, struct error *err) {
    if (moe->n_experts > CUDA_EXPERTS) return fail(err, "there must be at most %d experts", CUDA_EXPERTS);
    return (width % 16 == 0 && fills_tiles(*moe->routed) && fills_tiles(moe->shared)) ||
           fail(err, "experts need a hidden size that is a multiple of 16, and widths that are multiples of 8, or of "
                     "16 if gate and up differ in type");
}

static bool supports_op(const struct program *p, const struct op *op, struct error *err) {
    switch (op->kind) {
    case OP_ATTENTION: return supports_attention(&op->attention, err);
    case OP_ENCODER_ATTENTION: return supports_encoder_attention(&op->attention, err);
    case OP_PATCHES:
        return (p->hidden_size % 4 == 0 && p->hidden_size <= CUDA_TOWER_WIDTH) ||
               fail(err, "a vision tower's width must be a multiple of 4, up to %d", CUDA_TOWER_WIDTH);
    case OP_MOE: return supports_moe(&op->moe, p->hidden_size, err);
    case OP_DELTANET: return supports_deltanet(&op->deltanet, err);
    case OP_HYPER_CONNECTION:
    case OP_PLE:
        return (p->hc_streams > 1 && p->hidden_size % CUDA_TILE_INPUTS == 0) ||
               fail(err, "a gated residual needs several streams, and a hidden size that is a multiple of %d",
                    CUDA_TILE_INPUTS);
    case OP_BLOCK_INPUT:
        return p->hidden_size % CUDA_TILE_INPUTS == 0 ||
               fail(err, "a DFlash drafter needs a hidden size that is a multiple of %d", CUDA_TILE_INPUTS);
    default: return true;
    }
}

bool cuda_supports(const struct program *p, struct error *err) {
    bool ok = true;
    for (int i = 0; ok && i < p->n_ops; i++) ok = supports_op(p, &p->ops[i], err);
    return ok || fail(err, "%s; use --device cpu", err->text);
}
