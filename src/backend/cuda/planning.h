/* What the CUDA back end can run and the memory that it takes, in plain C, so that a build without CUDA can plan for a
 * card too. */
#pragma once

#include "backend/split.h"

/* Limits of the kernels. The module asserts that they are the kernels' own. */
enum {
    CUDA_QUERY_GROUP = 16,
    CUDA_INDEX_HEADS = 4,
    CUDA_INDEX_DIM = 128,
    CUDA_DELTANET_DIM = 128,
    CUDA_EXPERTS = 512,
    CUDA_TILE_OUTPUTS = 16,
    CUDA_TILE_INPUTS = 64,
    CUDA_TOWER_WIDTH = 4096,
    CUDA_DECODE_ROWS = 32,
    CUDA_MOE_DECODE_ROWS = 64, /* MoE's routing keeps an expert's rows in one 64-bit mask */
    CUDA_MOE_ACTIVE = 10, /* with more active experts, so many rows' results overflow an RTX card's shared memory */
    CUDA_MAX_DECODE_ROWS = 128,
};

/* A prompt gets the same bits wherever it is cut into chunks, as long as the cuts are at multiples of this. */
enum { CUDA_CHUNK_GRAIN = 1024 };

/* Returns the most rows in a decode pass. Scratch takes some MB for each, which only a plan of many slots spends. */
static inline int cuda_decode_rows(const struct program *p, const struct limits *limits) {
    const struct moe_op *moe = program_first_moe(p);
    int rows = CUDA_DECODE_ROWS, most = CUDA_MAX_DECODE_ROWS;
    if (moe) most = moe->n_active > CUDA_MOE_ACTIVE ? CUDA_DECODE_ROWS : CUDA_MOE_DECODE_ROWS;
    while (rows < limits->slots && rows < most) rows *= 2;
    return rows;
}

/* Returns how much of the host's memory may be pinned. Such pages cannot be swapped out, so `offload` alone, which only
 * lengthens the context, gets half. Weights that must lie there leave a sixteenth, and 1 GiB for the process. */
size_t cuda_pinnable(size_t host_bytes, bool for_weights);

/* Returns the embedding table if it is kept in pinned host memory, or NULL. A tied LM head reads it whole. */
const struct matrix *cuda_offloaded_table(const struct program *p, const struct limits *limits);

/* Fails if the kernels cannot run some op of the program, and names the limit. */
bool cuda_supports(const struct program *p, struct error *err);

/* Returns the size of the module's Plan. tests/unit/cuda_footprint_test.c holds the two equal, without a card. */
struct footprint cuda_footprint(const struct program *p, const struct limits *limits);

/* The same for the Plan of each of `n` shards, which together have all the layers. Each has the whole program's
 * scratch. */
void cuda_shard_footprints(const struct program *p, const struct limits *limits, const struct op_range *shards, int n,
                           struct footprint *out);

/* Returns the footprint of all the cards of a split together. */
struct footprint cuda_split_footprint(const struct program *p, const struct limits *limits, int n_cards);

/* Returns the pinned memory through which a pass changes cards. */
size_t cuda_relay_bytes(const struct program *p, const struct limits *limits);

/* For a batch of so many rows, these return how many prefill keeps after select, and the size of a tower's image. */
int cuda_selected_rows(const struct program *p, int rows);
size_t cuda_pixel_bytes(const struct program *p, int rows);

/* Sets the members of a back end that the memory plan reads, for cards with so much memory in all. */
void cuda_set_traits(struct backend *b, int n_cards, size_t bytes);

/* Opens a stand-in for one card, or for a split over several, with this much memory. It has only the calls that the
 * memory plan makes. */
struct backend *cuda_open_absent(const size_t *card_bytes, int n_cards);

/* Returns whether prefill writes a value packed for the GEMM that reads it. */
static inline bool cuda_is_packed(const struct program *p, int value) {
    return p->ops[value].kind == OP_LINEAR && p->ops[value].linear.swiglu;
}

/* Returns whether an op ever runs on the prefill kernels, and must then pack the inputs of any GEMM itself. */
static inline bool cuda_packs_inputs(const struct program *p, int op) {
    if (p->ops[op].kind == OP_EMBED || (p->ops[op].kind == OP_LINEAR && cuda_is_packed(p, p->ops[op].linear.in)))
        return false;
    return p->encoder || op < p->stages[STAGE_LAYERS].end || stage_contains(p->stages[STAGE_MTP_KV], op) ||
           stage_contains(p->stages[STAGE_DFLASH_KV], op);
}
