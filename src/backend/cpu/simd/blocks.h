/* How a row of quantized activations (struct quantized) lies in memory: its outliers, and then its blocks. */
#pragma once

#include "backend/cpu/simd/vector.h"

/* A bundle's decoded codes for so many steps take 64 KB, and stream from the L2 cache. On Zen 3 that is 3 to 5% faster
 * than chunks that fit the L1 cache, since sums are stored and outliers are added after every chunk. */
enum { CHUNK_STEPS = 512 / PANEL };

/* With 512-bit vectors a chunk's blocks are stored field by field, so that AMX reads only whole cache lines. */
enum { JOINED_BLOCKS = LANES == 16 ? CHUNK_STEPS : 1 };

/* What a bias is multiplied by: the sum of x, as rounded, over an odd block and the one before it, over the block, or
 * over one of its halves. */
enum block_sum { NO_SUM = -1, SUM_OF_PAIR, SUM_OF_BLOCK, SUM_OF_HALF, BLOCK_SUMS = SUM_OF_HALF + 2 };

/* x = scale * code.
 *
 * AVX2 multiplies bytes into 16-bit sums, one for columns 0 and 1 of each four and one for columns 2 and 3. Weights
 * that take a whole byte would overflow those, so for them the scale is raised until no pair of codes adds up to more
 * than 128, and no two pairs that share a sum have magnitudes that add up to more than 255. On normal values that makes
 * the step 1.3 times as large.
 *
 * `centering` has both 16-bit sums of the codes: times -16 for the block, -32 for halves and -128 for quarters. */
struct blocks {
    int8_t codes[JOINED_BLOCKS][BLOCK];
    float scales[JOINED_BLOCKS];
    float sums[BLOCK_SUMS][JOINED_BLOCKS];
    uint32_t centering[SHORT_SUMS ? 7 : 0];
};

struct quantized_row {
    /* The few activations that are so large that their blocks would lose the others. They are multiplied as floats. */
    int outlier_cols[MAX_OUTLIERS]; /* ascending, and INT32_MAX after the last */
    float outliers[MAX_OUTLIERS];

    struct blocks blocks[]; /* with zeros for the outliers */
};

/* It is an odd number of cache lines, so that the rows of a tile fall in different sets. */
static size_t quantized_bytes(int cols) {
    size_t bytes = sizeof(struct quantized_row) + sizeof(struct blocks) * DIV_UP(cols, JOINED_BLOCKS * BLOCK);
    return (DIV_UP(bytes, CACHE_LINE) | 1) * CACHE_LINE;
}

INLINE struct quantized_row *row_of(struct quantized x, int row) {
    return (struct quantized_row *)(x.at + row * x.stride);
}

/* Returns whether a row has an outlier of that index, and it comes before `step`. */
INLINE bool outlier_before(const struct quantized_row *row, int index, int step) {
    return index < MAX_OUTLIERS && row->outlier_cols[index] < step * BLOCK;
}

/* A tile's rows of activations, at one step of a chunk. */
struct activations {
    const struct blocks *chunk; /* the first row's */
    size_t stride;              /* in bytes */
    size_t step;
};

INLINE struct activations activations_at(struct quantized x, int row, size_t chunk_start) {
    return (struct activations){row_of(x, row)->blocks + chunk_start / JOINED_BLOCKS, x.stride};
}

INLINE const struct blocks *blocks_of(struct activations x, int row) {
    return (const struct blocks *)((const char *)(x.chunk + (JOINED_BLOCKS > 1 ? 0 : x.step)) + row * x.stride);
}

INLINE const int8_t *block_codes(struct activations x, int row) {
    return blocks_of(x, row)->codes[JOINED_BLOCKS > 1 ? x.step : 0];
}

INLINE float block_scale(struct activations x, int row) {
    return blocks_of(x, row)->scales[JOINED_BLOCKS > 1 ? x.step : 0];
}

INLINE float block_sum(struct activations x, int row, enum block_sum which) {
    return blocks_of(x, row)->sums[which][JOINED_BLOCKS > 1 ? x.step : 0];
}
