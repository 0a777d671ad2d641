/* Prefill attention in FlashAttention-3's design. A producer warpgroup copies pages of K and V into a ring in shared
 * memory. Two consumer warpgroups each take 64 queries that share a KV head, and multiply by wgmma: while a consumer
 * works out one page's softmax, the tensor cores add up the values of the page before.
 *
 * FlashAttention-3's ping-pong between the consumers gained nothing here.
 * Pages lie anywhere in memory, which no TMA tensor map describes, so the producer swizzles them with cp.async. */
#include "backend/cuda/ops/barrier.cuh"
#include "backend/cuda/ops/hopper/wgmma.cuh"
#include "backend/cuda/ops/softmax.cuh"

constexpr int CONSUMERS = HOPPER_QUERIES / 64, THREADS = (1 + CONSUMERS) * WARPGROUP_THREADS;
constexpr int STAGES = 5; /* each a page's keys or values */

template <int D>
struct Shared {
    SwizzledTile<64, D> queries[CONSUMERS];
    SwizzledTile<PAGE_TOKENS, D> ring[STAGES];
    uint64_t filled[STAGES], emptied[STAGES];
};

/* A place in the ring. It carries the first page's keys, and from then on each page's keys before the values of the
 * page before. */
template <int D>
struct Cursor {
    Shared<D> &shared;
    int index = 0, round = 0;

    __device__ SwizzledTile<PAGE_TOKENS, D> &tile() const { return shared.ring[index]; }
    __device__ MBarrier full() const { return {shared_address(shared.filled + index)}; }
    __device__ MBarrier empty() const { return {shared_address(shared.emptied + index)}; }

    /* Returns this place, and moves on to the next. */
    __device__ Cursor take() {
        const Cursor taken = *this;
        if (++index == STAGES) index = 0, round++;
        return taken;
    }
};

/* The pages that a block attends to: every gridDim.z-th from blockIdx.z on, as far as `end` positions. */
struct Pages {
    int end;

    __device__ int count() const { return DIV_UP(DIV_UP(end, PAGE_TOKENS) - (int)blockIdx.z, (int)gridDim.z); }
    __device__ int at(int nth) const { return blockIdx.z + nth * gridDim.z; }
};

template <int D>
DEVICE void produce(Cursor<D> cursor, const Attention<bf16> &a, int slot, Pages pages) {
    constexpr int STEP = WARPGROUP_THREADS / 8;
    const int first_row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    const auto copy = [&](const bf16 *from, int nth) {
        const Cursor<D> to = cursor.take();
        const int n_keys = pages.end - pages.at(nth) * PAGE_TOKENS; /* later positions hold anything, and are zeroed */
        if (to.round) to.empty().wait(to.round - 1);
#pragma unroll
        for (int row = 0; row < PAGE_TOKENS; row += STEP)
#pragma unroll
            for (int panel = 0; panel < D / 64; panel++)
                copy_or_zero_start(to.tile().at(first_row, column) + (panel * PAGE_TOKENS + row) * 8,
                                   from + (first_row + row) * D + 64 * panel + column, first_row + row < n_keys);
        to.full().arrive_when_copied();
    };
    const bf16 *earlier = nullptr;
#pragma unroll 1
    for (int nth = 0; nth <= pages.count(); nth++) {
        const bf16 *keys = nth < pages.count() ? (const bf16 *)a.keys(slot, pages.at(nth), blockIdx.x) : nullptr;
        if (keys) copy(keys, nth);
        if (earlier) copy(earlier + PAGE_TOKENS * D, nth - 1);
        earlier = keys;
    }
    copies_wait_all();
}

