/* Causal attention for a prefill chunk: FlashAttention-2 where hopper/attention.cu does not apply, and sparse attention
 * for the rows that are past an indexer's budget. */
#include "backend/cuda/ops/flash_attention.cuh"
#include "backend/cuda/ops/indexer.cuh"

extern "C" {
#include "backend/cuda/planning.h"
}

/* A block takes MANY_QUERIES of one KV head. The last rows see the most keys, so their blocks start first. The pages
 * are dealt out among gridDim.z splits. */
template <int D, bool Q8>
__global__ __launch_bounds__(THREADS) void attend_rows(const __grid_constant__ Attention<bf16> a, Span span,
                                                       Partials out) {
    const QueryGroup group = {a, (int)blockIdx.x, span.first_row, span.n_rows, span.pos};
    const int first = (gridDim.y - 1 - blockIdx.y) * MANY_QUERIES;
    const auto softmax = attend_many_queries<D, Q8, /* SPREAD */ true>(span.slot, group, first, blockIdx.z, gridDim.z);
    if (gridDim.z == 1) group.store_outputs(a, softmax, first + 16 * warp_id());
    else group.store_partials(out, softmax, first + 16 * warp_id(), blockIdx.z, gridDim.z, 0, span.first_row);
}

/* Past the indexer's budget each row has keys of its own, so a block takes one KV head of one row. */
template <int D, bool Q8>
__global__ __launch_bounds__(THREADS) void attend_chosen(const __grid_constant__ Attention<bf16> a, Span span) {
    const int row = span.first_row + blockIdx.x, kv_head = blockIdx.y;
    const QueryGroup group = {a, kv_head, row, 1, span.position(row)};
    const Context<true> context = {a, span.slot, kv_head, keys_seen(a.op, span.position(row)),
                                   a.index.chosen[blockIdx.x]};
    group.store_outputs(a, attend_few_queries<D, Q8>(context, group, 0, 1), 0, warp_id() * D / WARPS);
}

/* Merges the partials of a span's rows into their outputs. A thread takes four columns. */
__global__ void merge_rows(const __grid_constant__ Attention<bf16> a, int first_row, Partials in, int splits) {
    const int d = a.op.head_dim, at = 4 * (blockIdx.y * blockDim.x + threadIdx.x), head = at / d, column = at % d;
    const int row = first_row + blockIdx.x, first = (blockIdx.x * a.op.heads + head) * splits;
    pdl_wait();
    pdl_trigger();
    if (head >= a.op.heads) return;
    const uint2 gates =
        a.op.gated ? *(const uint2 *)(a.q[row] + (2 * head + 1) * d + column) : uint2{OPEN_GATES, OPEN_GATES};
    PartialSoftmax merged;
#pragma unroll 4
    for (int i = first; i < first + splits; i++)
        merged.add({*(const float4 *)(in.sums + (size_t)i * d + column), in.weights[i].x, in.weights[i].y});
    const float4 y = merged.sums;
    *(uint2 *)a.out.at(row, at) = {gated_pair({y.x, y.y}, 1 / merged.total, gates.x),
                                   gated_pair({y.z, y.w}, 1 / merged.total, gates.y)};
}

/* Returns the part of a span that starts `skipped` rows into it. */
static Span part_of(Span span, int skipped, int n_rows) {
    return {span.slot, span.pos + skipped, span.first_row + skipped, n_rows};
}

static int count_tiles(const Gpu &gpu, const PagedAttention &a, int n_rows) {
    return DIV_UP(n_rows * a.op.heads / a.op.kv_heads, gpu.has_wgmma ? HOPPER_QUERIES : MANY_QUERIES);
}

/* Returns how many splits of all their rows together the partials hold. */
static int partials_room(const attention_op &op) {
    return DECODE_ROWS * attention_splits(op);
}

/* Split-KV fills the card where a short prompt lies deep in a context, and evens out the last wave of blocks. This
 * picks the number of splits whose waves take the least time for a piece on its own, counted in pages. Whole pieces
 * near the start are not split: they gain more from sharing a launch with their neighbours. */
