/* Paged attention in FlashAttention-3's design, for prefill and for most decode passes. A producer warpgroup brings
 * pages of K and V into a ring in shared memory: by TMA, or with 8-bit KV by dequantizing them. Two consumer warpgroups
 * each take 64 queries that share a KV head. A query gets the same bits as from ops/flash_attention.cuh. */
#include "backend/cuda/ops/hopper/flash_attention.cuh"
#include "backend/cuda/ops/hopper/tensor_map.cuh"

constexpr int CONSUMERS = HOPPER_QUERIES / 64, THREADS = (1 + CONSUMERS) * WARPGROUP_THREADS;

/* HOPPER_QUERIES of a group from `first` on, and their pages: every splits-th from `split` on. */
struct Item {
    QueryGroup group;
    int slot, first, split, splits;

    __device__ int end() const { return group.keys_seen(first + HOPPER_QUERIES - 1); }
    __device__ int n_pages() const { return DIV_UP(DIV_UP(end(), PAGE_TOKENS) - split, splits); }
    __device__ int page(int nth) const { return split + nth * splits; }
    __device__ const char *keys(int nth) const { return group.a.keys(slot, page(nth), group.kv_head); }
};

/* In prefill a block has one item. The last rows see the most keys, so their blocks start first. */
struct PrefillItems {
    static constexpr bool PREFILL = true;

    Attention<bf16> a;
    Span span;

    template <class F>
    __device__ __forceinline__ void for_each(F f) const {
        const int first = (gridDim.y - 1 - blockIdx.y) * HOPPER_QUERIES;
        f({{a, (int)blockIdx.x, span.first_row, span.n_rows, span.pos},
           span.slot,
           first,
           (int)blockIdx.z,
           (int)gridDim.z});
    }
};

/* In decode the items of all the spans are dealt out among the blocks. Those that read the same pages run together. */
struct DecodeItems {
    static constexpr bool PREFILL = false;

    PagedAttention a;

    template <class F>
    __device__ __forceinline__ void for_each(F f) const {
        const int splits = attention_splits(a.op);
#pragma unroll 1
        for (int index = 0, at = blockIdx.x; index < a.pass->n_spans; index++) {
            const Span &span = a.pass->spans[index];
            const int tiles = DIV_UP(span.n_rows * (a.op.heads / a.op.kv_heads), HOPPER_QUERIES);
            const int n = tiles * a.op.kv_heads * min(splits, DIV_UP(span.pos + span.n_rows, PAGE_TOKENS));
#pragma unroll 1
            for (; at < n; at += gridDim.x) {
                const QueryGroup group = {a, at / tiles % a.op.kv_heads, span.first_row, span.n_rows, span.pos};
                const Item item = {group, span.slot, at % tiles * HOPPER_QUERIES, at / tiles / a.op.kv_heads, splits};
                if (item.n_pages() > 0) f(item);
            }
            at -= n;
        }
    }
};

/* Each producer warp's quarter of a page's 8-bit keys and of its values, as they lie in the page. */
template <int D>
struct Staging {
    static constexpr int BYTES = PAGE_BLOCKS / 4 * kv_block_bytes(D, true);

    alignas(16) char codes[2][4][BYTES];
    uint64_t arrived[2][4];
};

template <int D, bool Q8>
struct Shared {
    using Tile = SwizzledTile<PAGE_TOKENS, D>;
    using Ring = ::Ring<Tile, Q8 ? 4 : 5>;

    SwizzledTile<64, D> queries[CONSUMERS];
    Ring ring;
    std::conditional_t<Q8, Staging<D>, char> staging;
};

/* Pages lie anywhere, so their tensor map spans the address space. Its axes are a page's rows and panels, and then the
 * low and high bits of its distance from ORIGIN, in units of ORIGIN. */
struct PageMap {
    static constexpr size_t ORIGIN = 128, LOW = 1 << 30;

    CUtensorMap map;

