/* Lays out the work of paged_attention.metal, and merges its splits. */
#include "backend/mlx/paged_attention.h"

#include "backend/mlx/own_kernel.h"

constexpr int TILE_QUERIES = 8, GROUPS_IN_A_THREADGROUP = 4;

/* The keys are split until there is work for so many SIMD groups, about what the largest GPUs hold at once. Each query
 * and split gives a part of the result, in float32. Neither number has been tuned on a Mac. */
constexpr int WANTED_SIMD_GROUPS = 1024, MOST_PARTS = 1 << 15;

/* Metal gets a shorter array in another address space, which would make another kernel than the one checked. */
constexpr size_t LEAST_DEVICE_ARRAY = 8;

const char *const paged_attention_source =
#include "paged_attention.metal.inc"
    ;

bool has_paged_attention(const attention_op &op, const ComputeMode &mode) {
    return has_own_kernels(mode) && op.head_dim % KV_GROUP == 0 && op.head_dim <= 256;
}

namespace {
/* The kernel's inputs of the same names. */
struct Tiling {
    std::vector<int> tiles, places;
    int n_tiles = 0, n_splits;

    Tiling(const attention_op &op, const Kv &kv, Spans spans, int most_splits) {
        const int group = op.heads / op.kv_heads;
        int64_t all_pages = 0; /* that the tiles read */
        int rows = 0, longest = 0;
        for (const span &s : spans) {
            const int n = s.n_rows * group, span_tiles = DIV_UP(n, TILE_QUERIES);
            for (int i = 0; i < span_tiles * TILE_QUERIES; i++) {
                const int row = MIN(i, n - 1) / group, head = MIN(i, n - 1) % group;
                const Seen seen = seen_by(op, s, row);
                tiles.insert(tiles.end(), {(rows + row) * op.heads + head, seen.first, seen.end, (int)places.size()});
            }
            const int pages = DIV_UP(s.pos + s.n_rows, PAGE_TOKENS),
                      read = pages - seen_by(op, s, 0).first / PAGE_TOKENS;
            for (int i = 0; i < pages; i++) places.push_back(kv.place_of(s.pages[i]));
            rows += s.n_rows, n_tiles += span_tiles, all_pages += span_tiles * read, longest = MAX(longest, read);
        }
        places.resize(MAX(places.size(), LEAST_DEVICE_ARRAY));
        const int pages_in_a_split = DIV_UP(all_pages * op.kv_heads, WANTED_SIMD_GROUPS);
        n_splits = MAX(1, std::min({DIV_UP(longest, pages_in_a_split), MOST_PARTS / (rows * op.heads), most_splits}));
    }
};
} // namespace

array paged_attention(const attention_op &op, const Kv &kv, int layer, Spans spans, const array &queries,
                      int most_splits) {
    static const mx::fast::CustomKernelFunction kernel =
        own_kernel("paged_attention", {"queries", "kv", "scales", "tiles", "places"}, {"n_splits", "scale"},
                   {"parts", "log_sums"}, paged_attention_source);
    const Tiling t(op, kv, spans, most_splits);
    const array &plane = kv.plane(layer, PLANE_KV);
    const bool quantized = plane.dtype() == mx::int8;
    const int rows = queries.shape(0), threads = GROUPS_IN_A_THREADGROUP * SIMD_LANES;
    const Arrays outputs =
        kernel({queries, plane, quantized ? kv.plane(layer, PLANE_SCALES) : plane,
                array(t.tiles.begin(), {t.n_tiles, TILE_QUERIES, 4}), array(t.places.begin(), {(int)t.places.size()}),
                array(t.n_splits), array(1 / sqrtf(op.head_dim))},
               {{rows, op.heads, t.n_splits, op.head_dim}, {rows, op.heads, 1, t.n_splits}}, {mx::float32, mx::float32},
               {DIV_UP(t.n_tiles * op.kv_heads * t.n_splits, GROUPS_IN_A_THREADGROUP) * threads, 1, 1}, {threads, 1, 1},
               {{"T", queries.dtype()},
                {"KV", plane.dtype()},
                {"QUANTIZED", quantized},
                {"SIMD_GROUPS", GROUPS_IN_A_THREADGROUP},
                {"PAGE_TOKENS", (int)PAGE_TOKENS},
                {"KV_HEADS", op.kv_heads},
                {"QUERY_GROUP", op.heads / op.kv_heads},
                {"HEAD_DIM", op.head_dim}},
               /* fill the outputs first */ std::nullopt, /* print the source */ false, {});
    const array &parts = outputs[0], &log_sums = outputs[1];
    return mx::astype(t.n_splits == 1 ? parts : mx::matmul(mx::softmax(log_sums, 3), parts), queries.dtype());
}
