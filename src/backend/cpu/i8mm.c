/* The SIMD kernels for NEON with i8mm. Only this file is compiled for those instructions. The layout and the results
 * are those of neon.c, but rows of activations are multiplied in pairs. */
#ifdef __aarch64__
enum { LANES = 4, FLOAT_TILE = 8, CODE_TILE = 8, INT16_TILE = 8, SHORT_SUMS = 0, BYTE_ZERO = 128 };
#define ROW_PAIRS

#include "backend/cpu/simd/neon.h"

const struct kernels i8mm_kernels = KERNEL_SET("i8mm");

INLINE words zip_halves(int which, words a, words b) {
    return (words)(which ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b) : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}

/* smmla multiplies eight columns of two rows of activations by those of two rows of weights. So while a group lasts,
 * the four vectors of a pair of rows each hold a square of two by two sums. */
INLINE void dot_pairs(struct code_format f, const struct decoder *d, const struct step_reader *w, struct activations x,
                      int rows, int group, ints *dots) {
    UNROLLED for (int i = 0; i < 2 * rows; i++) dots[i] = (ints){0};
    UNROLLED for (int col = group * f.group; col < (group + 1) * f.group; col += 8) {
        words quads[2][2], codes[4]; /* eight columns of two rows each: the first two of both halves, then the others */
        load_codes(f, d, w, col / 8, quads);
        UNROLLED for (int half = 0; half < 2; half++) {
            codes[half] = vzip1q_u32(quads[0][half], quads[1][half]) ^ (center_of(f) ? 0x80808080 : 0);
            codes[2 + half] = vzip2q_u32(quads[0][half], quads[1][half]) ^ (center_of(f) ? 0x80808080 : 0);
        }
        UNROLLED for (int row = 0; row < rows; row += 2) {
            int8x16_t pair = vcombine_s8(vld1_s8(block_codes(x, row) + col), vld1_s8(block_codes(x, row + 1) + col));
            UNROLLED for (int i = 0; i < 4; i++) dots[2 * row + i] =
                vmmlaq_s32(dots[2 * row + i], pair, (int8x16_t)codes[i]);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        ints *first = dots + i / 2 * 4 + i % 2;
        words left = (words)first[0], right = (words)first[2];
        first[0] = (ints)zip_halves(0, left, right);
        first[2] = (ints)zip_halves(1, left, right);
    }
}
#endif
