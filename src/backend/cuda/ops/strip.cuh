/* A product for one warp: a run of tiles from one tile row, by up to eight rows. It serves matrices that are too small
 * for product.cuh's ring, or chosen too late. The order of its sums does not depend on the rows or on the room. */
#pragma once

#include "backend/cuda/ops/tiles.cuh"
#include "backend/cuda/pass.cuh"

constexpr int STRIP_ROWS = 8, TILE_INPUT_BYTES = TILE_INPUTS * sizeof(bf16);

/* The shared memory for a warp to take `n_tiles` of one row at once, within `most`. */
inline int strip_room(const Tiles &m, int n_tiles, int most) {
    return std::max(std::min(n_tiles * (m.tile_bytes() + TILE_INPUT_BYTES), most),
                    m.tile_bytes() + STRIP_ROWS * TILE_INPUT_BYTES);
}

/* Part `index` of `n` equal ones of `total` tile columns. */
struct Columns {
    int first, n;

    __device__ Columns(int total, int parts, int index)
        : first(total * index / parts), n(total * (index + 1) / parts - first) {}
};

template <class F>
class Strip {
    char *memory; /* [step] tiles, then [step, n_rows] inputs */
    const char *weights;
    int n_tiles, n_rows, step;

    __device__ void start_weights(int first) const {
        const int bytes = min(step, n_tiles - first) * F::BYTES;
        for (int at = 16 * lane_id(); at < bytes; at += 512) copy_start(memory + at, weights + first * F::BYTES + at);
    }

    /* Odd rows swap their halves, so that two rows fall in different banks. */
    __device__ uint4 *input(int tile, int row, int piece) const {
        return (uint4 *)(memory + step * F::BYTES) + (tile * n_rows + row) * 8 + (piece ^ row % 2 * 4);
    }

  public:
    /* Starts loading the weights, and needs no inputs yet. */
    __device__ Strip(char *memory, int room, const char *weights, int n_tiles, int n_rows)
        : memory(memory), weights(weights), n_tiles(n_tiles), n_rows(n_rows),
          step(room / (F::BYTES + n_rows * TILE_INPUT_BYTES)) {
        start_weights(0);
        prefetch(weights + step * F::BYTES, (n_tiles - step) * F::BYTES);
    }

    /* Lane r names the row of `in` that is the strip's row r. Lane 4 g + t gets output 2 g of rows 2 t and 2 t + 1,
     * then output 2 g + 1 of the same. After this the memory is free. */
    __device__ float4 multiply(const Operand &in, int my_row, int first_column) const {
        float sums[4][4] = {};
        for (int first = 0; first < n_tiles; first += step) {
            const int n = min(step, n_tiles - first);
            if (first) start_weights(first);
            for (int r = 0; r < n_rows; r++) {
                const int row = __shfl_sync(ALL_LANES, my_row, r);
                for (int i = lane_id(); i < 8 * n; i += 32)
                    copy_start(input(i / 8, r, i % 8), in.at(row, (first_column + first) * TILE_INPUTS + 8 * i));
            }
            copies_wait_all();
            __syncwarp();
#pragma unroll 2
            for (int tile = 0; tile < n; tile++) {
                const typename F::Share share(memory + tile * F::BYTES);
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const uint4 b = *input(tile, min(lane_id() / 4, n_rows - 1), 4 * half + lane_id() % 4);
                    mma(sums[2 * half], share.operand(2 * half), b.x, b.y);
                    mma(sums[2 * half + 1], share.operand(2 * half + 1), b.z, b.w);
                }
            }
            __syncwarp();
        }
        const auto total = [&](int i) { return ((sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i])) * F::UNIT; };
        return {total(0), total(1), total(2), total(3)};
    }
};
