/* A row reads: name, workload, then a struct recipe, which starts with its blocks, hidden and features. */
#include "backend/check/table.h"

#define LAYOUT(bits, group, floats) .layout = {bits, group, DTYPE_##floats}
#define Q4 LAYOUT(4, 64, BF16)
#define Q8 LAYOUT(8, 64, BF16)
#define STORED .weights = WEIGHTS_STORED

/* Heads, KV heads, head_dim and rotated pairs; key heads, value heads and their widths. */
#define ATTENTION(...) .attention = {__VA_ARGS__}
#define DELTANET(...) .deltanet = {__VA_ARGS__}
#define GATED .gated = true
#define NORMS .norms = true
#define MIXERS ATTENTION(2, 1, 64, 8, GATED, NORMS), DELTANET(1, 2, 128, 128, DECAY_MIXED)

/* clang-format off */
#define CHECK(title, spans, ...) {title, &(spans), {__VA_ARGS__}}
#define HOST_CHECK(title, spans, ...) {title, &(spans), {__VA_ARGS__}, .host_only = true}
#define DRAWS(title, spans, ...) {title, &(spans), {__VA_ARGS__}, SAME_DRAWS}
#define BITS(title, spans, base, ...) {title, &(spans), .judge = SAME_BITS, .baseline = &(base), __VA_ARGS__}
#define STACK(...) .recipe = {"DFAF", MIXERS, __VA_ARGS__}

/* A layout as the only product, in odd parts with a bias; as a tied table; and in SwiGLU and a residual sum. */
#define LINEAR_CHECKS(title, layout, cols, width) \
    CHECK("linear " title ": parts, bias", row_counts, "", cols, layout, STORED, .parts = true, .bias = true), \
    CHECK("linear " title ": tied head", row_counts, "", width, layout, STORED, .tied = true), \
    CHECK("linear " title ": random, swiglu, residual", row_counts, "F", cols, width, layout)
/* clang-format on */

