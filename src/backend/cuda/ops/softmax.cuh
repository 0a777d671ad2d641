/* FlashAttention's online softmax, in a warp's accumulators, and the ways in which its results leave them. */
#pragma once

#include "backend/cuda/ops/attention.cuh"
#include "backend/cuda/ops/device.cuh"

/* The scales of two 8-bit keys or values. As in codes.cuh, a byte is used as a subnormal bf16, so one multiply-add
 * gives both numbers over UNIT. */
struct alignas(8) KvScales {
    static constexpr float UNIT = 0x1p33f;

    unsigned factor, bias;

    static __device__ KvScales of(unsigned pair) {
        return {multiply_pairs(pair, constant_pair(0x1p100f, 0x1p100f)),
                multiply_pairs(pair, constant_pair(-128 / UNIT, -128 / UNIT))};
    }

    /* Dequantizes bytes A and B of four. */
    template <int A, int B>
    __device__ unsigned two(unsigned four) const {
        return as_bits(__hfma2(as_pair(permute_bytes(four, 0, 0x4040 | B << 8 | A)), as_pair(factor), as_pair(bias)));
    }
    __device__ uint4 eight(unsigned low, unsigned high) const {
        return {two<0, 1>(low), two<2, 3>(low), two<0, 1>(high), two<2, 3>(high)};
    }
};

using PageScores = float[PAGE_TOKENS / 8][4];

/* The running softmax of 16 queries, and COLUMNS of their weighted sums of values. Index 0 is about query g and index 1
 * about query g + 8. A page that is wholly masked for a query leaves its bits as they were. If INTERLEAVED,
 * the two accumulators of 16 columns hold the even ones and the odd ones. */
template <int D, int COLUMNS, bool INTERLEAVED = false>
struct Softmax {
    float best[2] = {-1e30f, -1e30f}; /* in units of log 2 */
    float total[2] = {};              /* this lane's part */
    float sums[COLUMNS / 8][4] = {};

    /* Turns a page's scores into weights, and returns what each query's sums must now be multiplied by. Query q sees
     * the first seen[q] keys of the page, and seen[0] is the smaller. The scores are over `unit`. If QUERIES is 1,
     * query 1 is not wanted, and its sums become anything. */
    template <int QUERIES = 2, int OCTETS>
    __device__ float2 weigh(float (&scores)[OCTETS][4], const int (&seen)[2], float unit = 1) {
        const float scale = 1.44269504f / sqrtf(D) * unit;
        if (seen[0] < 8 * OCTETS) {
#pragma unroll
            for (int i = 0; i < 4 * OCTETS; i++)
                if (i / 4 * 8 + lane_id() % 4 * 2 + i % 2 >= seen[i / 2 % 2]) scores[i / 4][i % 4] = -INFINITY;
        }
        float fade[2] = {1, 1};
#pragma unroll
        for (int q = 0; q < QUERIES; q++) {
            float top = -INFINITY, sum = 0;
#pragma unroll
            for (int n = 0; n < OCTETS; n++) top = fmaxf(top, fmaxf(scores[n][2 * q], scores[n][2 * q + 1]));
            top = fmaxf(best[q], lanes_max<4>(top) * scale);
            fade[q] = power_of_2(best[q] - top);
            best[q] = top;
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++) {
                float &score = scores[i / 2][2 * q + i % 2];
                sum += score = power_of_2(fmaf(score, scale, -top));
            }
            total[q] = fmaf(total[q], fade[q], sum);
        }
        return {fade[0], fade[1]};
    }

    __device__ void rescale(float2 fade) {
        if (!__any_sync(ALL_LANES, fade.x * fade.y != 1)) return; /* nearly always, in a long context */
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i++) sums[i / 4][i % 4] *= i / 2 % 2 ? fade.y : fade.x;
    }

    /* These two return this lane's nth pair of neighbouring sums for query q, and the first one's column. */
    __device__ float2 pair(int q, int n) const {
        return INTERLEAVED ? float2{sums[n & ~1][2 * q + n % 2], sums[n | 1][2 * q + n % 2]}
                           : float2{sums[n][2 * q], sums[n][2 * q + 1]};
    }
    static __device__ int column(int n) {
        return INTERLEAVED ? n / 2 * 16 + lane_id() % 4 * 4 + n % 2 * 2 : 8 * n + lane_id() % 4 * 2;
    }
};

struct NoOtherWork {
    __device__ void operator()(int, int) const {}
};