    static PageMap describe(int head_dim) {
        return {tensor_map((void *)ORIGIN, 64,
                           {{PAGE_TOKENS, head_dim * sizeof(bf16), PAGE_TOKENS},
                            {head_dim / 64u, 64 * sizeof(bf16), head_dim / 64},
                            {LOW, ORIGIN, 1},
                            {1 << 20, LOW * ORIGIN, 1}})};
    }

    /* Positions from `n_keys` on hold anything. The box is moved so that they fall outside the tensor, and are zeros.
     */
    template <int D>
    __device__ void copy(MBarrier barrier, SwizzledTile<PAGE_TOKENS, D> &to, const char *from, int n_keys) const {
        const int missing = max(PAGE_TOKENS - n_keys, 0);
        const size_t units = ((size_t)from - missing * D * sizeof(bf16)) / ORIGIN - 1;
        barrier.expect(sizeof to);
        copy_box(barrier, &to, map, 0, missing, 0, units % LOW, units / LOW);
    }
};

/* The first producer warp's work for an item with 16-bit KV. */
template <int D, class Cursor>
DEVICE void copy_pages(Cursor &cursor, const PageMap &pages, const Item &item) {
    const int n = item.n_pages(), end = item.end();
    const auto copy = [&](const char *from, int nth) {
        const Cursor to = cursor.take_empty();
        pages.copy(to.full(), to.stage(), from, end - item.page(nth) * PAGE_TOKENS);
    };
    const char *keys = item.keys(0);
    copy(keys, 0);
#pragma unroll 1
    for (int nth = 0; nth < n; nth++) {
        const char *values = keys + PAGE_TOKENS * D * sizeof(bf16);
        if (nth + 1 < n) copy(keys = item.keys(nth + 1), nth + 1);
        copy(values, nth);
    }
}

/* A producer warp dequantizes its 16 rows of a tile. A lane takes 16 codes at a time, and eight lanes take them from
 * two rows and groups, so that no bank is used twice. */
template <int D>
DEVICE void dequantize_rows(const char *from, SwizzledTile<PAGE_TOKENS, D> &to, int n_keys) {
    constexpr int GROUPS = D / KV_GROUP, BLOCK_BYTES = kv_block_bytes(D, true);
    const int odd = lane_id() / 4 % 2, group = (lane_id() / 8 ^ odd) % GROUPS;
    const int first = lane_id() / 8 / GROUPS * 2 + odd, column = group * KV_GROUP + lane_id() % 4 * 16;
    constexpr int STEP = 8 / GROUPS, STEPS = 16 / STEP, AHEAD = MIN(STEPS, 4);
    uint4 codes[STEPS];
    unsigned stored[STEPS];
#pragma unroll
    for (int i = -AHEAD; i < STEPS; i++) { /* the compiler would not move a load above a store */
        if (i >= 0) {
            const int row = 16 * warp_id() + first + i * STEP;
            const auto scales = KvScales::of(row < n_keys ? permute_bytes(stored[i], 0, 0x1010) : 0);
            uint4 *piece = to.at(16 * warp_id() + first + i * STEP % 8, column) + i * STEP / 8 * 64;
            *piece = scales.eight(codes[i].x, codes[i].y);
            *(to.at(16 * warp_id() + first + i * STEP % 8, column + 8) + i * STEP / 8 * 64) =
                scales.eight(codes[i].z, codes[i].w);
        }
        if (i + AHEAD >= STEPS) continue;
        const int next = i + AHEAD, in_block = first % INDEX_BLOCK + next * STEP % INDEX_BLOCK;
        const char *block = from + (first / INDEX_BLOCK + next * STEP / INDEX_BLOCK) * BLOCK_BYTES;
        const uint2 *halves = (const uint2 *)(block + in_block * D + column);
        stored[next] = ((const uint16_t *)(block + INDEX_BLOCK * D))[in_block * GROUPS + group];
        codes[next] =
            BLOCK_BYTES % 16 ? uint4{halves[0].x, halves[0].y, halves[1].x, halves[1].y} : *(const uint4 *)halves;
    }
}

