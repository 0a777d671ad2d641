/* AMX's instructions in AVX2, as Intel's manual defines them. What would fault on a processor fails an assert. */
#pragma once

#include <assert.h>
#include <immintrin.h>
#include <string.h>

#define EMULATED_AMX
#include "backend/cpu/simd/amx_instructions.h"

enum { TILES = 8, TILE_ROWS = 16, TILE_ROW_BYTES = 64 };

static _Thread_local struct tile_config shapes;
static _Thread_local char tile_data[TILES][TILE_ROWS][TILE_ROW_BYTES];

static void tiles_configure(const struct tile_config *config) {
    assert(config->palette == 1 && !config->start_row);
    for (int i = 0; i < TILES; i++) assert(config->rows[i] <= TILE_ROWS && config->row_bytes[i] <= TILE_ROW_BYTES);
    shapes = *config;
    memset(tile_data, 0, sizeof tile_data);
}

static void tiles_release(void) {
    shapes = (struct tile_config){0};
}

static void TILE_ZERO(int tile) {
    assert(shapes.rows[tile]);
    memset(tile_data[tile], 0, sizeof tile_data[tile]);
}

static void TILE_LOAD(int tile, const void *from, size_t stride) {
    assert(shapes.rows[tile]);
    for (int row = 0; row < shapes.rows[tile]; row++)
        memcpy(tile_data[tile][row], (const char *)from + row * stride, shapes.row_bytes[tile]);
}

static void TILE_STORE(int tile, void *to, size_t stride) {
    assert(shapes.rows[tile]);
    for (int row = 0; row < shapes.rows[tile]; row++)
        memcpy((char *)to + row * stride, tile_data[tile][row], shapes.row_bytes[tile]);
}

/* The kernels have 16 outputs in every tile of sums, so no other width is emulated. */
static void TILE_DOT_BYTES(int sums, int x, int w) {
    assert(shapes.rows[sums] && shapes.rows[sums] == shapes.rows[x] && shapes.row_bytes[x] == 4 * shapes.rows[w]);
    assert(shapes.row_bytes[sums] == TILE_ROW_BYTES && shapes.row_bytes[w] == TILE_ROW_BYTES);
    for (int row = 0; row < shapes.rows[sums]; row++) {
        for (int at = 0; at < TILE_ROW_BYTES; at += sizeof(__m256i)) {
            __m256i *out = (__m256i *)&tile_data[sums][row][at], total = _mm256_loadu_si256(out);
            for (int k = 0; k < shapes.rows[w]; k++) {
                __m256i a = _mm256_broadcastd_epi32(_mm_loadu_si32(&tile_data[x][row][4 * k]));
                __m256i b = _mm256_loadu_si256((const __m256i *)&tile_data[w][k][at]);
                __m256i even = _mm256_madd_epi16(_mm256_srai_epi16(_mm256_slli_epi16(a, 8), 8),
                                                 _mm256_srli_epi16(_mm256_slli_epi16(b, 8), 8));
                __m256i odd = _mm256_madd_epi16(_mm256_srai_epi16(a, 8), _mm256_srli_epi16(b, 8));
                total = _mm256_add_epi32(total, _mm256_add_epi32(even, odd));
            }
            _mm256_storeu_si256(out, total);
        }
    }
}
