/* The GEMM on Hopper, in Machete's design. A persistent block's producer warpgroup fills a ring in shared memory, and
 * runs ahead into the next item. Two consumer warpgroups each dequantize 64 outputs into registers, which are wgmma's
 * left operand, while the tensor cores multiply the tile column before. */
#include "backend/cuda/ops/barrier.cuh"
#include "backend/cuda/ops/gemm_parts.cuh"
#include "backend/cuda/ops/hopper/wgmma.cuh"

constexpr int THREADS = LOADERS + 32 * PANEL;
constexpr int OCTETS = WGMMA_GROUP_ROWS / OCTET;

/* A place in the ring. Its addresses are kept in registers, since working them out would delay every stage. The
 * barriers follow the codebooks. */
class GemmCursor {
    const GemmLaunch &g;
    unsigned first_stage, first_barrier, stage_at, barrier_at;

  public:
    int round = 0;

    __device__ GemmCursor(const GemmLaunch &g, int index = 0)
        : g(g), first_stage(shared_address(&dynamic_shared<char>())), first_barrier(first_stage + g.shared_bytes()),
          stage_at(first_stage), barrier_at(first_barrier + 16 * index) {
        materialize(first_stage), materialize(first_barrier);
    }

    __device__ char *stage() const { return (char *)__cvta_shared_to_generic(stage_at); }
    __device__ MBarrier full() const { return {barrier_at}; }
    __device__ MBarrier empty() const { return {barrier_at + 8}; }
    __device__ void advance() {
        stage_at += g.stage_bytes, barrier_at += 16;
        if (barrier_at == first_barrier + 16 * g.stages) stage_at = first_stage, barrier_at = first_barrier, round++;
    }
};

/* Calls f for each of the block's items. The next one's description is fetched meanwhile. */
template <class F>
DEVICE void for_each_item(const GemmLaunch &g, F f) {
    GemmItem item = g.item(blockIdx.x);
#pragma unroll 1
    for (int index = blockIdx.x + gridDim.x; item.n_rows; index += gridDim.x) {
        const GemmItem next = g.item(index);
        f(item);
        item = next;
    }
}

/* Tiles are too small for TMA. It brings the inputs in one copy, unless they must be gathered. */
template <class Formats>
DEVICE void produce(const GemmLaunch &g, int warp) {
    GemmCursor at(g);
    const uint4 *const end = g.in.column(g.shared.columns());
    for_each_item(g, [&](const GemmItem &item) INLINED {
        TileLoader<Formats> tiles(g, item);
        const auto fill = [&](auto start_inputs) INLINED {
#pragma unroll 1
            for (const uint4 *column = g.in.first; column != end; column += g.in.n_rows * g.in.PIECES, at.advance()) {
                at.empty().wait(at.round - 1); /* the round before the first counts as ended */
                start_inputs(column);
                tiles.start(at.stage());
                at.full().arrive_when_copied();
            }
        };
        if (g.sources) {
            const InputLoader<WGMMA_GROUP_ROWS> inputs(g, item);
            return fill([&](const uint4 *column) INLINED { inputs.start(at.stage(), column); });
        }
        fill([&](const uint4 *column) INLINED {
            if (warp) return;
            const int bytes = item.n_rows * TILE_INPUTS * sizeof(bf16);
            at.full().copy(shared_address(at.stage()), (const char *)(column + item.first_row * PackedRows::PIECES),
                           bytes);
            at.full().expect(bytes);
        });
    });
    copies_wait_all();
}

/* Starts the four wgmmas of a tile column, in the shape with `steps` times ROW_STEP rows. */
template <int FIRST = 1, int N = WGMMA_GROUP_ROWS / ROW_STEP>
DEVICE void multiply_stage(int steps, float (&sums)[OCTETS][4], const Fragment (&weights)[4], uint64_t inputs,
                           bool add) {
    if constexpr (N == 1) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; i++) wgmma_transposed<FIRST * ROW_STEP>(sums, weights[i], inputs + 2 * i, add || i);
        wgmma_commit();
    } else if (steps < FIRST + N / 2) {
        multiply_stage<FIRST, N / 2>(steps, sums, weights, inputs, add);
    } else {
        multiply_stage<FIRST + N / 2, N - N / 2>(steps, sums, weights, inputs, add);
    }
}

template <class Formats>
DEVICE void consume(const GemmLaunch &g, int warp) {
    GemmCursor at(g);
    const int columns = g.shared.columns(), my_tile = g.tiles_at + warp * g.tile_stride;
    float sums[OCTETS][4];
    for_each_item(g, [&](const GemmItem &item) INLINED {
        const int steps = __shfl_sync(ALL_LANES, DIV_UP(item.n_rows, ROW_STEP), 0);
        const Tiles m = g.matrix(item.expert);
        const char *codebook = &dynamic_shared<char>() + g.codebook_at(item.expert);
        MBarrier in_use = {};
        const auto multiply = [&](int column, Fragment(&weights)[4]) INLINED {
            at.full().wait(at.round);
            dequantize_tiles<Formats, 1>(m, at.stage() + my_tile, 0, column, codebook, &weights);
            if (g.sources) async_proxy_fence();
            multiply_stage(steps, sums, weights, ((SwizzledTile<OCTET, TILE_INPUTS> *)at.stage())->descriptor(0, 0),
                           column);
            wgmma_wait<1>();
            if (column && lane_id() == 0) in_use.arrive();
            in_use = at.empty();
            at.advance();
        };
        Fragment even[4], odd[4];
#pragma unroll 1
        for (int column = 0; column < columns; column += 2) {
            multiply(column, even);
            if (column + 1 == columns) break;
            multiply(column + 1, odd);
        }
        wgmma_wait<0>(sums);
        if (lane_id() == 0) in_use.arrive();
        store_sums<Formats>(g, item, item.panel * PANEL + warp, sums);
    });
}

template <class Formats>
__global__ __launch_bounds__(THREADS, 1) void multiply_warpgroups(const __grid_constant__ GemmLaunch g) {
    if (threadIdx.x < g.stages) {
        const GemmCursor mine(g, threadIdx.x);
        mine.full().init(LOADERS + !g.sources), mine.empty().init(PANEL);
    }
    load_codebooks<Formats>(g, &dynamic_shared<char>());
    __syncthreads();
    pdl_wait();
    pdl_trigger();
    const int warp = __shfl_sync(ALL_LANES, warp_id(), 0);
    if (warp < LOADERS / 32) {
        release_registers<72>();
        produce<Formats>(g, warp);
    } else {
        claim_registers<216>();
        consume<Formats>(g, warp - LOADERS / 32);
    }
}

void gemm_hopper(const Gpu &gpu, const GemmLaunch &g) {
    const Shape shape = {std::min(g.n_items, gpu.n_sms), THREADS, (size_t)g.shared_bytes() + WGMMA_SHARED_BYTES};
    with_formats(is_default(g.routed) && is_default(g.shared),
                 [&](auto formats) { gpu.launch_pdl(multiply_warpgroups<decltype(formats)>, shape, g); });
}
