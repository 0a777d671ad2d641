/* The two arithmetics of the GEMM's mma.sync kernels. Each has a lane's share of a Tile, and multiplies ROW_STEP rows
 * of a tile column in shared memory by a band of those. */
#pragma once

#include "backend/cuda/ops/gemm_int8.cuh"
#include "backend/cuda/ops/gemm_parts.cuh"

struct InBf16 {
    static constexpr int PIECES = PackedRows::PIECES;
    static constexpr int FEW_BLOCKS = 3; /* of the kernel for few rows, that an SM has registers for */

    struct Tile {
        Fragment weights[4];

        template <class F>
        __device__ __forceinline__ void load(const typename F::Share &share) {
#pragma unroll
            for (int i = 0; i < 4; i++) weights[i] = share.operand(i);
        }
    };

    DEVICE void prepare() {}

    /* Calls f(multiply), which may then call multiply(inputs, band, octet, sums) for tiles of this one's format. */
    template <class F>
    DEVICE void with_multiplier(const Tile &, F f) {
        f([](const uint4 *inputs, const auto &band, int octet, auto &sums) INLINED {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int place = PackedRows::place(lane_id() / 16 * OCTET + lane_id() % 8, 2 * i + lane_id() / 8 % 2);
                const Fragment rows = load_matrices<false>((const bf16 *)(inputs + octet * OCTET * PIECES + place));
#pragma unroll
                for (int m = 0; m < sizeof band / sizeof *band; m++) mma(sums[m] + octet, band[m].weights[i], rows);
            }
        });
    }
};

struct InInt8 {
    static constexpr int PIECES = INT8_PIECES, FEW_BLOCKS = 2;

    using Tile = Int8Tile;

    /* Before a barrier. Shared memory starts with a row of inputs, and no copy reaches this piece of it. */
    DEVICE void prepare() {
        if (threadIdx.x == 0) (&dynamic_shared<float4>())[PIECES] = {MAGIC, MAGIC, MAGIC, MAGIC};
    }

    template <class F>
    DEVICE void with_multiplier(const Tile &tile, F f) {
        const int4 magic = (&dynamic_shared<int4>())[PIECES];
        const auto call = [&](auto sixteens, auto biased) INLINED {
            f([&](const uint4 *inputs, const auto &band, int octet, auto &sums) INLINED {
#pragma unroll
                for (int i = 0; i < ROW_STEP / OCTET; i++)
                    multiply_octet<decltype(sixteens)::value, decltype(biased)::value>(inputs, band, octet + i, magic,
                                                                                       sums);
            });
        };
        const std::true_type yes;
        const std::false_type no;
        if (tile.in_sixteens) tile.biased ? call(yes, yes) : call(yes, no);
        else tile.biased ? call(no, yes) : call(no, no);
    }
};
