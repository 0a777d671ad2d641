/* What the two kernels for a vision tower's attention share. */
#pragma once

#include "backend/cuda/ops/softmax.cuh"
#include "backend/cuda/ops/vision.cuh"

/* Writes a warp's 16 queries. */
template <int D>
DEVICE void store_head(const VisionAttention &a, const Softmax<D, D> &softmax, int first_row, int head) {
    const int column = head * D + lane_id() % 4 * 2;
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int row = first_row + 8 * q + lane_id() / 4;
        const float factor = 1 / lanes_sum<4>(softmax.total[q]);
        if (row >= a.n_rows) continue;
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            const float *sums = softmax.sums[n] + 2 * q;
            *(unsigned *)a.out.at(row, column + 8 * n) = pack(sums[0] * factor, sums[1] * factor);
        }
    }
}

/* Attention over the rotated q and k with Hopper's own instructions, for heads of 64 and 72. */
void attend_image_hopper(const Gpu &gpu, const VisionAttention &a);
