/* FlashAttention-2 over pages of KV, with mma.sync and cp.async, for a block of four warps. attend_few_queries() has
 * them share 16 queries, and attend_many_queries() gives each its own 16. A query gets the same bits from both. */
#pragma once

#include "backend/cuda/ops/kv_tiles.cuh"

constexpr int MANY_QUERIES = 16 * WARPS;
static_assert(PAGE_TOKENS == 16 * WARPS, "each warp scores 16 keys of a page");

template <int D, bool Q8>
struct FewQueriesShared {
    KvTiles<D, Q8> kv[Q8 ? 2 : 1]; /* 8-bit KV leaves room for the next page, which halves the barriers */
    SharedTile<16, D> queries;
    float4 scores[PAGE_TOKENS / 8][32];
};

template <int D, bool Q8>
struct ManyQueriesShared {
    KvTiles<D, Q8> kv;
    SharedTile<MANY_QUERIES, D> queries;
};

static_assert(sizeof(ManyQueriesShared<256, false>) <= RTX_SHARED_LIMIT &&
              sizeof(FewQueriesShared<256, true>) <= RTX_SHARED_LIMIT);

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
            if (column < D) KvTiles<D, Q8>::start_query(&shared.queries.at[query][column + i], vector + i);
    };
    if (!Q8) start_queries();
    shared.kv[0].start(context, KEYS, page), shared.kv[0].start(context, VALUES, page);
    if (Q8) start_queries(); /* these are plain loads, which the copies must not wait for */
    const int last = group.count() - 1;
    const int unseen[2] = {group.row(last) - group.row(g), group.row(last) - group.row(g + 8)};

    Softmax<D, D / WARPS, Q8> softmax;
    for (int buffer = 0; page.n_keys > 0; buffer ^= Q8) {
        auto &kv = shared.kv[buffer], &other = shared.kv[buffer ^ Q8];
        const Page later = context.page(next.index + splits);
        copies_wait<Q8 ? 0 : 1>();
        kv.prepare(KEYS, page.n_keys), kv.prepare(VALUES, page.n_keys);
        __syncthreads();
        if (Q8) other.start(context, KEYS, next), other.start(context, VALUES, next);
        float mine[2][4] = {}, scores[PAGE_TOKENS / 8][4];
        kv.score(mine, 16 * warp, [&](int k) { return shared.queries.left(0, k); });
#pragma unroll
        for (int n = 0; n < 2; n++) shared.scores[2 * warp + n][lane_id()] = *(float4 *)mine[n];
        __syncthreads();
        if (!Q8) kv.start(context, KEYS, next);
#pragma unroll
        for (int n = 0; n < PAGE_TOKENS / 8; n++) *(float4 *)scores[n] = shared.scores[n][lane_id()];
        const int seen[2] = {page.n_keys - unseen[0], page.n_keys - unseen[1]};
        softmax.rescale(last < 8 ? softmax.template weigh<1>(scores, seen, UNIT) : softmax.weigh(scores, seen, UNIT));
        if (!Q8) copies_wait<1>(), __syncthreads();
        kv.add_values(softmax.sums, warp * D / WARPS, scores);
        if (!Q8) __syncthreads(), kv.start(context, VALUES, next);
        page = next, next = later;
    }
    if (Q8) __syncthreads(); /* the caller may use shared memory again */
    if (Q8) softmax.rescale({UNIT, UNIT});
    return softmax;
}

/* The same pages for the group's MANY_QUERIES from `first` on. Each page is read once for all of them.
 * A burst of copies holds a warp up. Where the pages come from L2 there is time to SPREAD them among the MMAs,
 * which gains 8% on an H200. */
template <int D, bool Q8, bool SPREAD = false, class Group>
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

    Softmax<D, D, Q8> softmax;
    const bool works = SPREAD || mine < group.count();
    const auto spread = [&](KvPart part, const Page &from, int step, int steps) INLINED {
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++)
            if (SPREAD && step == (2 * quarter + 1) * steps / 10) shared.kv.start_quarter(context, part, from, quarter);
    };
    for (Page later; page.n_keys > 0; page = next, next = later) {
        later = context.page(next.index + splits);
        copies_wait_all();
        shared.kv.prepare(KEYS, page.n_keys);
        __syncthreads();
        if (!SPREAD) shared.kv.start(context, VALUES, page);
        PageScores scores = {};
        if (works) {
            shared.kv.score(scores, 0, [&](int k) INLINED {
                spread(VALUES, page, k / 16, D / 16);
                return shared.queries.left(16 * warp_id(), k);
            });
            group.hide_early_keys(scores, page.index, mine);
        }
        const int start = page.index * PAGE_TOKENS;
        const auto weigh = [&]() INLINED {
            softmax.rescale(softmax.weigh(scores, {seen[0] - start, seen[1] - start}, UNIT));
        };
        if (SPREAD) weigh();
        copies_wait_all();
        shared.kv.prepare(VALUES, page.n_keys);
        __syncthreads();
        if (!SPREAD) shared.kv.start(context, KEYS, next);
        if (!works) continue;
        if (!SPREAD) weigh();
        shared.kv.add_values(softmax.sums, 0, scores,
                             [&](int step, int steps) INLINED { spread(KEYS, next, step, steps); });
    }
    copies_wait_all();
    __syncthreads(); /* the caller may use shared memory again */
    if (Q8) softmax.rescale({UNIT, UNIT});
    return softmax;
}
