/* Plans a GEMM, and runs it with mma.sync where hopper/gemm.cu does not apply. */
#include "backend/cuda/ops/gemm_parts.cuh"

constexpr int BAND = PANEL / (LOADERS / 32); /* tile rows of a warp */
constexpr int OCTETS = MMA_GROUP_ROWS / OCTET;
constexpr int MMA_MAX_STAGES = 8, MMA_BLOCKS_AN_SM = 2;

DEVICE void multiply_stage(const char *stage, const Fragment (&weights)[BAND][4], int n_rows,
                           float (&sums)[BAND][OCTETS][4]) {
#pragma unroll
    for (int o = 0; o < OCTETS; o += 2) {
        if (o * OCTET >= n_rows) break;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int place = PackedRows::place(lane_id() / 16 * OCTET + lane_id() % 8, 2 * i + lane_id() / 8 % 2);
            const Fragment inputs =
                load_matrices<false>((const bf16 *)((const uint4 *)stage + o * OCTET * PackedRows::PIECES + place));
#pragma unroll
            for (int m = 0; m < BAND; m++) mma(sums[m] + o, weights[m][i], inputs);
        }
    }
}

/* A block takes one item. The number of stages is 2, 4 or 8. */
template <class Formats>
__global__ __launch_bounds__(LOADERS, MMA_BLOCKS_AN_SM) void multiply_panels(const __grid_constant__ GemmLaunch g) {
    char *const memory = &dynamic_shared<char>();
    pdl_wait();
    pdl_trigger();
    const GemmItem item = g.item(blockIdx.x);
    if (!item.n_rows) return;
    TileLoader<Formats> tiles(g, item);
    const InputLoader<MMA_GROUP_ROWS> inputs(g, item);
    load_codebooks<Formats>(g, memory);
    const auto stage = [&](int column) { return memory + (column & (g.stages - 1)) * g.stage_bytes; };
    const Tiles m = g.matrix(item.expert);
    const char *codebook = memory + g.codebook_at(item.expert);
    const int columns = m.columns(), my_tiles = g.tiles_at + warp_id() * BAND * g.tile_stride;
    float sums[BAND][OCTETS][4] = {};
#pragma unroll 1
    for (int column = 1 - g.stages; column < columns; column++) {
        g.stages == 8 ? copies_wait<6>() : g.stages == 4 ? copies_wait<2>() : copies_wait<0>();
        __syncthreads();
        if (const int ahead = column + g.stages - 1; ahead < columns)
            tiles.start(stage(ahead)), inputs.start(stage(ahead), g.in.column(ahead));
        copies_commit();
        if (column < 0) continue;
        Fragment weights[BAND][4];
        dequantize_tiles<Formats, BAND>(m, stage(column) + my_tiles, g.tile_stride, column, codebook, weights);
        multiply_stage(stage(column), weights, item.n_rows, sums);
    }
#pragma unroll
    for (int i = 0; i < BAND; i++) store_sums<Formats>(g, item, item.panel * PANEL + warp_id() * BAND + i, sums[i]);
}

static void launch(const Gpu &gpu, GemmLaunch g) {
    constexpr int SWIZZLE_BYTES = 1024; /* wgmma's inputs start at a multiple of this */
    g.tiles_at = ROUND_UP(g.most_rows, ROW_STEP) * TILE_INPUTS * sizeof(bf16);
    g.tile_stride = std::max(g.routed.sizes.bytes(1), g.shared.sizes.bytes(1));
    g.stage_bytes = ROUND_UP(g.tiles_at + PANEL * g.tile_stride, SWIZZLE_BYTES);
    if (gpu.has_wgmma) {
        g.stages =
            std::min<int>(WGMMA_MAX_STAGES, (gpu.shared_limit - WGMMA_SHARED_BYTES - g.shared_bytes()) / g.stage_bytes);
        return gemm_hopper(gpu, g);
    }
    for (g.stages = MMA_MAX_STAGES; g.stages > 2 && g.shared_bytes() * MMA_BLOCKS_AN_SM > (int)gpu.shared_limit;)
        g.stages /= 2;
    with_formats(is_default(g.routed) && is_default(g.shared), [&](auto formats) {
        gpu.launch_pdl(multiply_panels<decltype(formats)>, {g.n_items, LOADERS, (size_t)g.shared_bytes()}, g);
    });
}

void grouped_gemm(const Gpu &gpu, const GroupedGemm &grouped) {
    const int n_panels = DIV_UP(grouped.shared.rows(), PANEL);
    launch(gpu, {grouped, n_panels, n_panels * grouped.n_groups});
}

/* Divides a dense GEMM into items of at most so many rows, and returns their time, counted in rows. */
static int divide(GemmLaunch &g, int most_rows, int at_once) {
    constexpr int LEAST_ROWS = 48, EXTRA_ROWS = 16; /* fewer rows wait for dequantization, and each item has its ends */
    const auto time = [&](int rows) { return std::max(ROUND_UP(rows, ROW_STEP), LEAST_ROWS) + EXTRA_ROWS; };
    g.most_rows = most_rows;
    g.n_groups = DIV_UP(g.in.n_rows, most_rows);
    const int items = g.n_groups * g.n_panels, left = items % at_once;
    g.n_whole = items - left;
    g.parts = left ? std::min(at_once / left, DIV_UP(most_rows, LEAST_ROWS)) : 1;
    g.n_items = g.n_whole + left * g.parts;
    return items / at_once * time(most_rows) + (left ? time(DIV_UP(most_rows, g.parts)) : 0);
}

void gemm(const Gpu &gpu, const Tiles &weights, PackedRows in, const GemmOutput &out) {
    GemmLaunch g = {{.routed = weights, .shared = weights, .in = in, .out = out}, DIV_UP(weights.rows(), PANEL)};
    g.routed.codebook_bytes = 0;
    const int at_once = gpu.n_sms * (gpu.has_wgmma ? 1 : MMA_BLOCKS_AN_SM);
    int best = std::min(gemm_group_rows(gpu), ROUND_UP(in.n_rows, ROW_STEP));
    for (int rows = best - ROW_STEP; rows > 0; rows -= ROW_STEP)
        if (divide(g, rows, at_once) < divide(g, best, at_once)) best = rows;
    divide(g, best, at_once);
    launch(gpu, g);
}
