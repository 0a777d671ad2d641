/* A vision tower's attention in FlashAttention-3's design, for heads of 64 and 72. Three consumer warpgroups take 64
 * queries each, and 128 keys at a time. TMA pads a head of 72 with zeros, and so the rows past the image's last. */
#include "backend/cuda/ops/hopper/flash_attention.cuh"
#include "backend/cuda/ops/hopper/tensor_map.cuh"
#include "backend/cuda/ops/vision_attention.cuh"

constexpr int CONSUMERS = 3, THREADS = (1 + CONSUMERS) * WARPGROUP_THREADS, TILE_KEYS = 128;

struct HeadMaps {
    CUtensorMap q, k, v;
};

template <int D>
struct ImageShared {
    using Ring = ::Ring<SwizzledTile<TILE_KEYS, ROUND_UP(D, 64)>, 5>;

    SwizzledTile<64, ROUND_UP(D, 64)> queries[CONSUMERS];
    Ring ring;
    uint64_t queries_arrived;
};

/* By a warp: starts copying the block's head into a tile, from row `first` on. */
template <int ROWS, int COLUMNS>
DEVICE void copy_head(MBarrier barrier, SwizzledTile<ROWS, COLUMNS> &tile, const CUtensorMap &map, int first) {
    barrier.expect(sizeof tile);
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 64)
        copy_box(barrier, tile.at(0, column), map, column, first, blockIdx.y);
}

template <int D>
__global__ __launch_bounds__(THREADS, 1) void attend_image_warpgroups(const __grid_constant__ HeadMaps maps,
                                                                      const __grid_constant__ VisionAttention a) {
    auto &shared = swizzled_shared<ImageShared<D>>();
    typename ImageShared<D>::Ring::Cursor cursor = {shared.ring};
    const MBarrier queries_arrived = {shared_address(&shared.queries_arrived)};
    const int first_query = blockIdx.x * CONSUMERS * 64, n_tiles = DIV_UP(a.n_rows, TILE_KEYS);
    shared.ring.init(1, 4 * CONSUMERS);
    if (threadIdx.x == 0) queries_arrived.init(CONSUMERS);
    __syncthreads();
    const int consumer = uniform_warp_id() / 4 - 1;
    if (consumer < 0) {
        release_registers<32>();
        if (uniform_warp_id()) return;
        const auto copy = [&](const CUtensorMap &map, int nth) {
            const auto to = cursor.take_empty();
            copy_head(to.full(), to.stage(), map, nth * TILE_KEYS);
        };
        for (int i = 0; i < CONSUMERS; i++) copy_head(queries_arrived, shared.queries[i], maps.q, first_query + 64 * i);
#pragma unroll 1
        for (int nth = 0; nth <= n_tiles; nth++) {
            if (nth < n_tiles) copy(maps.k, nth);
            if (nth) copy(maps.v, nth - 1);
        }
    } else {
        claim_registers<160>();
        Softmax<D, D> softmax;
        const auto score = [&](auto &scores, const auto &keys) INLINED {
#pragma unroll
            for (int k = 0; k < D; k += 16)
                wgmma_transposed(scores, shared.queries[consumer].descriptor(0, k), keys.descriptor(0, k), k > 0);
        };
        const auto weigh = [&](auto &scores, int nth) INLINED {
            return softmax.weigh(scores, {a.n_rows - nth * TILE_KEYS, a.n_rows - nth * TILE_KEYS});
        };
        queries_arrived.wait(0);
        attend_tiles<TILE_KEYS>(cursor, n_tiles, Turns<CONSUMERS>{consumer}, softmax, score, weigh, [] {});
        store_head(a, softmax, first_query + 16 * (warp_id() - 4), blockIdx.y);
    }
}

template <int D>
static void launch(const Gpu &gpu, const VisionAttention &a) {
    const auto map = [&](Rows<bf16> rows, int box) {
        return tensor_map(
            rows.first, D,
            {{(size_t)a.n_rows, rows.stride * sizeof(bf16), box}, {(size_t)a.op.heads, D * sizeof(bf16), 1}});
    };
    const HeadMaps maps = {map(a.q, 64), map(a.k, TILE_KEYS), map(a.v, TILE_KEYS)};
    const dim3 grid(DIV_UP(a.n_rows, CONSUMERS * 64), a.op.heads);
    gpu.launch(attend_image_warpgroups<D>, {grid, THREADS, sizeof(ImageShared<D>)}, maps, a);
}

void attend_image_hopper(const Gpu &gpu, const VisionAttention &a) {
    a.op.head_dim == 64 ? launch<64>(gpu, a) : launch<72>(gpu, a);
}
