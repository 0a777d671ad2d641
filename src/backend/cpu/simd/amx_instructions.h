/* AMX's instructions, on the tile registers 0 to 7. They are spelled in assembly because GCC's intrinsics do not tell
 * the compiler which memory they touch. A test defines EMULATED_AMX, and has its own. */
#pragma once

#include <stdint.h>

struct tile_config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

#ifndef EMULATED_AMX
static void tiles_configure(const struct tile_config *config) {
    __asm__ volatile("ldtilecfg %0" : : "m"(*config));
}

/* Without this, every context switch would save 8 KB of tiles, and an idle core could not enter its deepest sleep. */
static void tiles_release(void) {
    __asm__ volatile("tilerelease");
}

#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define TILE_LOAD(tile, from, stride)                                                                                  \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"((size_t)(stride)) : "memory")
#define TILE_STORE(tile, to, stride)                                                                                   \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"((size_t)(stride)) : "memory")

/* sums += x times w, where x has signed bytes and w unsigned ones, four columns to a lane. */
#define TILE_DOT_BYTES(sums, x, w) __asm__ volatile("tdpbsud %%tmm" #w ", %%tmm" #x ", %%tmm" #sums : :)
#endif
