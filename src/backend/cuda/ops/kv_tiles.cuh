/* A page's keys and values on their way through shared memory to mma.sync, for a block of four warps: one part loads
 * while the other is used. start() commits a group of copies, and start_quarter() starts some of them. Once a thread's
 * own have come it calls prepare(), and after a __syncthreads() the part can be multiplied. Positions from the
 * context's end on hold anything in a page, so their values are zeroed. */
#pragma once

#include "backend/cuda/ops/softmax.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32;

/* A page's worth of a context. Its address comes from the page table, which is read a round before the copies need it:
 * behind them, that load takes about a microsecond. */
struct Page {
    int index;
    int n_keys;          /* from its start to the context's end */
    const char *address; /* as the table has it: adding this layer's offset would wait for the load */
};

/* The keys that some rows see through one KV head: the first `end` of the sequence or, if SPARSE, of the `chosen`
 * blocks laid end to end. Either way they come PAGE_TOKENS at a time. */
template <bool SPARSE_>
struct Context {
    static constexpr bool SPARSE = SPARSE_;

    const PagedAttention &a;
    int slot, kv_head, end;
    const char *const *chosen;

    __device__ Page page(int index) const {
        const int n_keys = end - index * PAGE_TOKENS;
        return {index, n_keys, !SPARSE && n_keys > 0 ? a.pages[slot][index] : nullptr};
    }

    /* Block `index` of a page's keys or values. */
    template <int BLOCK_BYTES>
    __device__ const char *block(KvPart part, const Page &page, int index) const {
        const int offset = (2 * kv_head + part) * PAGE_BLOCKS * BLOCK_BYTES;
        return SPARSE ? chosen[page.index * PAGE_BLOCKS + index] + offset
                      : page.address + a.page_offset + offset + index * BLOCK_BYTES;
    }
};

template <int D, bool Q8>
struct KvTiles {
    SharedTile<PAGE_TOKENS, D> tiles[2];

    /* Starts copying 16 columns of a query. */
    static __device__ void start_query(bf16 *to, const bf16 *from) {
        copy_start(to, from), copy_start(to + 8, from + 8);
    }

    template <class C>
    __device__ void start(const C &context, KvPart part, const Page &page) {
        const auto block = [&](int i) {
            return (const bf16 *)context.template block<kv_block_bytes(D, false)>(part, page, i);
        };
        const auto row = [&](int i) { return block(i / INDEX_BLOCK) + i % INDEX_BLOCK * D; };
        const int n = page.n_keys;
        if (n > 0 && C::SPARSE) tiles[part].template gather_start<THREADS>(row, n);
        if (n > 0 && !C::SPARSE) tiles[part].template fill_start<THREADS>(block(0), D, n);
        copies_commit();
    }

    /* Starts the copies of 16 positions of a dense page, and does not commit them. */
    __device__ __forceinline__ void start_quarter(const Context<false> &context, KvPart part, const Page &page,
                                                  int quarter) {
        constexpr int PER_ROW = D / 8;
        const int first = threadIdx.x / PER_ROW, column = threadIdx.x % PER_ROW * 8;
        const bf16 *from = (const bf16 *)context.block<kv_block_bytes(D, false)>(part, page, 0) + first * D + column;
#pragma unroll
        for (int i = 16 * quarter; i < 16 * quarter + 16; i += THREADS / PER_ROW) {
            if (part == VALUES)
                copy_or_zero_start(&tiles[part].at[first + i][column], from + i * D, first + i < page.n_keys);
            else if (page.n_keys > 0) copy_start(&tiles[part].at[first + i][column], from + i * D);
        }
    }

    __device__ void prepare(KvPart, int) {}

    /* Adds up the scores of the keys from `first` on. `queries(k)` is the left operand for 16 columns from k on. */
    template <int OCTETS, class F>
    __device__ __forceinline__ void score(float (&scores)[OCTETS][4], int first, F queries) const {
#pragma unroll
        for (int k = 0; k < D; k += 16) {
            const Fragment left = queries(k);
#pragma unroll
            for (int n = 0; n < OCTETS; n += 2) mma(scores + n, left, tiles[KEYS].right_transposed(first + 8 * n, k));
        }
    }

    /* Adds the weighted values' columns from `first` on to the sums. */
    template <int OCTETS, class F = NoOtherWork>
    __device__ __forceinline__ void add_values(float (&sums)[OCTETS][4], int first, const PageScores &weights,
                                               F between = {}) const {
        add_weighted(sums, weights, tiles[VALUES], first, between);
    }
};

/* With 8-bit KV, ldmatrix reads the codes as if they were pairs, and they are dequantized in registers. A lane thus
 * gets four neighbouring columns of a key, so the queries are shuffled to match, and the sums come out INTERLEAVED. */
template <int D>
struct KvTiles<D, true> {
    static constexpr int BLOCK_BYTES = kv_block_bytes(D, true), GROUPS = D / KV_GROUP;
    static constexpr int BLOCK_PAIRS = INDEX_BLOCK * GROUPS / 2; /* of scales */

    SharedTile<PAGE_TOKENS, D / 2> codes[2];
    unsigned stored_scales[2][PAGE_BLOCKS * BLOCK_PAIRS];
    KvScales key_scales[GROUPS][PAGE_TOKENS], value_scales[GROUPS][PAGE_TOKENS / 2];