const struct check checks[] = {
    LINEAR_CHECKS("q4 g64 bf16", LAYOUT(4, 64, BF16), 192, 64),
    LINEAR_CHECKS("q4 g64 f16", LAYOUT(4, 64, F16), 64, 320),
    LINEAR_CHECKS("q4 g32 bf16", LAYOUT(4, 32, BF16), 96, 160),
    LINEAR_CHECKS("q4 g32 f16", LAYOUT(4, 32, F16), 128, 96),
    LINEAR_CHECKS("q8 g64 bf16", LAYOUT(8, 64, BF16), 64, 320),
    LINEAR_CHECKS("q8 g64 f16", LAYOUT(8, 64, F16), 192, 64),
    LINEAR_CHECKS("q8 g32 bf16", LAYOUT(8, 32, BF16), 128, 96),
    LINEAR_CHECKS("q8 g32 f16", LAYOUT(8, 32, F16), 96, 160),
    LINEAR_CHECKS("bf16", LAYOUT(16, 0, BF16), 128, 192),
    LINEAR_CHECKS("f16", LAYOUT(16, 0, F16), 192, 64),
    LINEAR_CHECKS("bf16, odd columns", LAYOUT(16, 0, BF16), 77, 173),
    LINEAR_CHECKS("f16, odd columns", LAYOUT(16, 0, F16), 131, 45),
    CHECK("linear: stored swiglu", row_counts, "F", Q4, STORED),
    CHECK("linear: quantized while loading", row_counts, "F", Q4, .weights = WEIGHTS_STORED_AS_BF16, .tied = true),
    CHECK("linear: large epsilon", row_counts, "F", .epsilon = 0.01f, .bias = true),
    CHECK("linear: after select", ragged, "FSF", Q8),
    CHECK("linear: wide", row_counts, "", .vocabulary = 9601, Q4, .tied = true),
    CHECK("linear: wide, over two stages", row_counts, "", .hidden = 576, .vocabulary = 16001, Q4),
    CHECK("linear: deep q4", row_counts, "F", .hidden = 64, .features = 5120, Q4),
    CHECK("linear: deep q8 with a norm", row_counts, "", .hidden = 5120, .vocabulary = 67, Q8),
    CHECK("linear: deep bf16 with a norm", row_counts, "", .hidden = 5128, .vocabulary = 67),

    CHECK("attention 64, group 1", page_borders, "A", 64, ATTENTION(3, 3, 64, 32)),
    CHECK("attention 64, group 3, bias", page_borders, "A", 64, ATTENTION(9, 3, 64, 32), .bias = true),
    CHECK("attention 64, group 7, two linears", page_borders, "A", 64, ATTENTION(7, 1, 64, 32), .split = true),
    CHECK("attention 64, group 16, gate, partial rope", page_borders, "A", 64, ATTENTION(16, 1, 64, 8, GATED)),
    CHECK("attention 128, group 1, gate", page_borders, "A", 64, ATTENTION(2, 2, 128, 64, GATED)),
    CHECK("attention 128, group 4, norms", page_borders, "A", 64, ATTENTION(8, 2, 128, 64, NORMS)),
    CHECK("attention 128, group 8, partial rope", page_borders, "A", 64, ATTENTION(8, 1, 128, 16)),
    CHECK("attention 256, group 1", page_borders, "A", 64, ATTENTION(1, 1, 256, 128)),
    CHECK("attention 256, group 4, as Qwen3.5", page_borders, "A", 64, ATTENTION(8, 2, 256, 32, GATED, NORMS)),
    CHECK("attention 256, group 6, as Qwen3.5", page_borders, "A", 64, ATTENTION(6, 1, 256, 32, GATED, NORMS)),
    HOST_CHECK("attention 37, group 2", page_borders, "A", 50, ATTENTION(4, 2, 37, 11, GATED, NORMS)),
    CHECK("attention into q8", page_borders, "A", Q8, ATTENTION(2, 1, 128, 16, GATED, NORMS)),
    CHECK("attention past 4,200 positions", long_context, "A", 64, .vocabulary = 67, ATTENTION(1, 1, 64, 32)),

    CHECK("deltanet, 1 value head a key head", chunk_sizes, "D", 64, DELTANET(2, 2, 128, 128, DECAY_MIXED)),
    CHECK("deltanet, 2 value heads a key head", chunk_sizes, "D", 64, DELTANET(2, 4, 128, 128, DECAY_MIXED)),
    CHECK("deltanet, 3 value heads a key head", chunk_sizes, "D", 64, DELTANET(2, 6, 128, 128, DECAY_MIXED)),
    CHECK("deltanet, slow decay", chunk_sizes, "D", 64, DELTANET(1, 3, 128, 128, DECAY_SLOW)),
    CHECK("deltanet, fast decay", chunk_sizes, "D", 64, DELTANET(1, 3, 128, 128, DECAY_FAST)),
    CHECK("deltanet, two linears", chunk_sizes, "D", 64, DELTANET(1, 1, 128, 128, DECAY_MIXED), .split = true),
    HOST_CHECK("deltanet, odd widths", chunk_sizes, "D", 50, DELTANET(2, 6, 21, 35, DECAY_MIXED)),
    CHECK("deltanet into q8", chunk_sizes, "D", 64, Q8, DELTANET(1, 2, 128, 128, DECAY_MIXED)),

    CHECK("spans: ragged, two attention layers", ragged, "AA", 64, MIXERS),
    CHECK("spans: ragged, two deltanet layers", ragged, "DD", 64, MIXERS),
    CHECK("spans: ragged, hybrid", ragged, "DA", 64, MIXERS),
    CHECK("spans: every draft count, attention", every_draft, "A", 64, MIXERS),
    CHECK("spans: every draft count, deltanet", every_draft, "D", 64, MIXERS),
    CHECK("spans: chained and queued", chained, "DA", 64, MIXERS),
    CHECK("spans: saved and loaded, attention", moved, "AA", 64, MIXERS),
    CHECK("spans: saved and loaded, deltanet", moved, "DD", 64, MIXERS),

    CHECK("outliers in the stream", row_counts, "F", .outliers = OUTLIERS_STREAM),
    CHECK("outliers in the stream, q4", row_counts, "F", Q4, .outliers = OUTLIERS_STREAM),
    CHECK("outliers in features", row_counts, "F", .outliers = OUTLIERS_FEATURES),
    CHECK("outliers in features, q4", row_counts, "F", Q4, .outliers = OUTLIERS_FEATURES),
    CHECK("outliers in features, q8", row_counts, "F", Q8, .outliers = OUTLIERS_FEATURES),
    CHECK("outliers in V", page_borders, "A", ATTENTION(2, 1, 128, 64), .outliers = OUTLIERS_V),

    BITS("same bits: batched, q4", batched, one_by_one, STACK(Q4)),
    BITS("same bits: drafts, q4", drafted, one_by_one, STACK(Q4)),
    BITS("same bits: drafts, q8", drafted, one_by_one, STACK(LAYOUT(8, 32, F16))),
    BITS("same bits: drafts, bf16", drafted, one_by_one, STACK(.tied = true)),
    BITS("same bits: drafts, deep", drafted, one_by_one, .recipe = {"SF", 64, 5120, Q4}),
    BITS("same bits: drafts, long context", long_drafted, long_one_by_one, .recipe = {"A", 64, MIXERS}),
    BITS("same bits: chunks, q4", rechunked, one_by_one, STACK(Q4), .host_only = true),
    BITS("same bits: chunks, bf16", rechunked, one_by_one, STACK(.tied = true), .host_only = true),
    BITS("same bits: 2 threads", drafted, drafted, STACK(Q4), .threads = 2, .host_only = true),
    BITS("same bits: 3 threads", drafted, drafted, STACK(.tied = true), .threads = 3, .host_only = true),
    BITS("same bits: 5 threads", drafted, drafted, STACK(Q8), .threads = 5, .host_only = true),

    DRAWS("sampling, 1,031 tokens", many_draws, "", 64, .vocabulary = 1031, .padding = 57),
    DRAWS("sampling, 1,031 tokens with ties", many_draws, "", 64, .vocabulary = 1031, .ties = true),
    DRAWS("sampling, 248,077 tokens", few_draws, "", 64, .vocabulary = 248077, .padding = 243, Q4, .tied = true),
    DRAWS("sampling, 50,021 tokens with ties", few_draws, "", 64, .vocabulary = 50021, Q4, .tied = true, .ties = true),
};

const int n_checks = COUNT(checks);
