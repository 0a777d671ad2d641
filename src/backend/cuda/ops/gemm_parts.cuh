/* What the GEMM's kernels share: how its results are divided among blocks, the stages of their pipeline, and the
 * epilogue. As in the GEMV, weights are the MMA's 16-row operand, so rows can be taken 16 at a time with little waste.
 */
#pragma once

#include "backend/cuda/ops/dequantize.cuh"
#include "backend/cuda/ops/gemm.cuh"

constexpr int PANEL = 8;       /* the tile rows that a block multiplies */
constexpr int ROW_STEP = 16;   /* it multiplies a multiple of so many rows */
constexpr int LOADERS = 128;   /* threads that fill its stages */
constexpr int RASTER_ROWS = 4; /* blocks that run together cover so many groups of rows, so that those stay in L2 */

/* One panel of weights by one group of rows. */
struct GemmItem : RowGroup {
    int panel;
};

/* A GEMM as its kernels take it. A dense one has only a shared expert, and no list of groups. */
struct GemmLaunch : GroupedGemm {
    int n_panels, n_items;

    /* In a dense GEMM, the items of the last wave are each cut into `parts` by rows, to keep all SMs busy. */
    int n_whole, parts;

    /* Shared memory has the ring of stages, and then any codebooks. A stage has one tile column: the inputs, and then
     * PANEL tiles, each behind its header. */
    int stages, stage_bytes, tiles_at, tile_stride;

    __device__ const Tiles &matrix(int expert) const { return expert < n_routed ? routed : shared; }
    __host__ __device__ int codebook_at(int expert) const {
        return stages * stage_bytes + (expert < n_routed ? shared.codebook_bytes : 0);
    }
    __host__ __device__ int shared_bytes() const { return codebook_at(-1) + routed.codebook_bytes; }

    /* An item past the last has no rows. */
    __device__ GemmItem item(int index) const {
        if (index >= n_items) return {};
        if (groups) {
            const int4 g = __ldcg((const int4 *)groups + index / n_panels);
            return {{g.x, g.y, g.z, g.w}, index % n_panels};
        }
        const int cut = max(index - n_whole, 0), whole = index - cut + cut / parts;
        const int first_group = whole / (RASTER_ROWS * n_panels) * RASTER_ROWS, rest = whole % (RASTER_ROWS * n_panels);
        const int height = min(RASTER_ROWS, n_groups - first_group), start = (first_group + rest % height) * most_rows;
        const int rows = index < n_whole ? most_rows : ROUND_UP(DIV_UP(most_rows, parts), ROW_STEP);
        const int first = start + cut % parts * rows,
                  end = min(start + min((cut % parts + 1) * rows, most_rows), in.n_rows);
        return {{0, first, max(end - first, 0)}, rest / height};
    }
};

/* The kernel for Hopper, which takes one SM and WGMMA_SHARED_BYTES besides its stages. */
constexpr int WGMMA_MAX_STAGES = 16, WGMMA_SHARED_BYTES = 2 * WGMMA_MAX_STAGES * sizeof(uint64_t);
void gemm_hopper(const Gpu &gpu, const GemmLaunch &g);

/* By a whole block, which must then wait at a barrier. */
template <class Formats>
DEVICE void load_codebooks(const GemmLaunch &g, char *memory) {
    if (!Formats::ANY) return;
    load_codebook(g.routed, memory + g.codebook_at(-1), blockDim.x);
    load_codebook(g.shared, memory + g.codebook_at(g.n_routed), blockDim.x);
}

/* What one of LOADERS threads copies of a panel's tiles. Tile rows past the matrix's last repeat that one. */
template <class Formats>
class TileLoader {
    static constexpr int SHARERS = LOADERS / PANEL;

    TileSizes sizes;
    TileAddress next;
    int mine, to;

  public:
    __device__ TileLoader(const GemmLaunch &g, const GemmItem &item) : mine(16 * (threadIdx.x % SHARERS)) {
        const Tiles &m = g.matrix(item.expert);
        sizes = Formats::sizes(m);
        const size_t row_bytes = sizes.bytes(m.columns());
        const int64_t offset = item.expert >= g.n_routed ? 0
                               : g.offsets               ? __ldcg(g.offsets + item.expert)
                                                         : item.expert * m.rows() * row_bytes;
        const int row = min(item.panel * PANEL + (int)threadIdx.x / SHARERS, m.rows() - 1);
        next =
            TileAddress::of((const char *)((intptr_t)m.data + offset) + row * row_bytes + mine, sizes, 0, 0, nullptr);
        to = g.tiles_at + threadIdx.x / SHARERS * g.tile_stride + mine;
    }

    /* Starts copying the next tile column. */
    __device__ void start(char *stage) {
        if (mine < sizes.header) copy_start(stage + to, next.header);
#pragma unroll
        for (int at = 0; at < sizes.tile; at += 16 * SHARERS)
            if (at + mine < sizes.tile) copy_start(stage + to + sizes.header + at, next.tile + at);
        next.advance(sizes);
    }
};

/* What one of LOADERS threads copies of a group's inputs. */
template <int MOST_ROWS>
class InputLoader {
    static constexpr int STEP = LOADERS / PackedRows::PIECES;

    unsigned places[MOST_ROWS / STEP]; /* in a tile column */
    int n_rows;                        /* from the thread's first on */

