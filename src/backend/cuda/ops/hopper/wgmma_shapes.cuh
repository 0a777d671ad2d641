/* The further WGMMA shapes that attention and DeltaNet need, and the moves between their operands and a tile. */
#pragma once

#include "backend/cuda/ops/hopper/wgmma.cuh"

#define REGISTERS_72 REGISTERS_64 ", %32, %33, %34, %35 "

/* c[64 x 128] = a[64 x 16] b[128 x 16]', plus c if `add`. */
DEVICE void wgmma_transposed(float (&c)[16][4], uint64_t a, uint64_t b, bool add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;" WGMMA(128) "%64, %65, p, 1, 1, 0, 0; }"
                 : OPERANDS_128(c, 0)
                 : "l"(a), "l"(b), "r"(int(add)));
}

/* c[64 x 64] = a[64 x 16] b[64 x 16]', plus c if `add`. */
DEVICE void wgmma_transposed(float (&c)[8][4], const Fragment &a, uint64_t b, bool add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;" WGMMA(64) "{%32, %33, %34, %35}, %36, p, 1, 1, 0; }"
                 : OPERANDS_64(c, 0)
                 : FRAGMENT_OPERANDS(a), "l"(b), "r"(int(add)));
}

/* c[64 x 72] += a[64 x 16] b[16 x 72] */
DEVICE void wgmma(float (&c)[9][4], const Fragment &a, uint64_t b) {
    asm volatile(WGMMA(72) "{%36, %37, %38, %39}, %40, 1, 1, 1, 1;"
                 : OPERANDS_64(c, 0), OCTET_OPERANDS(c, 8)
                 : FRAGMENT_OPERANDS(a), "l"(b));
}

/* stmatrix, the reverse of load_matrices(). */
template <bool TRANSPOSE>
DEVICE void store_matrices(void *p, const Fragment &f) {
    if (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(p)),
                     FRAGMENT_OPERANDS(f)
                     : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(p)),
                     FRAGMENT_OPERANDS(f)
                     : "memory");
}

/* Returns this lane's address for ldmatrix or stmatrix in the 16 x 16 block at (row, column), whose quarters come in
 * the order of SharedTile's down_first(), or if ACROSS of across_first(). All the blocks of a tile share four
 * registers. */
template <bool ACROSS, int ROWS, int COLUMNS>
DEVICE bf16 *matrix_row(SwizzledTile<ROWS, COLUMNS> &tile, unsigned row, unsigned column) {
    const unsigned lane = lane_id(), down = ACROSS ? lane % 8 + lane / 16 * 8 : lane % 16,
                   right = ACROSS ? lane / 8 % 2 : lane / 16;
    return (bf16 *)(tile.pieces[column / 64][row] + ((8 * down + (right ^ lane % 8)) ^ column / 8 % 8));
}

/* Returns warp_id() in a way that tells the compiler that a warp agrees on it. */
DEVICE int uniform_warp_id() {
    return __shfl_sync(ALL_LANES, warp_id(), 0);
}

template <class T>
DEVICE T &swizzled_shared() {
    extern __shared__ __align__(1024) char aligned_memory[];
    return *(T *)aligned_memory;
}