    static __device__ void start_query(bf16 *to, const bf16 *from) {
        const uint4 low = ((const uint4 *)from)[0], high = ((const uint4 *)from)[1];
        ((uint4 *)to)[0] = {low.x, low.z, high.x, high.z}, ((uint4 *)to)[1] = {low.y, low.w, high.y, high.w};
    }

    template <class C>
    __device__ void start(const C &context, KvPart part, const Page &page) {
        if (page.n_keys > 0) {
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++) start_quarter(context, part, page, quarter);
        }
        copies_commit();
    }

    template <class C>
    __device__ __forceinline__ void start_quarter(const C &context, KvPart part, const Page &page, int quarter) {
        constexpr int PIECE = BLOCK_BYTES % 16 ? 4 : 16, PER_ROW = D / PIECE, STEP = THREADS / PER_ROW;
        const auto block = [&](int i) {
            return context.template block<BLOCK_BYTES>(part, page,
                                                       C::SPARSE ? min(i, (page.n_keys - 1) / INDEX_BLOCK) : i);
        };
        const int first = threadIdx.x / PER_ROW, column = threadIdx.x % PER_ROW * PIECE;
        if (page.n_keys > 0) {
#pragma unroll
            for (int i = 16 * quarter; i < 16 * quarter + 16; i += STEP) {
                const char *from = block(first / INDEX_BLOCK + i / INDEX_BLOCK) + first % INDEX_BLOCK * D + column;
                bf16 *to = &codes[part].at[first + i][column / 2];
                PIECE == 16 ? copy_start(to, from) : copy_float_start((float *)to, (const float *)from);
            }
            if (quarter == 0 && threadIdx.x < PAGE_BLOCKS * BLOCK_PAIRS)
                copy_float_start((float *)stored_scales[part] + threadIdx.x,
                                 (const float *)(block(threadIdx.x / BLOCK_PAIRS) + INDEX_BLOCK * D) +
                                     threadIdx.x % BLOCK_PAIRS);
        }
    }

    /* Lays out the two scales that this thread copied. */
    __device__ void prepare(KvPart part, int n_keys) {
        if (threadIdx.x >= PAGE_BLOCKS * BLOCK_PAIRS) return;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int key = (2 * threadIdx.x + i) / GROUPS, group = (2 * threadIdx.x + i) % GROUPS;
            const auto scales = KvScales::of(
                key < n_keys ? permute_bytes(stored_scales[part][threadIdx.x], 0, i ? 0x3232 : 0x1010) : 0);
            KvScales &pair = value_scales[group][key / 2];
            if (part == KEYS) key_scales[group][key] = scales;
            else ((uint16_t *)&pair.factor)[key % 2] = scales.factor, ((uint16_t *)&pair.bias)[key % 2] = scales.bias;
        }
    }

    template <int OCTETS, class F>
    __device__ __forceinline__ void score(float (&scores)[OCTETS][4], int first, F queries) const {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            Fragment left[KV_GROUP / 16];
#pragma unroll
            for (int i = 0; i < KV_GROUP / 16; i++) left[i] = queries(group * KV_GROUP + 16 * i);
#pragma unroll
            for (int n = 0; n < OCTETS; n++) {
                const KvScales scales = key_scales[group][first + 8 * n + lane_id() / 4];
                const Fragment four = load_matrices<false>(
                    &codes[KEYS].at[first + 8 * n + lane_id() % 8][group * KV_GROUP / 2 + lane_id() / 8 * 8]);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    mma(scores[n], left[i], scales.two<0, 1>(four.r[i]), scales.two<2, 3>(four.r[i]));
            }
        }
    }

    template <int OCTETS, class F = NoOtherWork>
    __device__ __forceinline__ void add_values(float (&sums)[OCTETS][4], int first, const PageScores &weights,
                                               F between = {}) const {
#pragma unroll
        for (int key = 0; key < PAGE_TOKENS; key += 32) {
            const Fragment left[2] = {fragment_of(weights[key / 8], weights[key / 8 + 1]),
                                      fragment_of(weights[key / 8 + 2], weights[key / 8 + 3])};
            KvScales scales[4];
#pragma unroll
            for (int n = 0; n < OCTETS; n += 2) {
                between(key / 32 * OCTETS / 2 + n / 2, PAGE_TOKENS / 32 * OCTETS / 2);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    if (8 * n % KV_GROUP == 0)
                        scales[i] = value_scales[(first + 8 * n) / KV_GROUP][key / 2 + 4 * i + lane_id() % 4];
                const Fragment four = load_matrices<true>(&codes[VALUES].at[key + lane_id()][first / 2 + 4 * n]);
#pragma unroll
                for (int i = 0; i < 4; i += 2) {
                    mma(sums[n], left[i / 2], scales[i].two<0, 2>(four.r[i]), scales[i + 1].two<0, 2>(four.r[i + 1]));
                    mma(sums[n + 1], left[i / 2], scales[i].two<1, 3>(four.r[i]),
                        scales[i + 1].two<1, 3>(four.r[i + 1]));
                }
            }
        }
    }
};
