/* FlashAttention-2 over pages of KV, with mma.sync and cp.async, for a block of four warps. attend_few_queries() has
 * them share 16 queries, and attend_many_queries() gives each its own 16. A query gets the same bits from both. */
#pragma once

#include "backend/cuda/ops/kv_tiles.cuh"

constexpr int MANY_QUERIES = 16 * WARPS;
static_assert(PAGE_TOKENS == 16 * WARPS, "each warp scores 16 keys of a page");

template <int D, bool Q8>
struct FewQueriesShared {
    KvTiles<D, Q8> kv;
    SharedTile<16, D> queries;
    float4 scores[PAGE_TOKENS / 8][32];
};

template <int D, bool Q8>
struct ManyQueriesShared {
    KvTiles<D, Q8> kv;
    SharedTile<MANY_QUERIES, D> queries;
};

static_assert(sizeof(ManyQueriesShared<256, false>) <= RTX_SHARED_LIMIT &&
              sizeof(ManyQueriesShared<256, true>) <= RTX_SHARED_LIMIT);

/* Asks for a page's keys and values to be brought into L2. */
template <int D, bool Q8, class C>
DEVICE void prefetch_page(const C &context, const Page &page) {
    constexpr int BLOCK_BYTES = kv_block_bytes(D, Q8), BLOCKS = 2 * PAGE_BLOCKS / WARPS;
    if (!C::SPARSE && page.n_keys > 0)
        prefetch(context.template block<BLOCK_BYTES>(KEYS, page, warp_id() * BLOCKS), BLOCKS * BLOCK_BYTES);
}

/* Pages split, split + splits and so on, for a group of at most 16 queries, whose last row sees the whole context. Each
 * warp scores a quarter of a page's keys, and then sums a quarter of the columns of its values. It waits for the kernel
 * ahead once it has its first addresses. */
template <int D, bool Q8, class C>
DEVICE Softmax<D, D / WARPS, Q8> attend_few_queries(const C &context, const QueryGroup &group, int split, int splits) {
    constexpr float UNIT = Q8 ? KvScales::UNIT : 1;
    auto &shared = dynamic_shared<FewQueriesShared<D, Q8>>();
    const int warp = warp_id(), g = lane_id() / 4;
    const int query = threadIdx.x / 8, column = threadIdx.x % 8 * 16;
    const bf16 *vector = group.vector(query) + column;
    Page page = context.page(split), next = context.page(split + splits);
    pdl_wait();
    pdl_trigger();
    const auto start_queries = [&] {
#pragma unroll
        for (int i = 0; i < D; i += 128)
            if (column < D) shared.kv.start_query(&shared.queries.at[query][column + i], vector + i);
    };
    if (!Q8) start_queries();
    shared.kv.start(context, KEYS, page);
    shared.kv.start(context, VALUES, page);
    if (Q8) start_queries(); /* these are plain loads, which the copies must not wait for */
    const int last = group.count() - 1;
    const int unseen[2] = {group.row(last) - group.row(g), group.row(last) - group.row(g + 8)};

    Softmax<D, D / WARPS, Q8> softmax;
    for (Page later; page.n_keys > 0; page = next, next = later) {
        later = context.page(next.index + splits);
        if (Q8) prefetch_page<D, Q8>(context, next);
        const int n_keys = page.n_keys;
        copies_wait<1>();
        shared.kv.prepare(KEYS, n_keys);
        __syncthreads();
        float mine[2][4] = {}, scores[PAGE_TOKENS / 8][4];
        shared.kv.score(mine, 16 * warp, [&](int k) { return shared.queries.left(0, k); });
#pragma unroll
        for (int n = 0; n < 2; n++) shared.scores[2 * warp + n][lane_id()] = *(float4 *)mine[n];
        __syncthreads();
        shared.kv.start(context, KEYS, next);
#pragma unroll
        for (int n = 0; n < PAGE_TOKENS / 8; n++) *(float4 *)scores[n] = shared.scores[n][lane_id()];
        softmax.rescale(softmax.weigh(scores, {n_keys - unseen[0], n_keys - unseen[1]}, UNIT));
        copies_wait<1>();
        shared.kv.prepare(VALUES, n_keys);
        __syncthreads();
        shared.kv.add_values(softmax.sums, warp * D / WARPS, scores);
        __syncthreads();
        shared.kv.start(context, VALUES, next);
    }
    if (Q8) softmax.rescale({UNIT, UNIT});
    return softmax;
}

/* The same pages for the group's MANY_QUERIES from `first` on. Each page is read once for all of them. */
template <int D, bool Q8, class Group>
DEVICE Softmax<D, D, Q8> attend_many_queries(int slot, const Group &group, int first, int split, int splits) {
    constexpr float UNIT = Q8 ? KvScales::UNIT : 1;
    auto &shared = dynamic_shared<ManyQueriesShared<D, Q8>>();
    const Context<false> context = {group.a, slot, group.kv_head, group.keys_seen(first + MANY_QUERIES - 1)};
    const int mine = first + 16 * warp_id(), g = lane_id() / 4;
    const int seen[2] = {group.keys_seen(mine + g), group.keys_seen(mine + g + 8)};
    Page page = context.page(split), next = context.page(split + splits);
    shared.kv.start(context, KEYS, page);
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const bf16 *vector = group.vector(mine + g + 8 * q);
#pragma unroll
        for (int i = 0, column = lane_id() % 4 * 16; i < D; i += 64)
            shared.kv.start_query(&shared.queries.at[16 * warp_id() + g + 8 * q][column + i], vector + column + i);
    }
    copies_commit();

    Softmax<D, D, Q8> softmax;
    for (Page later; page.n_keys > 0; page = next, next = later) {
        later = context.page(next.index + splits);
        copies_wait<0>();
        shared.kv.prepare(KEYS, page.n_keys);
        __syncthreads();
        shared.kv.start(context, VALUES, page);
        PageScores scores = {};
        if (mine < group.count()) {
            shared.kv.score(scores, 0, [&](int k) { return shared.queries.left(16 * warp_id(), k); });
            group.hide_early_keys(scores, page.index, mine);
        }
        copies_wait<0>();
        shared.kv.prepare(VALUES, page.n_keys);
        __syncthreads();
        shared.kv.start(context, KEYS, next);
        if (mine >= group.count()) continue;
        const int start = page.index * PAGE_TOKENS;
        softmax.rescale(softmax.weigh(scores, {seen[0] - start, seen[1] - start}, UNIT));
        shared.kv.add_values(softmax.sums, 0, scores);
    }
    __syncthreads(); /* the caller may use shared memory again */
    if (Q8) softmax.rescale({UNIT, UNIT});
    return softmax;
}
