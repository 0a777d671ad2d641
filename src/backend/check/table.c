/* The table of checks. A row reads: size, name, workload, then a struct test_model, which starts with its blocks,
 * hidden and features. `ridge doctor --json` prints the names, so they do not change: "lanes" are hyper-connections,
 * "n-grams" PLE, "experts" MoE and "marks" snapshot points.
 *
 * Rounding may decide a top-k choice of experts or blocks, and a row where it could is not compared with ref's. So in
 * those checks no op that mixes rows comes after a choice, unless the choice is of everything. */
#include "backend/check/table.h"

#define S CHECK_SMALL
#define M CHECK_MEDIUM
#define L CHECK_LARGE

#define AFFINE(bits, group, floats)                                                                                    \
    { bits, group, DTYPE_##floats }
#define LAYOUT(bits, group, floats) .layout = AFFINE(bits, group, floats)
#define CODED(coding, bits, group, floats) .layout = {bits, group, DTYPE_##floats, CODING_##coding}
#define TYPE(name) .layout = LAYOUT_##name
#define Q8_0                                                                                                           \
    { 8, 32, DTYPE_F16, CODING_SYMMETRIC }
#define Q4 LAYOUT(4, 64, BF16)
#define Q8 LAYOUT(8, 64, BF16)
#define STORED .weights = WEIGHTS_STORED

/* ATTENTION takes heads, KV heads, head_dim and rotated pairs. INDEXER takes heads, dim and budget. DELTANET takes key
 * heads, value heads and their widths. EXPERTS takes experts, active ones and their features. */
#define ATTENTION(...) .attention = {__VA_ARGS__}
#define INDEXER(...) .indexer = {__VA_ARGS__}
#define DELTANET(...) .deltanet = {__VA_ARGS__}
#define EXPERTS(...) .experts = {__VA_ARGS__}
#define GATED .gated = true
#define NORMS .norms = true
#define MIXERS ATTENTION(2, 1, 64, 8, GATED, NORMS), DELTANET(1, 2, 128, 128, DECAY_MIXED)
#define SPARSE(budget) ATTENTION(2, 1, 64, 8, GATED, NORMS), INDEXER(4, 128, budget)
#define FLASH_MIXERS(budget)                                                                                           \
    .hc_streams = 4, SPARSE(budget), DELTANET(1, 2, 128, 128, DECAY_MIXED, .sigmoid_gate = true)
#define DRAFTER(blocks) .drafter = (blocks), ATTENTION(4, 2, 64, 8, GATED, NORMS)
#define DFLASH(...) .dflash = {__VA_ARGS__} /* layers, block, window and taps */
#define FAINT .faint_h = true
#define RECURRENT DELTANET(1, 2, 128, 128, DECAY_MIXED)

/* clang-format off */
#define CHECK(size, title, spans, ...) {size, title, &(spans), {__VA_ARGS__}}
#define HOST_CHECK(size, title, spans, ...) {size, title, &(spans), {__VA_ARGS__}, .host_only = true}
#define DRAWS(size, title, spans, ...) {size, title, &(spans), {__VA_ARGS__}, SAME_DRAWS}
#define THREAD_DRAWS(size, title, n, spans, ...) {size, title, &(spans), {__VA_ARGS__}, SAME_DRAWS, .threads = (n), .host_only = true}
#define DRAFTS(size, title, ...) {size, title, &narrow_drafts, {__VA_ARGS__, .vocabulary = NARROW_TOKENS + 1000}, SAME_DRAFTS, &banned_drafts}
#define BITS(size, title, spans, base, ...) {size, title, &(spans), .judge = SAME_BITS, .baseline = &(base), __VA_ARGS__}
#define IMAGES(size, title, spans, ...) {size, "images: " title, &(spans), {__VA_ARGS__}, .fields = FIELDS_IMAGES}
#define HIDDEN(size, title, spans, ...) {size, "hidden rows: " title, &(spans), {__VA_ARGS__}, .fields = FIELDS_HIDDEN}
#define KV8(size, title, spans, ...) {size, "q8 KV: " title, &(spans), {__VA_ARGS__}, .kv = KV_Q8}
#define KV8_BITS(size, title, spans, base, ...) BITS(size, "q8 KV: same bits, " title, spans, base, __VA_ARGS__, .kv = KV_Q8)
#define ENCODER(size, title, spans, ...) {size, "encoder: " title, &(spans), {__VA_ARGS__}, .fields = FIELDS_HIDDEN}
#define ENCODER_BITS(size, title, ...) BITS(size, "same bits: encoder, " title, texts_packed, texts_alone, .fields = FIELDS_HIDDEN, __VA_ARGS__)
#define BERT .bias = true, .encoder = {true, .gelu = GELU_ERF}
#define NOMIC .encoder = {true}
#define TOWER .bias = true, .encoder = {true, .pre_norm = true, .gelu = GELU_TANH}
#define PATCHES(side) .bias = true, .encoder = {true, .pre_norm = true, .gelu = GELU_TANH, .patch_side = (side)}
#define REDUNDANT(size, title, spans, ...) BITS(size, "same bits: inputs, rope and hidden, " title, spans, spans, __VA_ARGS__, .fields = FIELDS_REDUNDANT)
#define CACHED(size, title, slots, spans, ...) BITS(size, "expert cache: same bits, " title, spans, spans, __VA_ARGS__, .expert_slots = (slots))
#define STREAMED(size, title, ops, spans, ...) BITS(size, "streamed weights: same bits, " title, spans, spans, __VA_ARGS__, .streamed_ops = (ops))
#define SPLIT(size, title, n, spans, ...) BITS(size, "split: same bits, " title, spans, spans, __VA_ARGS__, .cards = (n))
#define STACK(...) .model = {"DFAF", MIXERS, __VA_ARGS__}
#define MOE_STACK(...) .model = {"DEAE", 64, 64, MIXERS, EXPERTS(16, 4, 64), .drafter = "AE", __VA_ARGS__}
#define FLASH_STACK(...) .model = {"NDEAE", 64, 64, FLASH_MIXERS(4), EXPERTS(16, 4, 64), .drafter = "AE", __VA_ARGS__}

/* Checks a layout in the only matmul, in odd parts with a bias; as a tied embedding; in SwiGLU and a residual sum; and
 * in MoE. */
#define LAYOUT_CHECKS(first, rest, title, layout, cols, width) LAYOUT_ROWS(first, rest, title, cols, width, layout)
#define LAYOUT_ROWS(first, rest, title, cols, width, ...) \
    CHECK(first, "linear " title ": parts, bias", row_counts, "", cols, __VA_ARGS__, STORED, .parts = true, .bias = true), \
    CHECK(rest, "linear " title ": tied head", row_counts, "", width, __VA_ARGS__, STORED, .tied = true), \
    CHECK(rest, "linear " title ": random, swiglu, residual", row_counts, "F", cols, width, __VA_ARGS__), \
    {rest, "experts " title, &few_rows, {"E", cols, width, __VA_ARGS__, STORED, EXPERTS(6, 2, width)}, .host_only = (cols) % 16 != 0}, \
    CACHED(L, title, 4, mixed_passes, .model = {"EE", cols, width, __VA_ARGS__, EXPERTS(6, 2, width)}, .host_only = (cols) % 16 != 0)

/* Checks a program's state through each way of taking and restoring a snapshot. */
#define STATE_CHECKS(size, title, ...) \
    CHECK(size, "snapshots: marks, " title, snapshot_points_in_spans, __VA_ARGS__), \
    CHECK(L, "snapshots: marks in a long chunk, " title, snapshot_points_in_long_span, __VA_ARGS__), \
    CHECK(size, "snapshots: keep, " title, kept, __VA_ARGS__), \
    CHECK(M, "snapshots: saved and loaded, " title, moved, __VA_ARGS__), \
    CHECK(size, "snapshots: under other limits, " title, reopened, __VA_ARGS__)
/* clang-format on */

const struct check checks[] = {
    LAYOUT_CHECKS(S, S, "q4 g64 bf16", LAYOUT(4, 64, BF16), 192, 64),
    LAYOUT_CHECKS(M, L, "q4 g64 f16", LAYOUT(4, 64, F16), 64, 320),
    LAYOUT_CHECKS(M, L, "q4 g32 bf16", LAYOUT(4, 32, BF16), 96, 160),
    LAYOUT_CHECKS(S, M, "q4 g32 f16", LAYOUT(4, 32, F16), 128, 96),
    LAYOUT_CHECKS(S, M, "q8 g64 bf16", LAYOUT(8, 64, BF16), 64, 320),
    LAYOUT_CHECKS(M, L, "q8 g64 f16", LAYOUT(8, 64, F16), 192, 64),
    LAYOUT_CHECKS(M, L, "q8 g32 bf16", LAYOUT(8, 32, BF16), 128, 96),
    LAYOUT_CHECKS(S, M, "q8 g32 f16", LAYOUT(8, 32, F16), 96, 160),
    LAYOUT_CHECKS(S, M, "q2 g64 bf16", LAYOUT(2, 64, BF16), 192, 64),
    LAYOUT_CHECKS(M, L, "q2 g32 f16", LAYOUT(2, 32, F16), 96, 160),
    LAYOUT_CHECKS(S, M, "q3 g64 bf16", LAYOUT(3, 64, BF16), 64, 192),
    LAYOUT_CHECKS(M, L, "q3 g128 f16", LAYOUT(3, 128, F16), 384, 128),
    LAYOUT_CHECKS(S, M, "q4 g128 bf16", LAYOUT(4, 128, BF16), 128, 384),
    LAYOUT_CHECKS(S, M, "q5 g64 bf16", LAYOUT(5, 64, BF16), 192, 64),
    LAYOUT_CHECKS(M, L, "q5 g32 f16", LAYOUT(5, 32, F16), 160, 96),
    LAYOUT_CHECKS(S, M, "q6 g64 bf16", LAYOUT(6, 64, BF16), 64, 192),
    LAYOUT_CHECKS(M, L, "q6 g128 f16", LAYOUT(6, 128, F16), 128, 256),
    LAYOUT_CHECKS(M, L, "q8 g128 f16", LAYOUT(8, 128, F16), 256, 128),
    LAYOUT_CHECKS(S, M, "Q4_0", CODED(SYMMETRIC, 4, 32, F16), 96, 160),
    LAYOUT_CHECKS(S, M, "Q5_0", CODED(SYMMETRIC, 5, 32, F16), 160, 96),
    LAYOUT_CHECKS(S, M, "Q8_0", CODED(SYMMETRIC, 8, 32, F16), 96, 160),
    LAYOUT_CHECKS(M, L, "symmetric q4 g128", CODED(SYMMETRIC, 4, 128, F16), 384, 128),
    LAYOUT_CHECKS(M, L, "symmetric q8 g64", CODED(SYMMETRIC, 8, 64, BF16), 64, 192),
    LAYOUT_CHECKS(S, M, "Q2_K", TYPE(Q2_K), 256, 512),
    LAYOUT_CHECKS(S, M, "Q3_K", TYPE(Q3_K), 512, 256),
    LAYOUT_CHECKS(S, M, "Q4_K", TYPE(Q4_K), 256, 512),
    LAYOUT_CHECKS(S, M, "Q5_K", TYPE(Q5_K), 512, 256),
    LAYOUT_CHECKS(S, M, "Q6_K", TYPE(Q6_K), 256, 512),
    LAYOUT_CHECKS(S, M, "IQ4_XS", TYPE(IQ4_XS), 512, 256),
    LAYOUT_CHECKS(S, M, "IQ3_S", TYPE(IQ3_S), 256, 512),
    LAYOUT_CHECKS(S, M, "IQ3_XXS", TYPE(IQ3_XXS), 512, 256),
    LAYOUT_CHECKS(S, M, "IQ2_S", TYPE(IQ2_S), 256, 512),
    LAYOUT_CHECKS(S, M, "IQ2_XS", TYPE(IQ2_XS), 512, 256),
    LAYOUT_CHECKS(S, M, "IQ2_XXS", TYPE(IQ2_XXS), 256, 512),
    LAYOUT_CHECKS(S, M, "IQ1_M", TYPE(IQ1_M), 512, 256),
    LAYOUT_CHECKS(S, M, "IQ1_S", TYPE(IQ1_S), 256, 512),
    LAYOUT_CHECKS(S, M, "nvfp4", TYPE(NVFP4), 192, 64),
    LAYOUT_CHECKS(M, L, "nvfp4, 80 columns", TYPE(NVFP4), 80, 144),
    LAYOUT_CHECKS(S, M, "e2m1 g32 bf16", CODED(E2M1, 4, 32, BF16), 128, 96),
    LAYOUT_CHECKS(M, L, "e2m1 g32 f16", CODED(E2M1, 4, 32, F16), 96, 256),
    LAYOUT_CHECKS(M, L, "iq4 bf16", CODED(IQ4, 4, 32, BF16), 96, 160),
    LAYOUT_CHECKS(S, M, "iq4 f16", CODED(IQ4, 4, 32, F16), 128, 64),
    LAYOUT_CHECKS(S, M, "e4m3 bf16", CODED(E4M3, 8, 32, BF16), 64, 128),
    LAYOUT_CHECKS(M, L, "e4m3 f16", CODED(E4M3, 8, 32, F16), 160, 96),
    LAYOUT_CHECKS(S, M, "bf16", LAYOUT(16, 0, BF16), 128, 192),
    LAYOUT_CHECKS(M, L, "f16", LAYOUT(16, 0, F16), 192, 64),
    LAYOUT_CHECKS(M, L, "bf16, odd columns", LAYOUT(16, 0, BF16), 77, 173),
    LAYOUT_CHECKS(S, M, "f16, odd columns", LAYOUT(16, 0, F16), 131, 45),
    CHECK(S, "mixed swiglu: Q4_K and Q6_K", row_counts, "F", 256, 256, TYPE(Q4_K), .second = LAYOUT_Q6_K, STORED),
    CHECK(M, "mixed swiglu: IQ3_XXS and IQ2_S", row_counts, "F", 512, 256, TYPE(IQ3_XXS), .second = LAYOUT_IQ2_S),
    CHECK(M, "mixed swiglu: q4 and bf16", row_counts, "F", Q4, .second = AFFINE(16, 0, BF16)),
    CHECK(M, "mixed swiglu: f16 and Q8_0", row_counts, "F", LAYOUT(16, 0, F16), .second = Q8_0),
    CHECK(L, "mixed swiglu: many rows", many_rows, "F", 256, 512, TYPE(IQ4_XS), .second = LAYOUT_Q5_K),
    CHECK(M, "mixed projections: attention", few_rows, "FA", 256, 256, TYPE(Q4_K), .second = LAYOUT_Q6_K,
          ATTENTION(4, 2, 64, 8, GATED, NORMS), .split = true),
    CHECK(M, "mixed projections: deltanet", few_rows, "FD", 256, 256, TYPE(IQ3_S), .second = Q8_0, RECURRENT,
          .split = true),
    CHECK(M, "mixed experts: gate and up", few_rows, "E", 256, 256, TYPE(IQ2_XS), .second = LAYOUT_IQ3_S,
          EXPERTS(6, 2, 256, .router = AFFINE(16, 0, F16), .down = LAYOUT_Q4_K)),
    CHECK(L, "mixed experts: many rows", many_rows, "E", 256, 256, TYPE(Q4_K), .second = LAYOUT_IQ4_XS,
          EXPERTS(6, 2, 256, .router = AFFINE(16, 0, F16), .down = LAYOUT_Q5_K, .shared = Q8_0)),
    CHECK(M, "mixed experts: a shared one in Q8_0", row_counts, "E", 256, 256, TYPE(Q4_K), STORED,
          EXPERTS(6, 2, 256, .router = AFFINE(16, 0, F16), .down = LAYOUT_Q6_K, .shared = Q8_0)),
    CHECK(M, "linear: stored swiglu", row_counts, "F", Q4, STORED),
    CHECK(M, "linear: quantized while loading", row_counts, "F", Q4, .weights = WEIGHTS_STORED_AS_BF16, .tied = true),
    CHECK(M, "linear: large epsilon", row_counts, "F", .epsilon = 0.01f, .bias = true),
    CHECK(S, "linear: after select", ragged, "FSF", 64, 64, Q8),
    CHECK(L, "linear: many rows", many_rows, "F", 256, 320, Q4),
    CHECK(L, "linear: wide", row_counts, "", .vocabulary = 9601, Q4, .tied = true),
    CHECK(L, "linear: wide, over two stages", row_counts, "", .hidden = 576, .vocabulary = 16001, Q4),
    CHECK(L, "linear: deep q4", row_counts, "F", .hidden = 64, .features = 5120, Q4),
    CHECK(L, "linear: a norm too wide for registers", row_counts, "F", .hidden = 6464, .features = 64, .vocabulary = 67,
          Q4),
    CHECK(L, "linear: deep q8 with a norm", row_counts, "", .hidden = 5120, .vocabulary = 67, Q8),
    CHECK(L, "linear: deep bf16 with a norm", row_counts, "", .hidden = 5128, .vocabulary = 67),
    CHECK(M, "linear: deep q4 g32", few_rows, "F", 64, 2080, LAYOUT(4, 32, F16)),
    CHECK(L, "linear: deep Q6_K", few_rows, "F", 1024, 1280, TYPE(Q6_K)),
    CHECK(L, "linear: deep nvfp4", few_rows, "F", 1024, 1280, TYPE(NVFP4)),
    CHECK(L, "linear: deep Q4_K", row_counts, "F", 256, 5120, TYPE(Q4_K)),
    CHECK(L, "linear: deep IQ3_XXS", row_counts, "F", 256, 5120, TYPE(IQ3_XXS)),
    CHECK(L, "linear: deep iq4", few_rows, "F", 1024, 1280, CODED(IQ4, 4, 32, F16)),
    CHECK(L, "linear: deep e4m3", few_rows, "F", 1024, 1280, CODED(E4M3, 8, 32, BF16)),

    CHECK(M, "experts: 8 of 256", row_counts, "E", 64, 64, Q4, EXPERTS(256, 8, 64, .router = AFFINE(16, 0, BF16))),
    CHECK(L, "experts: 10 of 512", many_rows, "E", 64, 64, Q4, EXPERTS(512, 10, 64, .router = AFFINE(8, 64, BF16))),
    HOST_CHECK(L, "experts: 16 of 1,024", few_rows, "E", 64, 64, EXPERTS(MAX_EXPERTS, MAX_ACTIVE_EXPERTS, 64)),
    CHECK(M, "experts: 1 of 3", row_counts, "E", 64, 64, Q4, EXPERTS(3, 1, 64)),
    CHECK(M, "experts: 5 of 37, a wider shared one", row_counts, "E", 64, 192, Q4, EXPERTS(37, 5, 64)),
    CHECK(S, "experts: ties", few_rows, "E", 64, 64, Q4, EXPERTS(8, 3, 128, ROUTING_TWINS)),
    CHECK(M, "experts: hundreds of rows or none", many_rows, "E", 64, 64, Q4, EXPERTS(64, 2, 64, ROUTING_SKEWED)),
    CHECK(L, "experts: hundreds of rows, all different", many_rows, "FDE", 64, RECURRENT, EXPERTS(4, 2, 128)),
    CHECK(M, "experts: down in another layout", few_rows, "E", LAYOUT(4, 32, F16),
          EXPERTS(8, 2, 64, .router = AFFINE(16, 0, F16), .down = AFFINE(8, 32, F16))),
    CHECK(M, "experts: quantized while loading", few_rows, "E", Q4, .weights = WEIGHTS_STORED_AS_BF16,
          EXPERTS(8, 2, 64)),
    CHECK(M, "experts: between other blocks", ragged, "EDEAF", 64, 64, MIXERS, EXPERTS(3, 3, 64)),
    CHECK(L, "experts: as wide as the 35B's", few_rows, "E", 2048, 512, Q4,
          EXPERTS(9, 3, 512, .router = AFFINE(8, 64, BF16))),
    CHECK(L, "experts: as wide as Flash-Next's", few_rows, "E", 2560, 640, Q4, .hc_streams = 4, .rank = 320,
          EXPERTS(4, 2, 640)),
    CHECK(S, "experts: no shared one", few_rows, "E", 64, Q4, EXPERTS(8, 2, 64, .no_shared = true)),
    CHECK(M, "experts: no shared one, 1 of 64", row_counts, "E", 64, EXPERTS(64, 1, 64, .no_shared = true)),
    CHECK(L, "experts: no shared one, 8 of 128", many_rows, "E", 64, Q4,
          EXPERTS(128, 8, 64, .router = AFFINE(16, 0, BF16), .no_shared = true)),
    CHECK(L, "experts: as wide as the 30B's", few_rows, "E", 2048, Q4,
          EXPERTS(10, 8, 768, .router = AFFINE(16, 0, BF16), .no_shared = true)),
    CHECK(M, "experts: softmax over all", row_counts, "E", 64, 64, EXPERTS(37, 5, 64, .softmax_over_all = true)),
    CHECK(L, "experts: wider than 4,096", few_rows, "E", 4224, 64, Q4, EXPERTS(4, 2, 64)),

    CHECK(S, "lanes: feed-forward", row_counts, "FF", 64, 64, .hc_streams = 4),
    CHECK(M, "lanes: q4", row_counts, "FF", Q4, .hc_streams = 4, .tied = true),
    CHECK(L, "lanes: q8, many rows", many_rows, "FF", 192, Q8, .hc_streams = 4, .rank = 320),
    CHECK(L, "lanes: nvfp4", row_counts, "FF", TYPE(NVFP4), .hc_streams = 4, .rank = 80),
    CHECK(M, "lanes: q4 with a rank of 24", few_rows, "FF", 64, 64, Q4, .hc_streams = 4, .rank = 24),
    CHECK(M, "lanes: q4 with a rank of 384", few_rows, "FF", 64, 64, Q4, .hc_streams = 4, .rank = 384),
    HOST_CHECK(M, "lanes: three, odd widths", few_rows, "NF", 37, 45, .hc_streams = 3, .rank = 11),
    CHECK(M, "lanes: experts", row_counts, "FE", 64, 64, .hc_streams = 4, EXPERTS(8, 2, 64)),
    CHECK(M, "lanes: deltanet", chunk_sizes, "FD", 64, 64, .hc_streams = 4, RECURRENT, .split = true),
    CHECK(M, "lanes: attention", page_borders, "FA", 64, 64, .hc_streams = 4, ATTENTION(4, 2, 64, 8, GATED, NORMS)),
    CHECK(S, "n-grams: chunk sizes", chunk_sizes, "N", 64, .hc_streams = 4),
    CHECK(M, "n-grams: q4, two linears, after a block", few_rows, "FN", 192, Q4, .hc_streams = 4, .split = true),
    CHECK(L, "n-grams: as wide as Flash-Next's", few_rows, "N", 2560, Q4, .hc_streams = 4),

    CHECK(S, "attention 64, group 1", page_borders, "A", 64, ATTENTION(3, 3, 64, 32)),
    CHECK(M, "attention 64, group 3, bias", page_borders, "A", 64, ATTENTION(9, 3, 64, 32), .bias = true),
    CHECK(M, "attention 64, group 7, two linears", page_borders, "A", 64, ATTENTION(7, 1, 64, 32), .split = true),
    CHECK(M, "attention 64, group 16, gate, partial rope", page_borders, "A", 64, ATTENTION(16, 1, 64, 8, GATED)),
    CHECK(M, "attention 128, group 1, gate", page_borders, "A", 64, ATTENTION(2, 2, 128, 64, GATED)),
    CHECK(M, "attention 128, group 4, norms", page_borders, "A", 64, ATTENTION(8, 2, 128, 64, NORMS)),
    CHECK(L, "attention 128, group 8, partial rope", page_borders, "A", 64, ATTENTION(8, 1, 128, 16)),
    CHECK(M, "attention 256, group 1", page_borders, "A", 64, ATTENTION(1, 1, 256, 128)),
    CHECK(L, "attention 256, group 4, as Qwen3.5", page_borders, "A", 64, ATTENTION(8, 2, 256, 32, GATED, NORMS)),
    CHECK(M, "attention 256, group 6, as Qwen3.5", page_borders, "A", 64, ATTENTION(6, 1, 256, 32, GATED, NORMS)),
    CHECK(L, "attention 256, group 8, as the 35B", page_borders, "A", 64, ATTENTION(16, 2, 256, 32, GATED, NORMS)),
    HOST_CHECK(S, "attention 37, group 2", page_borders, "A", 50, ATTENTION(4, 2, 37, 11, GATED, NORMS)),
    CHECK(M, "attention into q8", page_borders, "A", Q8, ATTENTION(2, 1, 128, 16, GATED, NORMS)),
    CHECK(M, "attention past 2,048 positions", past_2048, "A", 64, .vocabulary = 67, ATTENTION(1, 1, 64, 32)),
    CHECK(L, "attention past 4,200 positions", long_context, "A", 64, .vocabulary = 67, ATTENTION(1, 1, 64, 32)),
    CHECK(L, "attention, short prompts deep in a context", deep_short_prompts, "A", 64, .vocabulary = 67,
          ATTENTION(2, 1, 256, 32, GATED, NORMS)),

    CHECK(S, "sparse 64, budget 3", page_borders, "A", 64, SPARSE(3)),
    CHECK(M, "sparse 64, budget 1, two linears", page_borders, "A", 64, SPARSE(1), .split = true),
    CHECK(M, "sparse 64, budget 16", page_borders, "A", 64, SPARSE(16)),
    CHECK(L, "sparse 64, within the budget", page_borders, "A", 64, SPARSE(512)),
    CHECK(L, "sparse 128, group 4, budget 8", chunk_sizes, "A", 64, ATTENTION(8, 2, 128, 32, GATED, NORMS),
          INDEXER(4, 128, 8)),
    CHECK(L, "sparse 256, group 12, as Flash-Next", page_borders, "A", 64, ATTENTION(24, 2, 256, 32, GATED, NORMS),
          INDEXER(4, 128, 5)),
    HOST_CHECK(M, "sparse 37, odd indexer", page_borders, "A", 50, ATTENTION(4, 2, 37, 5, GATED), INDEXER(3, 13, 2)),
    CHECK(L, "sparse, ties at no score", page_borders, "A", 64, STORED, .bias = true, ATTENTION(2, 1, 64, 8),
          INDEXER(4, 128, 28, true)),
    CHECK(L, "sparse, budget 512, past 2,048 positions", past_2048, "A", 64, .vocabulary = 67, STORED, .bias = true,
          ATTENTION(2, 1, 256, 32, GATED, NORMS), INDEXER(4, 128, 512, true)),
    CHECK(L, "sparse, budget 4, past 4,200 positions", long_context, "A", 64, .vocabulary = 67, SPARSE(4)),

    KV8(S, "heads of 64, group 3, bias", page_borders, "A", 64, ATTENTION(6, 2, 64, 32), .bias = true),
    KV8(M, "heads of 128, group 4", page_borders, "A", 64, ATTENTION(8, 2, 128, 64, NORMS)),
    KV8(M, "heads of 256, group 6", page_borders, "A", 64, ATTENTION(6, 1, 256, 32, GATED, NORMS)),
    KV8(L, "heads of 256, group 8", page_borders, "A", 64, ATTENTION(16, 2, 256, 32, GATED, NORMS)),
    {S, "q8 KV: heads of 101", &page_borders, {"A", 50, ATTENTION(4, 2, 101, 11)}, .kv = KV_Q8, .host_only = true},
    KV8(M, "draft counts", draft_counts, "A", 64, ATTENTION(4, 1, 128, 16, GATED, NORMS)),
    KV8(M, "ragged, hybrid", ragged, "DA", 64, MIXERS),
    KV8(M, "short prompts deep in a context, heads of 64", deep_short_prompts, "A", 64, .vocabulary = 67,
        ATTENTION(1, 1, 64, 32)),
    KV8(L, "short prompts deep in a context, heads of 256", deep_short_prompts, "A", 64, .vocabulary = 67,
        ATTENTION(2, 1, 256, 32, GATED, NORMS)),
    KV8(L, "past 4,200 positions", long_context, "A", 64, .vocabulary = 67, ATTENTION(1, 1, 128, 32)),
    KV8(M, "sparse, heads of 64", page_borders, "A", 64, SPARSE(3)),
    KV8(L, "sparse, heads of 256", page_borders, "A", 64, ATTENTION(12, 1, 256, 32, GATED, NORMS), INDEXER(4, 128, 5)),
    KV8(M, "drafter", short_rounds, "F", 64, 64, DRAFTER("AF"), FAINT),
    KV8(L, "drafter, heads of 256", page_borders, "F", 256, .drafter = "AF", FAINT,
        ATTENTION(6, 1, 256, 32, GATED, NORMS)),
    KV8(M, "saved and loaded", moved, "A", 64, ATTENTION(4, 2, 128, 16, GATED, NORMS)),
    KV8(M, "saved and loaded, sparse", moved, "A", 64, SPARSE(3)),
    KV8(M, "under other limits", reopened, "A", 64, MIXERS),
    KV8(M, "shared and copied pages", snapshot_points_in_spans, "A", 64, MIXERS),
    KV8_BITS(M, "batched", batched, one_by_one, .model = {"AA", 64, ATTENTION(4, 2, 128, 16, GATED, NORMS)}),
    KV8_BITS(L, "drafts", drafted, one_by_one, .model = {"AA", 64, ATTENTION(6, 1, 256, 32, GATED, NORMS)}),
    KV8_BITS(L, "20 at once, one deep", deep_batched, deep_one_by_one,
             .model = {"A", 64, ATTENTION(2, 1, 256, 32, GATED, NORMS)}),
    KV8_BITS(L, "drafts, long context", long_drafted, long_one_by_one, .model = {"A", 64, MIXERS}),
    KV8_BITS(S, "drafts and moves, Flash-Next", random_drafts, plain_decode, FLASH_STACK(Q4)),
    KV8_BITS(M, "chunks", rechunked, one_by_one, .model = {"AA", 64, ATTENTION(3, 1, 128, 16)}, .host_only = true),
    KV8_BITS(L, "3 threads", long_drafted, long_drafted, .model = {"A", 64, MIXERS}, .threads = 3, .host_only = true),

    CHECK(M, "deltanet, 1 value head a key head", chunk_sizes, "D", 64, DELTANET(2, 2, 128, 128, DECAY_MIXED)),
    CHECK(L, "deltanet, 2 value heads a key head", chunk_sizes, "D", 64, DELTANET(2, 4, 128, 128, DECAY_MIXED)),
    CHECK(L, "deltanet, 3 value heads a key head", chunk_sizes, "D", 64, DELTANET(2, 6, 128, 128, DECAY_MIXED)),
    CHECK(M, "deltanet, heads cycle", few_rows, "D", 64, DELTANET(2, 6, 128, 128, DECAY_MIXED, .heads_cycle = true)),
    CHECK(L, "deltanet, heads cycle, drafts", kept, "D", 64,
          DELTANET(3, 6, 128, 128, DECAY_MIXED, .heads_cycle = true)),
    CHECK(S, "deltanet, sigmoid gate", few_rows, "D", 64, DELTANET(1, 2, 128, 128, DECAY_MIXED, .sigmoid_gate = true)),
    CHECK(M, "deltanet, slow decay", chunk_sizes, "D", 64, DELTANET(1, 3, 128, 128, DECAY_SLOW)),
    CHECK(M, "deltanet, fast decay", chunk_sizes, "D", 64, DELTANET(1, 3, 128, 128, DECAY_FAST)),
    CHECK(M, "deltanet, two linears", chunk_sizes, "D", 64, DELTANET(1, 1, 128, 128, DECAY_MIXED), .split = true),
    HOST_CHECK(S, "deltanet, odd widths", chunk_sizes, "D", 50, DELTANET(2, 6, 21, 35, DECAY_MIXED)),
    HOST_CHECK(S, "deltanet, odd widths, heads cycle", kept, "D", 50, DELTANET(2, 6, 21, 35, .heads_cycle = true)),
    CHECK(M, "deltanet into q8", chunk_sizes, "D", 64, Q8, RECURRENT),

    CHECK(M, "spans: ragged, two attention layers", ragged, "AA", 64, MIXERS),
    CHECK(L, "spans: ragged, two deltanet layers", ragged, "DD", 64, MIXERS),
    CHECK(S, "spans: ragged, hybrid", ragged, "DA", 64, MIXERS),
    CHECK(M, "spans: ragged, n-grams", ragged, "N", 64, .hc_streams = 4),
    CHECK(M, "spans: ragged, sparse", ragged, "A", 64, SPARSE(3)),
    CHECK(M, "spans: draft counts, attention", draft_counts, "A", 64, MIXERS),
    CHECK(M, "spans: draft counts, deltanet", draft_counts, "D", 64, MIXERS),
    CHECK(M, "spans: draft counts, n-grams", draft_counts, "N", 64, .hc_streams = 4),
    CHECK(L, "spans: draft counts, sparse", draft_counts, "A", 64, SPARSE(3)),
    CHECK(S, "spans: chained and queued", chained, "DA", 64, MIXERS),
    CHECK(M, "spans: chained and queued, n-grams", chained, "N", 64, .hc_streams = 4),
    CHECK(L, "spans: ragged, all of Flash-Next", ragged, "NDEA", 64, 64, FLASH_MIXERS(100), EXPERTS(2, 2, 64)),

    CHECK(M, "snapshots: offloaded, with the embedding", offloaded, "DF", 64, 64, Q4, RECURRENT),
    STATE_CHECKS(M, "attention", "AA", 64, MIXERS),
    STATE_CHECKS(M, "deltanet", "DD", 64, DELTANET(1, 1, 128, 128, DECAY_MIXED)),
    STATE_CHECKS(M, "sparse", "A", 64, SPARSE(3)),
    STATE_CHECKS(M, "n-grams", "N", 64, .hc_streams = 4),
    STATE_CHECKS(M, "drafter", "F", 64, 64, DRAFTER("AF"), FAINT),
    STATE_CHECKS(S, "all together", "ND", 64, 64, .hc_streams = 4, DELTANET(1, 1, 128, 128, DECAY_MIXED), DRAFTER("A"),
                 FAINT),

    CHECK(S, "drafter: short rounds", short_rounds, "F", 64, 64, DRAFTER("AF")),
    CHECK(M, "drafter: tied head, after deltanet", short_rounds, "FD", 64, 64, RECURRENT, DRAFTER("AF"), FAINT,
          .tied = true),
    CHECK(M, "drafter: after attention", short_rounds, "FA", 64, 64, DRAFTER("AF"), FAINT),
    CHECK(M, "drafter: q4", short_rounds, "F", Q4, DRAFTER("AF"), FAINT),
    CHECK(L, "drafter: q8, two linears", short_rounds, "F", Q8, DRAFTER("AF"), FAINT, .split = true),
    CHECK(L, "drafter: nvfp4, tied head", short_rounds, "F", TYPE(NVFP4), DRAFTER("AF"), FAINT, .tied = true),
    CHECK(L, "drafter: heads of 256", page_borders, "F", 256, .drafter = "AF", FAINT,
          ATTENTION(6, 1, 256, 32, GATED, NORMS)),
    CHECK(M, "drafter: experts", short_rounds, "F", 64, 64, DRAFTER("AE"), FAINT, EXPERTS(4, 2, 64)),
    CHECK(S, "drafter: lanes", short_rounds, "F", 64, 64, .hc_streams = 4, DRAFTER("AF")),
    CHECK(M, "drafter: lanes, sparse", short_rounds, "N", 64, 64, .hc_streams = 4, DRAFTER("AF"), FAINT,
          INDEXER(4, 128, 1)),
    CHECK(M, "drafter: ragged", ragged, "F", 64, 64, DRAFTER("AF"), FAINT),
    CHECK(L, "drafter: ragged, n-grams and experts", ragged, "NE", 64, 64, .hc_streams = 4, DRAFTER("AE"), FAINT,
          EXPERTS(2, 2, 64)),
    CHECK(M, "drafter: page borders", page_borders, "F", 64, 64, DRAFTER("AF"), FAINT),
    CHECK(L, "drafter: draft counts", draft_counts, "FD", 64, 64, RECURRENT, DRAFTER("AF"), FAINT),
    CHECK(L, "drafter: many rows", many_rows, "F", 64, 64, DRAFTER("AF"), FAINT),
    CHECK(L, "drafter: past 2,048 positions", past_2048, "F", 64, 64, DRAFTER("AF"), FAINT),
    CHECK(M, "drafter: chained and queued", chained, "F", 64, 64, DRAFTER("AF"), FAINT),
    DRAWS(M, "drafter: sampling and masks", many_draws, "", 64, .vocabulary = 1031, DRAFTER("A")),
    DRAWS(S, "drafter: sampling with one setting", like_draws, "", 64, .vocabulary = 1031, DRAFTER("A")),
    DRAWS(L, "drafter: sampling and masks, n-grams", many_draws, "N", 64, .vocabulary = 1031, .hc_streams = 4,
          DRAFTER("A")),
    DRAFTS(S, "drafter: draft_tokens, q4", "", 64, Q4, DRAFTER("A")),
    DRAFTS(M, "drafter: draft_tokens, tied head", "", 64, DRAFTER("A"), .tied = true),

    CHECK(S, "dflash: version 2", short_rounds, "FF", 64, 64, ATTENTION(4, 2, 64), DFLASH("S", 8, 19, 2)),
    CHECK(S, "dflash: version 1", short_rounds, "FFF", 64, 64, ATTENTION(2, 1, 64), DFLASH("CF", 5, 9)),
    CHECK(M, "dflash: blocks of 32, three taps", page_borders, "FF", 64, 64, ATTENTION(4, 1, 128),
          DFLASH("S", 32, 64, 3)),
    CHECK(M, "dflash: causal, page borders", page_borders, "FF", 64, 64, ATTENTION(4, 1, 128), DFLASH("C", 16, 16)),
    CHECK(M, "dflash: ragged, q4, tied head", ragged, "FF", Q4, ATTENTION(2, 2, 64), DFLASH("S", 4, 30, 2),
          .tied = true),
    CHECK(M, "dflash: beside attention, deltanet and MTP", short_rounds, "FDAF", 64, 64, RECURRENT, DRAFTER("AF"),
          DFLASH("F", 8)),
    CHECK(M, "dflash: hyper-connections", short_rounds, "FFF", 64, 64, .hc_streams = 4, ATTENTION(2, 1, 64),
          DFLASH("S", 8, 19, 2)),
    CHECK(M, "dflash: part of the LM head", short_rounds, "FF", 64, 64, .vocabulary = 1100, ATTENTION(2, 1, 64),
          DFLASH("F", 3)),
    CHECK(M, "dflash: a window deep in a context", deep_short_prompts, "FF", 64, 64, ATTENTION(2, 1, 64),
          DFLASH("S", 8, 700, 2)),
    CHECK(L, "dflash: a window of 2,048", past_2048, "FF", 64, 64, ATTENTION(4, 1, 128), DFLASH("SF", 8, 2048, 2)),
    CHECK(L, "dflash: many rows", many_rows, "FF", 64, 64, ATTENTION(2, 1, 64), DFLASH("S", 8, 100, 2)),
    CHECK(M, "dflash: snapshots", kept, "DF", 64, 64, RECURRENT, ATTENTION(2, 1, 64), DFLASH("S", 4, 80, 2)),
    CHECK(M, "dflash: saved and loaded", moved, "FF", 64, 64, ATTENTION(2, 1, 64), DFLASH("S", 8, 80, 2)),
    KV8(M, "dflash", page_borders, "FF", 64, 64, ATTENTION(4, 2, 128), DFLASH("S", 8, 50, 2)),
    IMAGES(M, "dflash", short_rounds, "FF", 64, 64, ATTENTION(2, 1, 64), DFLASH("S", 8, 19, 2)),
    BITS(M, "same bits: dflash", random_drafts, plain_decode, STACK(Q4, DFLASH("SF", 8, 30, 2))),

    IMAGES(S, "attention", page_borders, "A", 64, ATTENTION(2, 1, 64, 32)),
    IMAGES(M, "partial rope, heads of 256", page_borders, "A", 64, ATTENTION(2, 1, 256, 32, GATED, NORMS)),
    IMAGES(M, "ragged, hybrid", ragged, "DA", 64, MIXERS),
    IMAGES(M, "ragged, sparse", ragged, "A", 64, ATTENTION(2, 1, 64, 32, GATED, NORMS), INDEXER(4, 128, 3)),
    IMAGES(M, "sparse, saved and loaded", moved, "A", 64, ATTENTION(2, 1, 64, 32, GATED, NORMS), INDEXER(4, 128, 3)),
    IMAGES(M, "hyper-connections and PLE", few_rows, "NF", 64, 64, .hc_streams = 4),
    IMAGES(S, "drafter", short_rounds, "F", 64, 64, DRAFTER("AF"), FAINT),
    IMAGES(M, "odd width, chained and queued", chained, "F", 77, 64),

    HIDDEN(S, "no LM head and no KV", row_counts, "F", .no_lm_head = true),
    HIDDEN(M, "no LM head, ragged", ragged, "FA", 64, 64, MIXERS, .no_lm_head = true),
    HIDDEN(M, "a block after select", few_rows, "FSF", 64, 64, .no_lm_head = true),
    HIDDEN(M, "beside sampling, odd width", ragged, "F", 77, 64),
    HIDDEN(M, "beside a drafter", short_rounds, "F", 64, 64, DRAFTER("AF"), FAINT),
    HIDDEN(S, "hyper-connections", few_rows, "F", 64, 64, .hc_streams = 4),

    REDUNDANT(S, "hybrid", page_borders, STACK(.tied = true)),
    REDUNDANT(M, "Flash-Next", ragged, FLASH_STACK(.tied = true)),

    ENCODER(S, "embeddings and LayerNorm", texts_packed, "", .epsilon = 1e-12f, BERT),
    ENCODER(M, "LayerNorm, large epsilon", texts_packed, "", .epsilon = 0.01f, TOWER),
    ENCODER(S, "GELU by erf", texts_packed, "F", LAYOUT(16, 0, F16), BERT),
    ENCODER(M, "GELU by tanh, 16 x 17 features", texts_packed, "F", 144, 272, TOWER),
    ENCODER(M, "SwiGLU", texts_packed, "F", 64, 192, NOMIC),
    ENCODER(M, "q8", texts_packed, "AF", LAYOUT(8, 32, F16), ATTENTION(2, 2, 32), BERT),
    ENCODER(M, "q4", texts_packed, "F", Q4, NOMIC),
    ENCODER(S, "heads of 32", texts_packed, "A", 64, ATTENTION(3, 3, 32), BERT),
    ENCODER(M, "heads of 64", texts_packed, "A", 64, ATTENTION(2, 2, 64), BERT),
    ENCODER(S, "heads of 64, rope", texts_packed, "A", 64, ATTENTION(2, 2, 64, 32), NOMIC),
    ENCODER(M, "heads of 72, rope", texts_packed, "A", 144, ATTENTION(2, 2, 72, 36), TOWER),
    ENCODER(M, "long texts, heads of 32", long_texts, "A", 64, ATTENTION(2, 2, 32), BERT),
    ENCODER(L, "long texts, heads of 72", long_texts, "A", 144, ATTENTION(2, 2, 72, 36), TOWER),
    ENCODER(L, "as wide as MiniLM", texts_packed, "AF", 384, 1536, ATTENTION(12, 12, 32), BERT),
    {M,
     "encoder: odd widths",
     &texts_packed,
     {"AF", 37, 45, ATTENTION(3, 3, 7, 2), BERT},
     .fields = FIELDS_HIDDEN,
     .host_only = true},
    ENCODER(S, "image patches, their positions and the merger", whole_images, "", PATCHES(16)),
    ENCODER(S, "image, heads of 72, 2D RoPE", whole_images, "AF", 144, 208, ATTENTION(2, 2, 72, 36), PATCHES(4)),
    ENCODER(L, "image, 520 patches", large_image, "A", 144, ATTENTION(2, 2, 72, 36), PATCHES(2)),
    ENCODER(M, "image, heads of 64, 2D RoPE", whole_images, "A", 64, ATTENTION(2, 2, 64, 32), PATCHES(2)),
    ENCODER(M, "image, q8", whole_images, "AF", LAYOUT(8, 32, F16), ATTENTION(2, 2, 64, 32), PATCHES(8)),
    ENCODER_BITS(S, "BERT", .model = {"AFAF", 64, ATTENTION(2, 2, 32), BERT}),
    ENCODER_BITS(M, "nomic-bert, 3 threads", .model = {"AF", 64, ATTENTION(1, 1, 64, 32), NOMIC}, .threads = 3),

    CHECK(M, "outliers in the stream", row_counts, "F", .outliers = OUTLIERS_STREAM),
    CHECK(M, "outliers in the stream, q4", row_counts, "F", Q4, .outliers = OUTLIERS_STREAM),
    CHECK(M, "outliers in features", row_counts, "F", .outliers = OUTLIERS_FEATURES),
    CHECK(M, "outliers in features, q4", row_counts, "F", Q4, .outliers = OUTLIERS_FEATURES),
    CHECK(M, "outliers in features, q8", row_counts, "F", Q8, .outliers = OUTLIERS_FEATURES),
    CHECK(M, "outliers in V", page_borders, "A", ATTENTION(2, 1, 128, 64), .outliers = OUTLIERS_V),
    CHECK(M, "experts: features past f16", few_rows, "E", Q4, .outliers = OUTLIERS_FEATURES, EXPERTS(4, 2, 128)),

    BITS(L, "same bits: batched, q4", batched, one_by_one, STACK(Q4)),
    BITS(S, "same bits: 64 at once", crowded, crowd_one_by_one, .model = {"", 320, Q4}),
    BITS(M, "same bits: 64 at once, hybrid", crowded, crowd_one_by_one, STACK(Q4)),
    BITS(L, "same bits: 64 at once, wide", crowded, crowd_one_by_one, .model = {"", 832, .vocabulary = 16001, Q4}),
    BITS(L, "same bits: 64 at once, Q4_K and IQ3_S", crowded, crowd_one_by_one,
         .model = {"F", 768, 4352, TYPE(Q4_K), .second = LAYOUT_IQ3_S}),
    BITS(L, "same bits: 64 at once, wide Q4_K and IQ3_S", crowded, crowd_one_by_one,
         .model = {"F", 512, 8704, TYPE(Q4_K), .second = LAYOUT_IQ3_S}),
    BITS(L, "same bits: 64 at once, wide mixed projections", crowded, crowd_one_by_one,
         .model = {"D", 256, 256, TYPE(IQ3_S), .second = Q8_0, DELTANET(16, 32, 128, 128, DECAY_MIXED), .split = true}),
    BITS(L, "same bits: 64 at once, experts", crowded, crowd_one_by_one, MOE_STACK(Q4)),
    BITS(L, "same bits: 64 at once, 16 active experts", crowded, crowd_one_by_one,
         .model = {"E", 64, 64, Q4, EXPERTS(32, MAX_ACTIVE_EXPERTS, 64)}),
    BITS(L, "same bits: 20 at once, one deep", deep_batched, deep_one_by_one,
         .model = {"A", 64, ATTENTION(2, 1, 256, 32, GATED, NORMS)}),
    /* On a GPU, DeltaNet's blocks load their state beside the GEMV's, which then races if a stage is freed early. */
    BITS(L, "same bits: 64 at once, as wide as the 35B", crowded, crowd_one_by_one,
         .model = {"DE", 2048, 512, Q4, DELTANET(16, 32, 128, 128, DECAY_MIXED), EXPERTS(16, 8, 512)}),
    BITS(L, "same bits: 64 at once, Flash-Next", crowded, crowd_one_by_one, FLASH_STACK(Q4)),
    BITS(M, "same bits: 128 at once", large_crowd, large_crowd_one_by_one, .model = {"", 320, Q4}),
    BITS(L, "same bits: 128 at once, hybrid", large_crowd, large_crowd_one_by_one, STACK(Q4, .drafter = "AF")),
    BITS(L, "same bits: 128 at once, wide", large_crowd, large_crowd_one_by_one,
         .model = {"", 832, .vocabulary = 16001, Q4}),
    BITS(L, "same bits: 128 at once, IQ1_S and bf16", large_crowd, large_crowd_one_by_one,
         .model = {"F", 768, 8704, TYPE(IQ1_S), .second = AFFINE(16, 0, BF16)}),
    BITS(L, "same bits: 128 at once, mixed projections", large_crowd, large_crowd_one_by_one,
         .model = {"FD", 256, 256, TYPE(IQ3_S), .second = Q8_0, RECURRENT, .split = true}),
    BITS(L, "same bits: 128 at once, experts", large_crowd, large_crowd_one_by_one, MOE_STACK(Q4)),
    BITS(M, "same bits: drafts, q4", drafted, one_by_one, STACK(Q4)),
    BITS(L, "same bits: drafts, q8", drafted, one_by_one, STACK(LAYOUT(8, 32, F16))),
    BITS(L, "same bits: drafts, nvfp4", drafted, one_by_one, STACK(TYPE(NVFP4))),
    BITS(L, "same bits: drafts, Q4_K and Q6_K", drafted, one_by_one,
         .model = {"DFAF", 256, 256, MIXERS, TYPE(Q4_K), .second = LAYOUT_Q6_K}),
    BITS(L, "same bits: drafts, IQ3_S and IQ1_M", drafted, one_by_one,
         .model = {"DFAF", 256, 256, MIXERS, TYPE(IQ3_S), .second = LAYOUT_IQ1_M}),
    BITS(L, "same bits: drafts, bf16", drafted, one_by_one, STACK(.tied = true)),
    BITS(L, "same bits: drafts, deep", drafted, one_by_one, .model = {"SF", 64, 5120, Q4}),
    BITS(L, "same bits: drafts, long context", long_drafted, long_one_by_one, .model = {"A", 64, MIXERS}),
    BITS(L, "same bits: drafts, long context, sparse", long_drafted, long_one_by_one, .model = {"A", 64, SPARSE(64)}),
    BITS(L, "same bits: drafts, experts", drafted, one_by_one, MOE_STACK(Q4)),
    BITS(L, "same bits: drafts, Flash-Next", drafted, one_by_one, FLASH_STACK(Q4)),
    BITS(M, "same bits: drafts and moves, bf16", random_drafts, plain_decode, STACK(.tied = true)),
    BITS(M, "same bits: drafts and moves, experts", random_drafts, plain_decode, MOE_STACK(Q8)),
    BITS(S, "same bits: drafts and moves, Flash-Next", random_drafts, plain_decode, FLASH_STACK(Q4)),
    BITS(L, "same bits: merged and packed chunks, q4", chunks_merged, chunks_alone, STACK(Q4, .drafter = "AF")),
    BITS(L, "same bits: merged and packed chunks, Q4_K and Q6_K", chunks_merged, chunks_alone,
         .model = {"DFAF", 256, 256, MIXERS, TYPE(Q4_K), .second = LAYOUT_Q6_K}),
    BITS(L, "same bits: merged and packed chunks, experts", chunks_merged, chunks_alone, MOE_STACK(Q4)),
    BITS(L, "same bits: merged and packed chunks, Flash-Next", chunks_merged, chunks_alone, FLASH_STACK(Q4)),
    BITS(L, "same bits: merged and packed chunks, q8 KV", chunks_merged, chunks_alone, STACK(Q4), .kv = KV_Q8),
    BITS(M, "same bits: chunks, Flash-Next", rechunked, one_by_one, FLASH_STACK(Q4), .host_only = true),
    BITS(L, "same bits: chunks, q4", rechunked, one_by_one, STACK(Q4), .host_only = true),
    BITS(L, "same bits: chunks, bf16", rechunked, one_by_one, STACK(.tied = true), .host_only = true),
    BITS(L, "same bits: 2 threads", drafted, drafted, STACK(Q4), .threads = 2, .host_only = true),
    BITS(M, "same bits: 3 threads", random_drafts, random_drafts, STACK(.tied = true), .threads = 3, .host_only = true),
    BITS(M, "same bits: 64 threads", random_drafts, random_drafts,
         .model = {"DEAE", 576, 64, MIXERS, EXPERTS(16, 4, 64), Q4}, .threads = 64, .host_only = true),
    BITS(M, "same bits: 5 threads", random_drafts, random_drafts, FLASH_STACK(Q8), .threads = 5, .host_only = true),

    CACHED(S, "1 of 16", 1, mixed_passes, MOE_STACK(Q4)),
    CACHED(M, "4 of 16", 4, mixed_passes, MOE_STACK(Q4)),
    CACHED(M, "all 16", 16, mixed_passes, MOE_STACK(Q4)),
    CACHED(S, "12 of 16 in five layers", 12, mixed_passes,
           .model = {"EEEEE", 64, 64, Q4, DRAFTER("AE"), EXPERTS(16, 4, 64)}),
    CACHED(M, "Flash-Next", 7, mixed_passes, FLASH_STACK(Q4)),
    CACHED(M, "mixed types", 4, mixed_passes,
           .model = {"EEEE", 256, 256, TYPE(IQ2_XS), .second = LAYOUT_IQ3_S,
                     EXPERTS(6, 2, 256, .router = AFFINE(16, 0, F16), .down = LAYOUT_Q4_K, .shared = Q8_0)}),
    CACHED(M, "a wider shared one", 20, mixed_passes, .model = {"EEE", 64, 192, Q4, EXPERTS(37, 5, 64)}),
    CACHED(M, "no shared one", 5, mixed_passes, .model = {"EEE", 64, Q4, EXPERTS(8, 2, 64, .no_shared = true)}),
    CACHED(M, "beside DFlash", 3, short_rounds,
           .model = {"EE", 64, 64, EXPERTS(8, 2, 64), ATTENTION(4, 2, 64), DFLASH("S", 8, 19, 2)}),
    CACHED(L, "200 of 512", 200, many_rows,
           .model = {"EEE", 64, 64, Q4, EXPERTS(512, 10, 64, .router = AFFINE(8, 64, BF16))}),
    CACHED(L, "ragged batches", 9, ragged, MOE_STACK(Q8)),
    CACHED(L, "as wide as the 35B's", 10, mixed_passes,
           .model = {"EEE", 2048, 512, Q4, EXPERTS(32, 8, 512, .router = AFFINE(8, 64, BF16))}),
    CACHED(S, "pageable, 3 of 16", 3, mixed_passes, MOE_STACK(Q4), .pageable = true),
    CACHED(M, "pageable, Flash-Next", 7, mixed_passes, FLASH_STACK(Q4), .pageable = true),
    CACHED(L, "pageable, beyond the ring", 10, mixed_passes,
           .model = {"EEE", 2048, 512, Q4, EXPERTS(32, 8, 512, .router = AFFINE(8, 64, BF16))}, .pageable = true),
    STREAMED(S, "half of the linears, with a drafter", 4, mixed_passes, STACK(Q4, .drafter = "AF")),
    STREAMED(M, "all layers, tied head", 100, mixed_passes, STACK(.tied = true)),
    STREAMED(M, "mixed types", 4, mixed_passes,
             .model = {"AFF", 256, 256, MIXERS, TYPE(IQ3_S), .second = LAYOUT_Q6_K, .split = true}),
    STREAMED(M, "beside DFlash", 100, short_rounds,
             .model = {"FF", 64, 64, ATTENTION(4, 2, 64), DFLASH("S", 8, 19, 2)}),
    STREAMED(L, "matrices beyond the staging area", 100, mixed_passes, .model = {"FFF", 2048, 4608}),
    STREAMED(M, "around PLE", 100, mixed_passes, .model = {"AFDNAF", 64, 64, FLASH_MIXERS(4)}),
    STREAMED(S, "pageable", 100, mixed_passes, STACK(Q4, .drafter = "AF"), .pageable = true),
    STREAMED(L, "pageable, beyond the ring", 100, mixed_passes, .model = {"FFF", 2048, 4608}, .pageable = true),

    SPLIT(S, "with a drafter", 2, mixed_passes, STACK(Q4, .drafter = "AF")),
    SPLIT(S, "saved, and loaded on one card", 2, reopened, .model = {"DAFDAF", 64, 64, MIXERS, .drafter = "AF"}),
    SPLIT(M, "three cards, with DFlash", 3, short_rounds,
          .model = {"AFAFAF", 192, 64, ATTENTION(4, 2, 64), DFLASH("S", 8, 19, 2)}),
    SPLIT(M, "chained and queued, tied head", 2, chained, STACK(.tied = true)),
    SPLIT(M, "q8 KV, moved", 2, moved, .model = {"AFADF", 64, 64, MIXERS}, .kv = KV_Q8),
    SPLIT(M, "images", 2, page_borders, .model = {"AFAF", 64, 64, ATTENTION(2, 1, 64, 32)}, .fields = FIELDS_IMAGES),
    SPLIT(M, "hidden rows", 2, short_rounds, STACK(.drafter = "AF"), .fields = FIELDS_HIDDEN),
    SPLIT(M, "experts", 2, mixed_passes, MOE_STACK(Q4)),
    SPLIT(M, "Flash-Next", 2, chained, FLASH_STACK(Q4)),
    SPLIT(M, "PLE on the last card", 2, mixed_passes, .model = {"AFDNAF", 64, 64, FLASH_MIXERS(4)}),
    SPLIT(L, "wide, mixed types", 2, few_rows,
          .model = {"DFAF", 1280, 2304, MIXERS, TYPE(IQ3_S), .second = LAYOUT_Q6_K, .split = true}),
    SPLIT(L, "ragged batches", 2, ragged, FLASH_STACK(Q8)),

    DRAWS(M, "sampling, 1,031 tokens", many_draws, "", 64, .vocabulary = 1031, .padding = 57),
    DRAWS(M, "sampling, 1,031 tokens with ties", many_draws, "", 64, .vocabulary = 1031, .ties = true),
    DRAWS(S, "sampling, 4,099 tokens", few_draws, "", 64, .vocabulary = 4099, .padding = 61, Q4, .tied = true),
    THREAD_DRAWS(M, "sampling, 64 threads", 64, few_draws, "", 64, .vocabulary = 4099, Q4),
    DRAWS(L, "sampling, 248,077 tokens", few_draws, "", 64, .vocabulary = 248077, .padding = 243, Q4, .tied = true),
    DRAWS(L, "sampling, 50,021 tokens with ties", few_draws, "", 64, .vocabulary = 50021, Q4, .tied = true,
          .ties = true),
};

const int n_checks = COUNT(checks);
