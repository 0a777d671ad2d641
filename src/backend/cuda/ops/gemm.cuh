/* GEMM for prefill, which dequantizes the weights in registers on their way to the tensor cores. A result is summed
 * over its inputs in order, by one warp, so a row's bits do not depend on how many others there are. It also serves MoE
 * as a grouped GEMM. */
#pragma once

#include "backend/cuda/ops/tiles.cuh"
#include "backend/cuda/pass.cuh"

/* A GEMM's bf16 inputs, as its shared memory wants them: [tile column][row][8 pieces of 16 bytes]. Pieces 2 i and
 * 2 i + 1 have the inputs of MMA i in the order of tiles.cuh, and are then swizzled by the row's number. Inputs past
 * the last, to the end of its tile column, are zero. */
struct PackedRows {
    static constexpr int PIECES = 8;

    uint4 *first;
    int n_rows;
    uint4 *quantized; /* room for as many again, where the GEMM may put them in int8 */

    __device__ uint4 *column(int index) const { return first + (size_t)index * n_rows * PIECES; }
    DEVICE unsigned place(unsigned row, unsigned piece) { return row * PIECES + (piece ^ row % 8); }

    /* Two neighbouring inputs, from an even one on. */
    __device__ unsigned &pair(int row, unsigned input) const {
        return (
            (unsigned *)(column(input / TILE_INPUTS) + place(row, input / 32 % 2 * 4 + input / 2 % 4)))[input / 8 % 4];
    }
};

/* These two fill `to`, and return it. The first may apply GELU, and the second applies RMSNorm with that weight. */
PackedRows pack_rows(const Gpu &gpu, Operand from, int width, PackedRows to, enum gelu gelu = GELU_NONE);
PackedRows pack_normalized(const Gpu &gpu, Rows<float> from, int width, const float *weight, float epsilon,
                           PackedRows to);

/* What becomes of a GEMM's results. */
struct GemmOutput {
    enum Kind {
        NARROW, /* they are stored as bf16 */
        WIDE,   /* or as f32 */
        ADDED,  /* they are added to f32 rows */
        SWIGLU, /* gates and ups alternate, and their SwiGLU is packed for the next GEMM */
        GATE,   /* they wait in the packed rows */
        UP,     /* for a second GEMM, whose results turn them into their SwiGLU */
    } kind;
    void *first;
    int stride;        /* of plain rows, or the number of packed ones */
    const float *bias; /* or null */

    static GemmOutput of(Rows<bf16> rows, const float *bias = nullptr) {
        return {NARROW, rows.first, rows.stride, bias};
    }
    static GemmOutput of(Rows<float> rows, const float *bias = nullptr) {
        return {WIDE, rows.first, rows.stride, bias};
    }
    static GemmOutput added_to(Rows<float> rows, const float *bias = nullptr) {
        return {ADDED, rows.first, rows.stride, bias};
    }
    static GemmOutput packed(Kind kind, PackedRows rows) { return {kind, rows.first, rows.n_rows}; }
};

void gemm(const Gpu &gpu, const Tiles &weights, PackedRows in, const GemmOutput &out);

/* Rows of a grouped GEMM that one expert multiplies. They are at most gemm_group_rows(), and start at a multiple of 8.
 */
struct alignas(16) RowGroup {
    int expert, first_row, n_rows;
    int first_source; /* its place among a GroupedGemm's `sources` */
};

/* A block multiplies at most so many rows at a time, in the kernel for few rows, with mma.sync and with wgmma. A
 * group's are gathered, which takes room for more tile columns. */
constexpr int FEW_ROWS = 32, MMA_ROWS = 128, WGMMA_ROWS = 256, WGMMA_GROUP_ROWS = 160;

inline int gemm_group_rows(const Gpu &gpu) {
    return gpu.has_wgmma ? WGMMA_GROUP_ROWS : MMA_ROWS;
}

struct GroupedGemm {
    Tiles routed, shared;   /* the first expert's matrix, and that of expert `n_routed` */
    int n_routed;           /* their matrices lie one after another */
    const int64_t *offsets; /* or, unless this is null, each so many bytes from the first */

    const RowGroup *groups; /* any empty ones come last */
    int n_groups;
    int most_rows; /* in a group */

    PackedRows in;
    const int *sources; /* null, or the row of `in` that each row of a group is */
    GemmOutput out;
};

void grouped_gemm(const Gpu &gpu, const GroupedGemm &g);
