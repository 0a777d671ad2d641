/* Split-KV attention (flash decoding) for decode and for verifying drafts: blocks take every nth page of a context, and
 * a second kernel merges their partial results. */
#include "backend/cuda/ops/flash_attention.cuh"
#include "backend/cuda/ops/indexer.cuh"

/* What the spans of a pass may need. */
enum class Spans {
    SHORT,  /* each span's queries for one KV head fit one MMA operand */
    LONG,   /* some may not. Their queries are taken MANY_QUERIES at a time. Hopper has a kernel of its own */
    SPARSE, /* each row has keys of its own */
};

/* An item is one split of one KV head. A span has as many for each as it has rows, and uses the first few. */
template <int D, bool Q8, Spans SPANS>
__global__ __launch_bounds__(THREADS) void attend_splits(const __grid_constant__ Attention<float> a, Partials out) {
    const int splits = attention_splits(a.op), per_row = splits * a.op.kv_heads;
    for (int item = blockIdx.x; item < a.pass->n_rows * per_row; item += gridDim.x) {
        const int row = item / per_row, kv_head = item % a.op.kv_heads, split = item % per_row / a.op.kv_heads;
        const Span span = a.pass->span_at(row);
        const QueryGroup group = SPANS == Spans::SPARSE ? QueryGroup{a, kv_head, row, 1, span.position(row)}
                                                        : QueryGroup{a, kv_head, span.first_row, span.n_rows, span.pos};
        const int first = (row - group.first_row) * MANY_QUERIES, length = group.first_position + group.n_rows;
        const int end = keys_seen(a.op, length - 1);
        if (first >= group.count() || split * PAGE_TOKENS >= end) continue;
        constexpr int PART = 2 * PAGE_BLOCKS * kv_block_bytes(D, Q8) / WARPS;
        if (end == length) prefetch(a.keys(span.slot, split, kv_head) + warp_id() * PART, PART);
        if (SPANS == Spans::LONG && group.count() > MAX_QUERY_GROUP) {
            pdl_wait();
            pdl_trigger();
            const auto softmax = attend_many_queries<D, Q8>(span.slot, group, first, split, splits);
            group.store_partials(out, softmax, first + 16 * warp_id(), split, splits);
        } else {
            const Context<SPANS == Spans::SPARSE> context = {a, span.slot, kv_head, end, a.index.chosen[row]};
            const auto softmax = attend_few_queries<D, Q8>(context, group, split, splits);
            group.store_partials(out, softmax, 0, split, splits, warp_id() * D / WARPS);
        }
    }
    pdl_wait();
}

constexpr int MERGE_PARTS = 8;

/* A block takes one head of one row. MERGE_PARTS groups of threads each merge some splits, and the first merges those.
 */
template <int D>
__global__ void merge_splits(const __grid_constant__ Attention<float> a, Partials in, int splits) {
    __shared__ float4 sums[MERGE_PARTS][D / 4];
    __shared__ float2 weights[MERGE_PARTS];
    const int row = blockIdx.y, head = blockIdx.x, part = threadIdx.x / (D / 4), column = threadIdx.x % (D / 4);
    const Span span = a.pass->span_at(row);
    const bool real = row < a.pass->n_rows;
    const int used = a.op.cache ? splits : min(splits, DIV_UP(keys_seen(a.op, span.position(row)), PAGE_TOKENS));
    if (real || blockIdx.x == 0) pdl_wait();
    pdl_trigger();
    if (!real) return;

    float gates[4];
#pragma unroll
    for (int i = 0; i < 4; i++) gates[i] = a.op.gated ? a.q[row][(2 * head + 1) * D + 4 * column + i] : INFINITY;
    PartialSoftmax merged;
#pragma unroll 4
    for (int split = part; split < used; split += MERGE_PARTS) {
        const size_t at = ((size_t)row * a.op.heads + head) * splits + split;
        merged.add({((const float4 *)in.sums)[at * (D / 4) + column], in.weights[at].x, in.weights[at].y});
    }
    sums[part][column] = merged.sums;
    if (column == 0) weights[part] = {merged.best, merged.total};
    __syncthreads();
    if (part) return;
#pragma unroll
    for (int i = 1; i < MERGE_PARTS; i++) merged.add({sums[i][column], weights[i].x, weights[i].y});
    const float4 y = merged.sums * (1 / merged.total);
    ((uint2 *)a.out.at(row, head * D))[column] = {pack(y.x * sigmoid(gates[0]), y.y * sigmoid(gates[1])),
                                                  pack(y.z * sigmoid(gates[2]), y.w * sigmoid(gates[3]))};
}

void merge_partials(const Gpu &gpu, const Attention<float> &a, int rows, const Partials &partials, int splits) {
    with_head_dim(a.op, [&](auto head_dim) {
        gpu.launch_pdl(merge_splits<head_dim>, {dim3(a.op.heads, rows), MERGE_PARTS * head_dim / 4}, a, partials,
                       splits);
    });
}

/* Up to so many rows, Hopper's kernel is the faster for short spans too, since it has more pages in flight. It takes
 * 18% less time for one row of the 35B-A3B at a depth of 65,536, and 8% more for 32 rows at 1,024. With 8-bit
 * KV it gains 16% on the 35B-A3B, but has not been shown to keep up on the 27B. */
constexpr int HOPPER_ROWS = 16;

void attend_decode(const Gpu &gpu, const Attention<float> &a, int most_rows, int most_in_span,
                   const Partials &partials) {
    if (a.op.indexer.heads) index_choose(gpu, a, 0, most_rows, false);
    const bool long_spans = most_in_span * a.op.heads / a.op.kv_heads > MAX_QUERY_GROUP;
    with_kv_shape(a, [&](auto head_dim, auto q8) {
        constexpr int D = head_dim;
        constexpr size_t FEW_BYTES = sizeof(FewQueriesShared<D, q8>), MANY_BYTES = sizeof(ManyQueriesShared<D, q8>);
        const auto launch = [&](auto kernel, size_t shared) {
            gpu.launch_pdl(kernel, {2 * gpu.n_sms, THREADS, shared}, a, partials);
        };
        if (a.op.indexer.heads) launch(attend_splits<D, q8, Spans::SPARSE>, FEW_BYTES);
        else if (gpu.has_wgmma && (long_spans || (!q8 && most_rows <= HOPPER_ROWS)))
            attend_decode_hopper(gpu, a, partials);
        else if (!long_spans) launch(attend_splits<D, q8, Spans::SHORT>, FEW_BYTES);
        else launch(attend_splits<D, q8, Spans::LONG>, std::max(FEW_BYTES, MANY_BYTES));
    });
    merge_partials(gpu, a, most_rows, partials, attention_splits(a.op));
}
