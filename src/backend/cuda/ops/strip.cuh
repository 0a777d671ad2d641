/* A product for one warp: a run of tiles from one tile row, by up to eight rows. It serves matrices that are too small
 * for product.cuh's ring, or chosen too late. The order of its sums does not depend on the rows or on the room. */
#pragma once

#include "backend/cuda/ops/barrier.cuh"
#include "backend/cuda/ops/tiles.cuh"
#include "backend/cuda/pass.cuh"

constexpr int STRIP_ROWS = 8, TILE_INPUT_BYTES = TILE_INPUTS * sizeof(bf16);

constexpr int ROW_PAD = 64; /* bytes after a row's inputs, so that two rows fall in different banks */

/* What starts a warp's shared memory. Tiles follow, and then each row's inputs. */
struct StripHead {
    float4 results[32];
    uint64_t barrier, unused;
};

/* The shared memory for a warp to take `n_tiles` of one row at once, within about `most`. */
inline int strip_room(const Tiles &m, int n_tiles, int most) {
    return sizeof(StripHead) + std::max(std::min(n_tiles * (m.tile_bytes() + TILE_INPUT_BYTES), most) + ROW_PAD,
                                        m.tile_bytes() + STRIP_ROWS * (TILE_INPUT_BYTES + ROW_PAD));
}

/* Part `index` of `n` equal ones of `total` tile columns. */
struct Columns {
    int first, n;

    __device__ Columns(int total, int parts, int index)
        : first(total * index / parts), n(total * (index + 1) / parts - first) {}
};

template <class F>
class Strip {
    StripHead *const head;
    const int room;
    const char *weights;
    int n_tiles, n_rows, step, round = 0;
    bool preloaded;

    __device__ Barrier arrived() const { return {shared_address(&head->barrier)}; }
    __device__ char *tile(int index) const { return (char *)(head + 1) + index * F::BYTES; }
    __device__ char *inputs(int r) const { return tile(step) + r * (step * TILE_INPUT_BYTES + ROW_PAD); }

    __device__ void start_weights(int first) const {
        const int bytes = min(step, n_tiles - first) * F::BYTES;
        if (bytes) arrived().copy(shared_address(tile(0)), weights + first * F::BYTES, bytes);
        arrived().expect(bytes);
        if (!first) prefetch(weights + bytes, n_tiles * F::BYTES - bytes);
    }

    /* A copy ends with a block of the operand. */
    __device__ void start_inputs(const Operand &in, int my_row, int begin, int end) const {
#pragma unroll 1
        for (int r = 0; r < n_rows; r++) {
            const int row = __shfl_sync(ALL_LANES, my_row, r);
#pragma unroll 1
            for (int at = begin, next; at < end; at = next) {
                next = min(end, (at | (Operand::BLOCK - 1)) + 1);
                arrived().copy(shared_address(inputs(r) + (at - begin) * sizeof(bf16)), (const char *)in.at(row, at),
                               (next - at) * sizeof(bf16));
            }
        }
        arrived().expect(n_rows * (end - begin) * sizeof(bf16));
    }

  public:
    __device__ Strip(char *memory, int room) : head((StripHead *)memory), room(room - sizeof(StripHead)) {
        if (lane_id() == 0) arrived().init(2 * Barrier::COPIERS);
        __syncwarp();
    }

    __device__ void aim(const char *tiles, int tiles_in_all, int rows) {
        weights = tiles, n_tiles = tiles_in_all, n_rows = rows, preloaded = false;
        step = (room - n_rows * ROW_PAD) / (F::BYTES + n_rows * TILE_INPUT_BYTES);
    }

    /* Starts loading the weights before the inputs exist. Otherwise inputs go first, and wait behind nothing. */
    __device__ void preload() {
        start_weights(0);
        preloaded = true;
    }

    /* Lane r names the row of `in` that is the strip's row r. Lane 4 g + t gets output 2 g of rows 2 t and 2 t + 1,
     * then output 2 g + 1 of the same. */
    __device__ float4 multiply(const Operand &in, int my_row, int first_column) {
        float sums[2][4] = {};
        int first = 0;
        do {
            const int n = min(step, n_tiles - first), begin = (first_column + first) * TILE_INPUTS;
            start_inputs(in, my_row, begin, begin + n * TILE_INPUTS);
            if (first || !preloaded) start_weights(first);
            const uint4 *mine = (const uint4 *)inputs(min(lane_id() / 4, n_rows - 1)) + lane_id() % 4;
            arrived().wait(round++);
#pragma unroll 2
            for (int i = 0; i < n; i++) {
                const typename F::Share share(tile(i));
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const uint4 b = mine[8 * i + 4 * half];
                    mma(sums[0], share.operand(2 * half), b.x, b.y);
                    mma(sums[1], share.operand(2 * half + 1), b.z, b.w);
                }
            }
            __syncwarp();
        } while ((first += step) < n_tiles);
        const auto total = [&](int i) { return (sums[0][i] + sums[1][i]) * F::UNIT; };
        return {total(0), total(1), total(2), total(3)};
    }

    /* For other warps to read. */
    __device__ void leave(float4 results) const {
        head->results[lane_id()] = results;
    }
};