template <int D>
DEVICE void consume(Cursor<D> cursor, const QueryGroup &group, int first, int consumer, Pages pages,
                    Softmax<D, D> &softmax) {
    auto &queries = cursor.shared.queries[consumer];
    const int mine = first + warp_id() % 4 * 16, g = lane_id() / 4;
    const int seen[2] = {group.keys_seen(mine + g), group.keys_seen(mine + g + 8)};
#pragma unroll 1
    for (int row = threadIdx.x % WARPGROUP_THREADS / 8; row < 64; row += WARPGROUP_THREADS / 8)
#pragma unroll
        for (int panel = 0; panel < D / 64; panel++)
            copy_start(queries.at(row, 64 * panel + threadIdx.x % 8 * 8),
                       group.vector(first + row) + 64 * panel + threadIdx.x % 8 * 8);
    copies_wait_all();
    async_proxy_fence();
    NamedBarrier<1, 4 * CONSUMERS>::wait();

    PageScores scores;
    Fragment weights[PAGE_TOKENS / 16];
    const auto await = [&](const Cursor<D> &at) {
        at.full().wait(at.round);
        async_proxy_fence();
    };
    const auto release = [&](const Cursor<D> &at) {
        if (lane_id() == 0) at.empty().arrive();
    };
    const auto start_scores = [&](const Cursor<D> &keys) {
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < D; k += 16)
            wgmma_transposed(scores, queries.descriptor(0, k), keys.tile().descriptor(0, k), k > 0);
        wgmma_commit();
    };
    const auto start_sums = [&](const Cursor<D> &values) {
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < PAGE_TOKENS; key += 16)
            wgmma(softmax.sums, weights[key / 16], values.tile().descriptor(key, 0));
        wgmma_commit();
    };
    const auto weigh = [&](int nth) {
        const int start = pages.at(nth) * PAGE_TOKENS;
        return softmax.weigh(scores, {seen[0] - start, seen[1] - start});
    };
    const auto keep_weights = [&] {
#pragma unroll
        for (int key = 0; key < PAGE_TOKENS; key += 16)
            weights[key / 16] = fragment_of(scores[key / 8], scores[key / 8 + 1]);
    };

    const Cursor<D> first_keys = cursor.take();
    await(first_keys);
    start_scores(first_keys);
    wgmma_wait<0>(scores);
    release(first_keys);
    weigh(0);
    keep_weights();
#pragma unroll 1
    for (int nth = 1, n = pages.count(); nth < n; nth++) {
        const Cursor<D> keys = cursor.take(), values = cursor.take();
        await(keys);
        start_scores(keys);
        await(values);
        start_sums(values);
        wgmma_wait<1>(scores);
        release(keys);
        const float2 fade = weigh(nth);
        wgmma_wait<0>(softmax.sums);
        release(values);
        softmax.rescale(fade);
        keep_weights();
    }
    await(cursor);
    start_sums(cursor);
    wgmma_wait<0>(softmax.sums);
}

/* A block takes HOPPER_QUERIES of KV head blockIdx.x. The last rows see the most keys, so their blocks start first. */
template <int D>
__global__ __launch_bounds__(THREADS, 1) void attend_warpgroups(const __grid_constant__ Attention<bf16> a, Span span,
                                                                Partials out) {
    extern __shared__ __align__(1024) char memory[];
    const Cursor<D> cursor = {*(Shared<D> *)memory};
    const QueryGroup group = {a, (int)blockIdx.x, span.first_row, span.n_rows, span.pos};
    const int first = (gridDim.y - 1 - blockIdx.y) * HOPPER_QUERIES;
    const Pages pages = {group.keys_seen(first + HOPPER_QUERIES - 1)};
    if (threadIdx.x < STAGES) {
        const Cursor<D> mine = {cursor.shared, (int)threadIdx.x};
        mine.full().init(WARPGROUP_THREADS), mine.empty().init(4 * CONSUMERS);
    }
    __syncthreads();
    const int consumer = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_THREADS, 0) - 1;
    if (consumer < 0) {
        release_registers<40>();
        produce(cursor, a, span.slot, pages);
    } else {
        claim_registers<232>();
        Softmax<D, D> softmax;
        consume(cursor, group, first + 64 * consumer, consumer, pages, softmax);
        const int mine = first + 16 * (warp_id() - 4);
        if (gridDim.z == 1) group.store_outputs(a, softmax, mine);
        else group.store_partials(out, softmax, mine, blockIdx.z, gridDim.z, 0, span.first_row);
    }
}

void attend_prefill_hopper(const Gpu &gpu, const Attention<bf16> &a, Span span, const Partials &partials, int splits) {
    const dim3 grid(a.op.kv_heads, DIV_UP(span.n_rows * a.op.heads / a.op.kv_heads, HOPPER_QUERIES), splits);
    with_head_dim(a.op, [&](auto head_dim) {
        gpu.launch(attend_warpgroups<head_dim>, {grid, THREADS, sizeof(Shared<head_dim>)}, a, span, partials);
    });
}