static int choose_splits(const Gpu &gpu, const PagedAttention &a, int pos, int n_rows) {
    constexpr int BLOCK_PAGES = 4, MERGE_PAGES = 4; /* what a block's start and end cost, and the merging kernel */
    if (n_rows == CUDA_CHUNK_GRAIN && pos < 8 * CUDA_CHUNK_GRAIN) return 1;
    const int pages = DIV_UP(pos + n_rows, PAGE_TOKENS), blocks = count_tiles(gpu, a, n_rows) * a.op.kv_heads;
    const int at_once = (gpu.has_wgmma ? 1 : 2) * gpu.n_sms;
    const auto time = [&](int splits) {
        return DIV_UP(blocks * splits, at_once) * (DIV_UP(pages, splits) + BLOCK_PAGES) + (splits > 1) * MERGE_PAGES;
    };
    int best = 1;
    for (int splits = 2; splits <= std::min(pos / (4 * PAGE_TOKENS), partials_room(a.op) / n_rows); splits++)
        if (time(splits) < time(best)) best = splits;
    return best;
}

static void launch_dense(const Gpu &gpu, const Attention<bf16> &a, Span span, const Partials &partials, int splits) {
    if (gpu.has_wgmma) attend_prefill_hopper(gpu, a, span, partials, splits);
    else
        with_kv_shape(a, [&](auto head_dim, auto q8) {
            const dim3 grid(a.op.kv_heads, count_tiles(gpu, a, span.n_rows), splits);
            gpu.launch(attend_rows<head_dim, q8>, {grid, THREADS, sizeof(ManyQueriesShared<head_dim, q8>)}, a, span,
                       partials);
        });
    if (splits == 1) return;
    const dim3 grid(span.n_rows, DIV_UP(a.op.heads * a.op.head_dim / 4, 256));
    gpu.launch_pdl(merge_rows, {grid, 256}, a, span.first_row, partials, splits);
}

/* A row's bits depend on its number of splits, and not on the rows that share its launch. So each piece between two
 * multiples of CUDA_CHUNK_GRAIN chooses for itself, and neighbours that agree are launched together. */
static void attend_densely(const Gpu &gpu, const Attention<bf16> &a, Span span, const Partials &partials) {
    const auto piece = [&](int at) {
        return std::min(span.n_rows - at, CUDA_CHUNK_GRAIN - (span.pos + at) % CUDA_CHUNK_GRAIN);
    };
    const auto splits_at = [&](int at) { return choose_splits(gpu, a, span.pos + at, piece(at)); };
    for (int first = 0, end; first < span.n_rows; first = end) {
        const int splits = splits_at(first), most = splits > 1 ? partials_room(a.op) / splits : span.n_rows;
        end = first + piece(first);
        while (end < span.n_rows && end + piece(end) - first <= most && splits_at(end) == splits) end += piece(end);
        launch_dense(gpu, a, part_of(span, first, end - first), partials, splits);
    }
}

void attend_prefill(const Gpu &gpu, const Attention<bf16> &a, Span span, const Partials &partials) {
    const int64_t all_seen = a.op.indexer.heads ? (a.op.indexer.budget + 1LL) * INDEX_BLOCK - 1 : INT_MAX;
    const int dense = std::clamp<int64_t>(all_seen - span.pos, 0, span.n_rows);
    attend_densely(gpu, a, part_of(span, 0, dense), partials);
    for (int first = dense; first < span.n_rows; first += INDEX_ROWS) {
        const Span part = part_of(span, first, std::min(INDEX_ROWS, span.n_rows - first));
        index_choose(gpu, a, part.first_row, part.n_rows, true);
        with_kv_shape(a, [&](auto head_dim, auto q8) {
            gpu.launch(attend_chosen<head_dim, q8>,
                       {dim3(part.n_rows, a.op.kv_heads), THREADS, sizeof(FewQueriesShared<head_dim, q8>)}, a, part);
        });
    }
}