/* A producer warp's work for an item with 8-bit KV. `round` counts the pages that have been through its staging. */
template <int D, class Cursor>
DEVICE void dequantize_pages(Cursor &cursor, Staging<D> &staging, int &round, const Item &item) {
    constexpr int BYTES = Staging<D>::BYTES;
    const int n = item.n_pages(), end = item.end(), warp = uniform_warp_id();
    const auto arrived = [&](int part) { return MBarrier{shared_address(&staging.arrived[part][warp])}; };
    const auto start = [&](int part, const char *keys) {
        arrived(part).expect(BYTES);
        arrived(part).copy(shared_address(staging.codes[part][warp]), keys + (4 * part + warp) * BYTES, BYTES);
    };
    const char *keys = item.keys(0), *next = n > 1 ? item.keys(1) : nullptr;
    start(KEYS, keys), start(VALUES, keys);
#pragma unroll 1
    for (int nth = 0; nth <= n; nth++) {
        const char *later = nth + 2 < n ? item.keys(nth + 2) : nullptr;
#pragma unroll 1
        for (int part = nth == n ? VALUES : KEYS; part <= (nth ? VALUES : KEYS); part++) {
            const Cursor to = cursor.take_empty();
            arrived(part).wait(round + nth - part);
            dequantize_rows<D>(staging.codes[part][warp], to.stage(), end - item.page(nth - part) * PAGE_TOKENS);
            __syncwarp();
            if (const char *following = part == KEYS ? next : keys) start(part, following);
            async_proxy_fence();
            __syncwarp();
            if (lane_id() == 0) to.full().arrive();
        }
        if (later) prefetch(later + 2 * warp * BYTES, 2 * BYTES);
        keys = next, next = later;
    }
    round += n;
}

/* Calls f(query, its row in the tile, column) for this lane's share of the 16-byte pieces of its warp's queries. */
template <int D, class F>
DEVICE void for_each_piece(int first, F f) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
        const int row = warp_id() % 4 * 16 + lane_id() / 8 + i;
#pragma unroll
        for (int panel = 0; panel < D / 64; panel++) f(first + row, row, 64 * panel + lane_id() % 8 * 8);
    }
}

/* Gates a warp's results and writes them. They pass through the tile that holds their gates, to leave in whole lines.
 */
template <int D>
DEVICE void store_outputs(const Attention<bf16> &a, const QueryGroup &group, int first, const Softmax<D, D> &softmax,
                          SwizzledTile<64, D> &tile) {
    const float factors[2] = {1 / lanes_sum<4>(softmax.total[0]), 1 / lanes_sum<4>(softmax.total[1])};
    copies_wait_all();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < D; column += 16) {
        bf16 *mine = matrix_row<false>(tile, warp_id() % 4 * 16, column);
        Fragment f = load_matrices<false>(mine);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            f.r[i] =
                gated_pair(softmax.pair(i % 2, column / 8 + i / 2), factors[i % 2], a.op.gated ? f.r[i] : OPEN_GATES);
        }
        store_matrices<false>(mine, f);
    }
    __syncwarp();
    for_each_piece<D>(first, [&](int query, int row, int column) {
        if (query < group.count())
            *(uint4 *)(a.out.at(group.row(query), group.head(query) * D) + column) = *tile.at(row, column);
    });
}

