/* The GEMM for a short prompt, or for experts with few rows each, with mma.sync on every card. Its time goes in waiting
 * for memory and for each warp's own instructions. So a block takes a narrow panel, two warps only load, and the others
 * take a whole superblock of their tile row at a time. */
#include "backend/cuda/ops/barrier.cuh"
#include "backend/cuda/ops/gemm_mma.cuh"

enum { TILE_LOADER = FEW_PANEL, INPUT_LOADER, WARPS };
constexpr int MAX_STAGES = 6, BARRIER_BYTES = 16;

/* Shared memory has a ring of stages, their barriers, and any codebooks. A stage has SUPERBLOCK_TILES columns of
 * inputs, and then as many of each tile row. */
struct Superblocks {
    int n, bytes, input_bytes, run_bytes;

    __host__ __device__ int barriers_at() const { return n * bytes; }
    __host__ __device__ int codebooks_at() const { return n * (bytes + BARRIER_BYTES); }
};

/* Calls f(stage, full, empty, round, column, n_columns) for each stage of an item. */
template <class F>
DEVICE void for_each_stage(const Superblocks &stages, int columns, F f) {
    char *const memory = &dynamic_shared<char>();
    const unsigned barriers = shared_address(memory) + stages.barriers_at();
#pragma unroll 1
    for (int column = 0, index = 0, round = 0; column < columns; column += SUPERBLOCK_TILES) {
        const unsigned full = barriers + index * BARRIER_BYTES;
        f(memory + index * stages.bytes, MBarrier{full}, MBarrier{full + 8}, round, column,
          min(SUPERBLOCK_TILES, columns - column));
        if (++index == stages.n) index = 0, round++;
    }
}

DEVICE void load_tiles(const GemmLaunch &g, const Superblocks &stages, const GemmItem &item) {
    const TileSizes sizes = g.matrix(item.expert).sizes;
    const char *rows[FEW_PANEL];
#pragma unroll
    for (int i = 0; i < FEW_PANEL; i++) rows[i] = g.tile_row(item, i);
    for_each_stage(stages, g.shared.columns(),
                   [&](char *stage, MBarrier full, MBarrier empty, int round, int, int n) INLINED {
                       const int bytes = sizes.bytes(n);
                       const unsigned to = shared_address(stage) + SUPERBLOCK_TILES * stages.input_bytes;
                       if (round) empty.wait(round - 1);
#pragma unroll
                       for (int i = 0; i < FEW_PANEL; i++)
                           full.copy(to + i * stages.run_bytes, rows[i], bytes), rows[i] += bytes;
                       full.expect(FEW_PANEL * bytes);
                   });
}

DEVICE void load_inputs(const GemmLaunch &g, const Superblocks &stages, const GemmItem &item, int n_pieces) {
    const InputLoader<FEW_ROWS, 32> inputs(g, item, n_pieces);
    for_each_stage(stages, g.shared.columns(),
                   [&](char *stage, MBarrier full, MBarrier empty, int round, int column, int n) INLINED {
                       if (round) empty.wait(round - 1);
#pragma unroll
                       for (int i = 0; i < SUPERBLOCK_TILES; i++)
                           if (i < n) inputs.start(stage + i * stages.input_bytes, g.in.column(column + i));
                       full.arrive_when_copied();
                   });
}

