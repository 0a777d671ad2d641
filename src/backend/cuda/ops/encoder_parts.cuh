/* Device code that the kernels of text encoders and of vision towers share. */
#pragma once

#include "backend/cuda/ops/device.cuh"

DEVICE float activate(enum gelu gelu, float x) {
    if (gelu == GELU_NONE) return x;
    const float odd = gelu == GELU_ERF ? erff(x * 0.70710678f) : tanhf(0.79788456f * fmaf(0.044715f * x * x, x, x));
    return 0.5f * x * (1 + odd);
}

DEVICE float4 unpack_four(uint2 four) {
    return {unpack(four.x).x, unpack(four.x).y, unpack(four.y).x, unpack(four.y).y};
}

DEVICE uint2 pack_four(float4 x) {
    return {pack(x.x, x.y), pack(x.z, x.w)};
}

/* By a block of THREADS: starts copying one head's rows from `first` on into a tile. Rows from `n_rows` on, and columns
 * past the head, are zeroed. */
template <int D, int THREADS, int ROWS, int PADDED>
DEVICE void start_tile(SharedTile<ROWS, PADDED> &tile, Rows<bf16> from, int head, int first, int n_rows) {
    constexpr int PER_ROW = PADDED / 8;
#pragma unroll
    for (int at = 0; at < ROWS * PER_ROW; at += THREADS) {
        const int i = at + threadIdx.x, row = i / PER_ROW, column = i % PER_ROW * 8;
        const bool real = first + row < n_rows && column < D;
        copy_or_zero_start(&tile.at[row][column], real ? from[first + row] + head * D + column : from.first, real);
    }
    static_assert(ROWS * PER_ROW % THREADS == 0);
}