/* Adds the weighted values' columns from `first` on to the sums. `between(step, steps)` comes before each step. */
template <int OCTETS, int D, class F = NoOtherWork>
DEVICE void add_weighted(float (&sums)[OCTETS][4], const PageScores &weights, const SharedTile<PAGE_TOKENS, D> &values,
                         int first, F between = {}) {
#pragma unroll
    for (int key = 0; key < PAGE_TOKENS; key += 16) {
        const Fragment left = fragment_of(weights[key / 8], weights[key / 8 + 1]);
#pragma unroll
        for (int n = 0; n < OCTETS; n += 2) {
            between(key / 16 * OCTETS / 2 + n / 2, PAGE_TOKENS / 16 * OCTETS / 2);
            mma(sums + n, left, values.right(key, first + 8 * n));
        }
    }
}

/* Writes a warp's columns of its query q, as partial `at`. */
template <int D, int COLUMNS, bool INTERLEAVED>
DEVICE void store_partial(const Partials &out, const Softmax<D, COLUMNS, INTERLEAVED> &softmax, int q, bool real,
                          size_t at, int first_column) {
    const float total = lanes_sum<4>(softmax.total[q]);
    if (!real) return;
    if (first_column == 0 && lane_id() % 4 == 0) out.weights[at] = {softmax.best[q], total};
    float *sums = out.sums + at * D + first_column;
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; n += 2) {
        const float2 x = softmax.pair(q, n), y = softmax.pair(q, n + 1);
        if (INTERLEAVED) *(float4 *)(sums + softmax.column(n)) = {x.x, x.y, y.x, y.y};
        else *(float2 *)(sums + softmax.column(n)) = x, *(float2 *)(sums + softmax.column(n + 1)) = y;
    }
}

constexpr unsigned OPEN_GATES = 0x7f807f80; /* two bf16 infinities, whose sigmoid is 1 */

DEVICE unsigned gated_pair(float2 sums, float factor, unsigned gates) {
    return pack(sums.x * factor * sigmoid(unpack(gates).x), sums.y * factor * sigmoid(unpack(gates).y));
}

/* Writes a warp's columns of its query q, as one head of a prompt's row. */
template <int D, int COLUMNS, bool INTERLEAVED>
DEVICE void store_gated(const Attention<bf16> &a, const Softmax<D, COLUMNS, INTERLEAVED> &softmax, int q, bool real,
                        int row, int head, int first_column) {
    const float factor = 1 / lanes_sum<4>(softmax.total[q]);
    if (!real) return;
    const bf16 *from = a.q[row] + (2 * head + 1) * D + first_column;
    bf16 *to = a.out.at(row, head * D + first_column);
    unsigned gates[COLUMNS / 8];
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; n++)
        gates[n] = a.op.gated ? *(const unsigned *)(from + softmax.column(n)) : OPEN_GATES;
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; n++)
        *(unsigned *)(to + softmax.column(n)) = gated_pair(softmax.pair(q, n), factor, gates[n]);
}

/* Four columns of a softmax-weighted sum over some of the keys. */
struct PartialSoftmax {
    float4 sums = {};
    float best = -1e30f, total = 0;

    __device__ void add(const PartialSoftmax &other) {
        const float top = fmaxf(best, other.best), mine = power_of_2(best - top), its = power_of_2(other.best - top);
        *this = {multiply_add(other.sums, its, sums * mine), top, fmaf(other.total, its, total * mine)};
    }
};

/* GQA packing: the queries that share a KV head, from some rows of a pass, counted by row and then by head. */
struct QueryGroup {
    const PagedAttention &a;
    int kv_head;
    int first_row, n_rows;
    int first_position;

    __device__ int heads() const { return a.op.heads / a.op.kv_heads; }
    __device__ int count() const { return n_rows * heads(); }

    /* A query past the last stands for one of the last row. */
    __device__ int row(int query) const { return first_row + min(query / heads(), n_rows - 1); }
    __device__ int head(int query) const { return kv_head * heads() + query % heads(); }
    __device__ int keys_seen(int query) const { return first_position + row(query) - first_row + 1; }
    __device__ const bf16 *vector(int query) const { return a.queries[row(query)] + head(query) * a.op.head_dim; }
    __device__ void hide_early_keys(PageScores &, int page, int first_query) const {} /* there is no sliding window */

    /* Writes a warp's 16 queries from `first` on, as split `split` of `splits`. The partials start with those of row
     * `base_row`. */
    template <class S>
    __device__ void store_partials(const Partials &out, const S &softmax, int first, int split, int splits,
                                   int first_column = 0, int base_row = 0) const {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const int query = first + lane_id() / 4 + 8 * q;
            const int at = ((row(query) - base_row) * a.op.heads + head(query)) * splits + split;
            store_partial(out, softmax, q, query < count(), at, first_column);
        }
    }

    /* Writes them as a prompt's outputs. */
    template <class S>
    __device__ void store_outputs(const Attention<bf16> &to, const S &softmax, int first, int first_column = 0) const {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const int query = first + lane_id() / 4 + 8 * q;
            store_gated(to, softmax, q, query < count(), row(query), head(query), first_column);
        }
    }
};