/* Tiles past a row's last hold anything, and are not multiplied. */
template <class Formats, class Arithmetic>
DEVICE void multiply_tile_row(const GemmLaunch &g, const Superblocks &stages, const GemmItem &item, int warp) {
    const Tiles m = g.matrix(item.expert);
    const char *codebook = &dynamic_shared<char>() + stages.codebooks_at() + g.codebook_at(item.expert);
    const int my_run = SUPERBLOCK_TILES * stages.input_bytes + warp * stages.run_bytes;
    float sums[1][FEW_ROWS / OCTET][4] = {};
    for_each_stage(stages, m.columns(), [&](char *stage, MBarrier full, MBarrier empty, int round, int, int n) INLINED {
        typename Arithmetic::Tile tiles[SUPERBLOCK_TILES][1];
        full.wait(round);
        Formats::visit(m, [&](auto format) INLINED {
#pragma unroll
            for (int i = 0; i < SUPERBLOCK_TILES; i++)
                tiles[i]->template load<decltype(format)>(
                    typename decltype(format)::Share(m, stage + my_run, i, codebook));
        });
        Arithmetic::with_multiplier(tiles[0][0], [&](auto multiply) INLINED {
            const auto multiply_columns = [&](int n_columns, int n_rows) INLINED {
#pragma unroll
                for (int i = 0; i < SUPERBLOCK_TILES; i++)
#pragma unroll
                    for (int row = 0; row < FEW_ROWS; row += ROW_STEP)
                        if (i < n_columns && row < n_rows)
                            multiply((const uint4 *)(stage + i * stages.input_bytes), tiles[i], row / OCTET, sums);
            };
            /* The usual cases have no branches between their MMAs. */
            if (n < SUPERBLOCK_TILES) multiply_columns(n, item.n_rows);
            else if (item.n_rows <= ROW_STEP) multiply_columns(SUPERBLOCK_TILES, ROW_STEP);
            else multiply_columns(SUPERBLOCK_TILES, FEW_ROWS);
        });
        MBarrier::finish_reading();
        __syncwarp();
        if (lane_id() == 0) empty.arrive();
    });
    store_sums<Formats>(g, item, item.panel * FEW_PANEL + warp, sums[0]);
}

template <class Formats, class Arithmetic>
__global__ __launch_bounds__(32 * WARPS, Arithmetic::FEW_BLOCKS) void multiply_few_rows(
    const __grid_constant__ GemmLaunch g, const __grid_constant__ Superblocks stages) {
    char *const memory = &dynamic_shared<char>();
    if (threadIdx.x < stages.n) {
        const unsigned full = shared_address(memory) + stages.barriers_at() + threadIdx.x * BARRIER_BYTES;
        MBarrier{full}.init(MBarrier::COPIERS + 32), MBarrier{full + 8}.init(FEW_PANEL);
    }
    Arithmetic::prepare();
    pdl_wait();
    pdl_trigger();
    const GemmItem item = g.item(blockIdx.x);
    if (!item.n_rows) return;
    load_codebooks<Formats>(g, memory + stages.codebooks_at());
    __syncthreads();
    const int warp = __shfl_sync(ALL_LANES, warp_id(), 0);
    if (warp < FEW_PANEL) return multiply_tile_row<Formats, Arithmetic>(g, stages, item, warp);
    warp == TILE_LOADER ? load_tiles(g, stages, item) : load_inputs(g, stages, item, Arithmetic::PIECES);
    copies_wait_all();
}

/* Shared memory is divided among the blocks that an SM can run at once, as long as each gets two stages. */
void gemm_few(const Gpu &gpu, const GemmLaunch &g, bool int8) {
    const int run_bytes = ROUND_UP(g.tile_bytes(SUPERBLOCK_TILES), TMA_ALIGNMENT);
    Superblocks stages = {std::clamp(DIV_UP(g.shared.columns(), SUPERBLOCK_TILES), 2, MAX_STAGES),
                          SUPERBLOCK_TILES * g.input_bytes() + FEW_PANEL * run_bytes, g.input_bytes(), run_bytes};
    const size_t blocks = std::min(DIV_UP(g.n_items, gpu.n_sms), int8 ? InInt8::FEW_BLOCKS : InBf16::FEW_BLOCKS),
                 reserved = 1024;
    const auto shared = [&] { return (size_t)stages.codebooks_at() + g.codebook_bytes(); };
    while (stages.n > 2 && (shared() + reserved) * blocks > gpu.shared_limit + reserved) stages.n--;
    gpu.launch_pdl(int8              ? multiply_few_rows<AnyFormat, InInt8>
                   : g.all_default() ? multiply_few_rows<DefaultFormat, InBf16>
                                     : multiply_few_rows<AnyFormat, InBf16>,
                   {g.n_items, 32 * WARPS, shared()}, g, stages);
}
