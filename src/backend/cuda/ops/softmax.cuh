/* FlashAttention's online softmax, in a warp's accumulators, and the ways in which its results leave them. */
#pragma once

#include "backend/cuda/ops/attention.cuh"
#include "backend/cuda/ops/device.cuh"

using PageScores = float[PAGE_TOKENS / 8][4];

/* The running softmax of 16 queries, and COLUMNS of their weighted sums of values. Index 0 is about query g and index 1
 * about query g + 8. A page that is wholly masked for a query leaves its bits as they were. */
template <int D, int COLUMNS>
struct Softmax {
    float best[2] = {-1e30f, -1e30f}; /* in units of log 2 */
    float total[2] = {};              /* this lane's part */
    float sums[COLUMNS / 8][4] = {};

    /* Turns a page's scores into weights, and returns what each query's sums must now be multiplied by. Query q sees
     * the first seen[q] keys of the page, and seen[0] is the smaller. The scores are over `unit`. */
    __device__ float2 weigh(PageScores &scores, const int (&seen)[2], float unit = 1) {
        const float scale = 1.44269504f / sqrtf(D) * unit;
        if (seen[0] < PAGE_TOKENS) {
#pragma unroll
            for (int i = 0; i < PAGE_TOKENS / 2; i++)
                if (i / 4 * 8 + lane_id() % 4 * 2 + i % 2 >= seen[i / 2 % 2]) scores[i / 4][i % 4] = -INFINITY;
        }
        float fade[2];
#pragma unroll
        for (int q = 0; q < 2; q++) {
            float top = -INFINITY, sum = 0;
#pragma unroll
            for (int n = 0; n < PAGE_TOKENS / 8; n++) top = fmaxf(top, fmaxf(scores[n][2 * q], scores[n][2 * q + 1]));
            top = fmaxf(best[q], lanes_max<4>(top) * scale);
            fade[q] = power_of_2(best[q] - top);
            best[q] = top;
#pragma unroll
            for (int i = 0; i < PAGE_TOKENS / 4; i++) {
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

    __device__ void add_page(PageScores &scores, const int (&seen)[2], const SharedTile<PAGE_TOKENS, D> &values,
                             int first_column, float unit = 1) {
        rescale(weigh(scores, seen, unit));
#pragma unroll
        for (int key = 0; key < PAGE_TOKENS; key += 16) {
            const Fragment weights = fragment_of(scores[key / 8], scores[key / 8 + 1]);
#pragma unroll
            for (int n = 0; n < COLUMNS; n += 16) mma(sums + n / 8, weights, values.right(key, first_column + n));
        }
    }
};

/* Writes a warp's columns of its query q, as partial `at`. */
template <int D, int COLUMNS>
DEVICE void store_partial(const Partials &out, const Softmax<D, COLUMNS> &softmax, int q, bool real, size_t at,
                          int first_column) {
    const float total = lanes_sum<4>(softmax.total[q]);
    if (!real) return;
    if (first_column == 0 && lane_id() % 4 == 0) out.weights[at] = {softmax.best[q], total};
    float2 *sums = (float2 *)(out.sums + at * D + first_column) + lane_id() % 4;
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; n++) sums[4 * n] = {softmax.sums[n][2 * q], softmax.sums[n][2 * q + 1]};
}

/* Writes a warp's columns of its query q, as one head of a prompt's row. */
template <int D, int COLUMNS>
DEVICE void store_gated(const Attention<bf16> &a, const Softmax<D, COLUMNS> &softmax, int q, bool real, int row,
                        int head, int first_column) {
    const float factor = 1 / lanes_sum<4>(softmax.total[q]);
    if (!real) return;
    const bf16 *gates = a.q[row] + (2 * head + 1) * D + first_column + lane_id() % 4 * 2;
    unsigned *to = (unsigned *)a.out.at(row, head * D + first_column) + lane_id() % 4;
    const auto result = [&](int n, int i) {
        return softmax.sums[n][2 * q + i] * factor * (a.op.gated ? sigmoid(__ldg(gates + 8 * n + i)) : 1);
    };
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; n++) to[4 * n] = pack(result(n, 0), result(n, 1));
}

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
    template <int D, int COLUMNS>
    __device__ void store_partials(const Partials &out, const Softmax<D, COLUMNS> &softmax, int first, int split,
                                   int splits, int first_column = 0, int base_row = 0) const {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const int query = first + lane_id() / 4 + 8 * q;
            const int at = ((row(query) - base_row) * a.op.heads + head(query)) * splits + split;
            store_partial(out, softmax, q, query < count(), at, first_column);
        }
    }

    /* Writes them as a prompt's outputs. */
    template <int D, int COLUMNS>
    __device__ void store_outputs(const Attention<bf16> &to, const Softmax<D, COLUMNS> &softmax, int first,
                                  int first_column = 0) const {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const int query = first + lane_id() / 4 + 8 * q;
            store_gated(to, softmax, q, query < count(), row(query), head(query), first_column);
        }
    }
};