template <int D, bool Q8, class Items, class Cursor>
DEVICE void consume(Cursor &cursor, SwizzledTile<64, D> &queries, int consumer, const Items &items, const Item &item,
                    const Partials &out) {
    constexpr float UNIT = Q8 ? KvScales::UNIT : 1;
    const QueryGroup &group = item.group;
    const int first = item.first + 64 * consumer, mine = first + warp_id() % 4 * 16, g = lane_id() / 4;
    const auto meet = [&] { barrier_wait(1 + consumer, WARPGROUP_THREADS); };
    if (!Items::PREFILL && first >= group.count()) {
        for (int i = 2 * item.n_pages(); i > 0; i--) cursor.take_full().release();
        return;
    }
    for_each_piece<D>(first, [&](int query, int row, int column) {
        copy_start(queries.at(row, column), group.vector(query) + column);
    });
    const int start = item.split * PAGE_TOKENS, step = item.splits * PAGE_TOKENS;
    const int seen[2] = {group.keys_seen(mine + g) - start, group.keys_seen(mine + g + 8) - start};
    copies_wait_all();
    async_proxy_fence();
    meet();

    Softmax<D, D> softmax;
    const auto score = [&](PageScores &scores, const auto &keys) INLINED {
#pragma unroll
        for (int k = 0; k < D; k += 16)
            wgmma_transposed(scores, queries.descriptor(0, k), keys.descriptor(0, k), k > 0);
    };
    const auto weigh = [&](PageScores &scores, int nth) INLINED {
        return softmax.weigh(scores, {seen[0] - nth * step, seen[1] - nth * step}, UNIT);
    };
    attend_tiles<PAGE_TOKENS>(cursor, item.n_pages(), Turns<1>{}, softmax, score, weigh, [&]() INLINED {
        meet();
        if constexpr (Items::PREFILL)
            if (item.splits == 1 && items.a.op.gated)
                for_each_piece<D>(first, [&](int query, int row, int column) {
                    copy_start(queries.at(row, column),
                               items.a.q[group.row(query)] + (2 * group.head(query) + 1) * D + column);
                });
    });
    if (Q8) softmax.rescale({UNIT, UNIT});
    if constexpr (Items::PREFILL)
        if (item.splits == 1) return store_outputs(items.a, group, first, softmax, queries);
    group.store_partials(out, softmax, mine, item.split, item.splits, 0, Items::PREFILL ? group.first_row : 0);
}

template <int D, bool Q8, class Items>
__global__ __launch_bounds__(THREADS, 1) void attend_warpgroups(const __grid_constant__ PageMap pages,
                                                                const __grid_constant__ Items items, Partials out) {
    auto &shared = swizzled_shared<Shared<D, Q8>>();
    typename Shared<D, Q8>::Ring::Cursor cursor = {shared.ring};
    shared.ring.init(Q8 ? 4 : 1, 4 * CONSUMERS);
    if constexpr (Q8)
        if (threadIdx.x < 8)
            MBarrier{shared_address(shared.staging.arrived[threadIdx.x / 4] + threadIdx.x % 4)}.init(1);
    __syncthreads();
    pdl_wait();
    pdl_trigger();
    const int consumer = uniform_warp_id() / 4 - 1;
    if (consumer < 0) {
        release_registers<Q8 ? 56 : 40>();
        int round = 0;
        if (Q8 || uniform_warp_id() == 0)
            items.for_each([&](const Item &item) INLINED {
                if constexpr (Q8) dequantize_pages(cursor, shared.staging, round, item);
                else copy_pages<D>(cursor, pages, item);
            });
        (void)round;
    } else {
        claim_registers<Q8 ? 224 : 232>();
        items.for_each([&](const Item &item)
                           INLINED { consume<D, Q8>(cursor, shared.queries[consumer], consumer, items, item, out); });
    }
}

template <class Items>
static void launch(const Gpu &gpu, dim3 grid, const Items &items, const Partials &partials) {
    with_kv_shape(items.a, [&](auto head_dim, auto q8) {
        static const PageMap pages = PageMap::describe(head_dim);
        gpu.launch_pdl(attend_warpgroups<head_dim, q8, Items>, {grid, THREADS, sizeof(Shared<head_dim, q8>)}, pages,
                       items, partials);
    });
}

void attend_prefill_hopper(const Gpu &gpu, const Attention<bf16> &a, Span span, const Partials &partials, int splits) {
    const dim3 grid(a.op.kv_heads, DIV_UP(span.n_rows * a.op.heads / a.op.kv_heads, HOPPER_QUERIES), splits);
    launch(gpu, grid, PrefillItems{a, span}, partials);
}

void attend_decode_hopper(const Gpu &gpu, const PagedAttention &a, const Partials &partials) {
    launch(gpu, gpu.n_sms, DecodeItems{a}, partials);
}