  public:
    __device__ InputLoader(const GemmLaunch &g, const GemmItem &item) {
        const int first = threadIdx.x / PackedRows::PIECES;
        n_rows = item.n_rows - first;
#pragma unroll
        for (int i = 0; i < MOST_ROWS / STEP; i++) {
            const int row = min(i * STEP + first, item.n_rows - 1);
            places[i] = g.sources ? __ldcg(g.sources + item.first_source + row) : item.first_row + row;
        }
#pragma unroll
        for (int i = 0; i < MOST_ROWS / STEP; i++)
            places[i] = PackedRows::place(places[i], threadIdx.x % 8 ^ first % 8);
    }

    __device__ void start(char *stage, const uint4 *column) const {
#pragma unroll
        for (int i = 0; i < MOST_ROWS / STEP; i++)
            if (i * STEP < n_rows) copy_start((uint4 *)stage + i * LOADERS + threadIdx.x, column + places[i]);
    }
};

/* Dequantizes N of a stage's tiles, which lie `stride` bytes apart. */
template <class Formats, int N>
DEVICE void dequantize_tiles(const Tiles &m, const char *first, int stride, int column, const char *codebook,
                             Fragment (*weights)[4]) {
    Formats::visit(m, [&](auto format) INLINED {
        using F = decltype(format);
#pragma unroll
        for (int n = 0; n < N; n++) {
            const char *header = first + n * stride;
            const typename F::Share share(
                {header, header + F::sizes(m).header, column % SUPERBLOCK_TILES, m.group, codebook});
#pragma unroll
            for (int i = 0; i < 4; i++) weights[n][i] = share.operand(i);
        }
    });
}

/* Stores a warp's sums for one tile row, which are placed as WarpSums says. Rows past the item's had any inputs, and
 * are left out. */
template <class Formats, int OCTETS>
DEVICE void store_sums(const GemmLaunch &g, const GemmItem &item, int tile_row, const float (&sums)[OCTETS][4]) {
    constexpr int COLUMN_ROWS = TILE_INPUTS / TILE_OUTPUTS; /* the tile rows that fill a column of packed rows */
    constexpr int PACKED_STRIDE = TILE_INPUTS / 2;          /* in pairs */
    const GemmOutput &out = g.out;
    const Tiles &m = g.matrix(item.expert);
    const int end = out.kind == GemmOutput::SWIGLU  ? ROUND_UP(m.rows(), 2 * COLUMN_ROWS)
                    : out.kind > GemmOutput::SWIGLU ? ROUND_UP(m.rows(), COLUMN_ROWS)
                                                    : m.rows();
    if (tile_row >= end) return;
    const float unit = tile_row < m.rows() ? Formats::unit(m) : 0;
    const int output = tile_row * TILE_OUTPUTS + lane_id() / 4 * 2, first = lane_id() % 4 * 2;
    const float2 bias = out.bias ? __ldg((const float2 *)(out.bias + output)) : float2{};

    /* The lane's nth row, counted from its first, and its two results there. */
    const auto row_of = [](int n) { return n / 2 * OCTET + n % 2; };
    const auto is_real = [&](int n) { return row_of(n) < item.n_rows - first; };
    const auto results = [&](int n) { return multiply_add({sums[n / 2][n % 2], sums[n / 2][n % 2 + 2]}, unit, bias); };
    const auto for_each_row = [&](auto store) INLINED {
#pragma unroll
        for (int n = 0; n < 2 * OCTETS; n++) {
            if (row_of(n) % (2 * ROW_STEP) == 0 && row_of(n) >= item.n_rows) break;
            store(n);
        }
    };
    const auto store_pair = [](bool real, unsigned *to, unsigned pair) {
        materialize(pair); /* or it would be computed behind a branch */
        if (real) *to = pair;
    };
    const size_t plain = (size_t)(item.first_row + first) * out.stride + output;
    const PackedRows packed = {(uint4 *)out.first, out.stride};
    if (out.kind == GemmOutput::NARROW) {
        unsigned *to = (unsigned *)out.first + plain / 2;
        const int stride = out.stride / 2;
        for_each_row([&](int n) { store_pair(is_real(n), to + row_of(n) * stride, pack(results(n).x, results(n).y)); });
    } else if (out.kind == GemmOutput::WIDE || out.kind == GemmOutput::ADDED) {
        float *to = (float *)out.first + plain;
        const bool added = out.kind == GemmOutput::ADDED;
        for_each_row([&](int n) { store_or_add(is_real(n), added, to + row_of(n) * out.stride, results(n)); });
    } else if (out.kind == GemmOutput::SWIGLU) {
        unsigned *to = &packed.pair(item.first_row + lane_id() / 4, tile_row * TILE_OUTPUTS / 2 + first);
        const auto gated = [&](int n) { return silu(results(n).x) * results(n).y; };
        for_each_row([&](int n) {
            if (n % 2 == 0)
                store_pair(row_of(n) < item.n_rows - lane_id() / 4, to + row_of(n) * PACKED_STRIDE,
                           transpose_pairs(pack(gated(n), gated(n + 1))));
        });
    } else {
        constexpr int AT_ONCE = 16; /* gates that are fetched together */
        unsigned *const to[2] = {&packed.pair(item.first_row + first, output),
                                 &packed.pair(item.first_row + first + 1, output)};
        const auto at = [&](int n) { return to[n % 2] + n / 2 * OCTET * PACKED_STRIDE; };
        if (out.kind == GemmOutput::GATE)
            return for_each_row([&](int n) { store_pair(is_real(n), at(n), pack(results(n).x, results(n).y)); });
        unsigned gates[AT_ONCE];
        for_each_row([&](int n) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (n % AT_ONCE == 0) gates[i] = is_real(n + i) ? *at(n + i) : 0;
            store_pair(is_real(n), at(n), swiglu_pair(gates[n % AT_ONCE], results(n)));
        });
    }
}
