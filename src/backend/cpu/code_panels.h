/* How a panel (panels.h) stores weights that are multiplied as integers, in nearly the bytes that their file takes.
 *
 * A panel is a run of steps of 32 columns. A header comes before each span of steps: a plain layout's group, a
 * superblock, or for NVFP4 the whole row. Each field below has one entry for every row of the panel.
 *
 *     header   plain: 16-bit scales, then any biases. Superblocks: d, then any dmin. NVFP4: the rows' f32 scales
 *     step     scale bytes, in the way of enum scale_format; then either
 *              bit planes   of 8, 4, 2 or 1 bits, the low one first. A code of 3, 5 or 6 bits takes two planes
 *              or for a codebook: the indexes' high bits, a sign word, and each index's low byte
 *
 * The codes of a step fill 16 vectors of bytes: vector 2 q + h has columns 4 q to 4 q + 3 of the rows in half h of the
 * panel. A plane of b bits packs 8 / b consecutive vectors into one, the first in the lowest bits of each byte.
 *
 * In a sign word, column 8 o + 4 q + i has bit o + 4 q of byte i. Where the file stores seven signs of each eight, the
 * four parities of the word carry a nibble. Indexes and bf16 halves are in paired order: row r, then row r + LANES. */
#pragma once

#include "weights/matrix.h"

enum { STEP_COLS = 32 };

enum scale_format {
    SCALES_IN_HEADER,   /* none in the step */
    SCALES_BYTES,       /* for each group a signed byte, then any mins likewise */
    SCALES_NIBBLES,     /* for each group a byte: the scale under the min */
    SCALES_E4M3,        /* for each group a byte */
    SCALES_ODD_NIBBLES, /* a byte with a nibble s for each group, whose scale is 2 s + 1 */
    SCALES_IN_PARITY,   /* the sign word's nibble is s */
    SCALES_IN_HIGH,     /* IQ1_S: bits 12 to 14 of the high bits are s */
};

enum sign_format {
    SIGNS_NONE,
    SIGNS_WORD,
    SIGNS_WITH_PARITY, /* the nibble is the scale or else the indexes' high bits */
    SIGNS_OF_DELTA,    /* IQ1: among the high bits, over each index's three or else at bit 15 */
};

struct code_format {
    int bits;       /* in the planes; 0 with a codebook */
    int range_bits; /* decoded codes are below 2^this: 4, 5, 6 or 8 */
    int group;      /* columns of a step that share a scale: 16 or 32 */
    enum scale_format scales;
    enum coding coding;        /* CODING_AFFINE with SCALES_IN_HEADER also stands for symmetric codes */
    int zero;                  /* the decoded code that stands for 0 */
    float unit;                /* of a decoded code */
    int point_cols, high_bits; /* of a codebook's point, and of its index beyond a byte */
    enum sign_format signs;
    bool unpacked; /* this is no panel, but the kernels' buffer of decoded steps */
};

/* clang-format off */
#define PLAIN_CODE_FORMATS(X) \
    X(PLAIN_2, 2, 4, 32, SCALES_IN_HEADER,   CODING_AFFINE,      0, 1) \
    X(PLAIN_3, 3, 4, 32, SCALES_IN_HEADER,   CODING_AFFINE,      0, 1) \
    X(PLAIN_4, 4, 4, 32, SCALES_IN_HEADER,   CODING_AFFINE,      0, 1) \
    X(PLAIN_5, 5, 5, 32, SCALES_IN_HEADER,   CODING_AFFINE,      0, 1) \
    X(PLAIN_6, 6, 6, 32, SCALES_IN_HEADER,   CODING_AFFINE,      0, 1) \
    X(PLAIN_8, 8, 8, 32, SCALES_IN_HEADER,   CODING_AFFINE,      0, 1)
#define CODE_FORMATS(X) \
    PLAIN_CODE_FORMATS(X) \
    X(IQ4_NL,  4, 8, 32, SCALES_IN_HEADER,   CODING_IQ4,       128, 1) \
    X(MXFP4,   4, 5, 32, SCALES_IN_HEADER,   CODING_E2M1,       16, 0.5f) \
    X(NVFP4,   4, 6, 16, SCALES_E4M3,        CODING_E2M1,       32, 0.5f) \
    X(Q2_K,    2, 4, 16, SCALES_NIBBLES,     CODING_AFFINE,      0, 1) \
    X(Q3_K,    3, 4, 16, SCALES_BYTES,       CODING_SYMMETRIC,   4, 1) \
    X(Q4_K,    4, 4, 32, SCALES_BYTES,       CODING_AFFINE,      0, 1) \
    X(Q5_K,    5, 5, 32, SCALES_BYTES,       CODING_AFFINE,      0, 1) \
    X(Q6_K,    6, 6, 16, SCALES_BYTES,       CODING_SYMMETRIC,  32, 1) \
    X(IQ4_XS,  4, 8, 32, SCALES_BYTES,       CODING_IQ4,       128, 1) \
    X(IQ3_S,   0, 5, 32, SCALES_BYTES,       CODING_CODEBOOK,   16, 1,      4, 1, SIGNS_WORD) \
    X(IQ3_XXS, 0, 6, 32, SCALES_IN_PARITY,   CODING_CODEBOOK,   32, 0.5f,   4, 0, SIGNS_WITH_PARITY) \
    X(IQ2_S,   0, 8, 16, SCALES_ODD_NIBBLES, CODING_CODEBOOK,  128, 0.125f, 8, 2, SIGNS_WORD) \
    X(IQ2_XS,  0, 8, 16, SCALES_ODD_NIBBLES, CODING_CODEBOOK,  128, 0.125f, 8, 1, SIGNS_WITH_PARITY) \
    X(IQ2_XXS, 0, 8, 32, SCALES_IN_PARITY,   CODING_CODEBOOK,  128, 0.125f, 8, 0, SIGNS_WITH_PARITY) \
    X(IQ1_M,   0, 6, 16, SCALES_ODD_NIBBLES, CODING_CODEBOOK,   32, 0.125f, 8, 3, SIGNS_OF_DELTA) \
    X(IQ1_S,   0, 5, 32, SCALES_IN_HIGH,     CODING_CODEBOOK,   16, 0.125f, 8, 3, SIGNS_OF_DELTA)
/* clang-format on */

/* Those from CODES_Q2_K on are in the order of enum superblock_type. */
#define CODE_FORMAT_ID(name, ...) CODES_##name,
enum code_format_id { CODE_FORMATS(CODE_FORMAT_ID) N_CODE_FORMATS };

enum code_format_id code_format_id_of(struct layout layout);
const struct code_format *code_format_of(struct layout layout);

/* These give the bytes that one row has in the fields of a step. */
static inline int step_scale_bytes(struct code_format f) {
    if (f.scales == SCALES_BYTES) return STEP_COLS / f.group * (f.coding == CODING_AFFINE ? 2 : 1);
    if (f.scales == SCALES_NIBBLES || f.scales == SCALES_E4M3) return STEP_COLS / f.group;
    return f.scales == SCALES_ODD_NIBBLES;
}

static inline int step_high_bytes(struct code_format f) {
    return f.signs == SIGNS_OF_DELTA ? 2 : f.signs == SIGNS_WORD;
}

static inline int step_sign_bytes(struct code_format f) {
    return f.signs == SIGNS_WORD || f.signs == SIGNS_WITH_PARITY ? 4 : 0;
}

static inline int step_bytes(struct code_format f) {
    int codes = f.bits ? STEP_COLS / 8 * f.bits : STEP_COLS / f.point_cols;
    return step_scale_bytes(f) + step_high_bytes(f) + step_sign_bytes(f) + codes;
}

/* The bits of a code's low plane. The rest are in the high one. */
static inline int low_plane_bits(struct code_format f) {
    return f.bits == 8 ? 8 : f.bits >= 4 ? 4 : 2;
}

static inline int header_bytes(struct code_format f, bool affine) {
    return affine || f.scales == SCALES_E4M3 ? 4 : 2;
}

/* A span is 2^this steps, for a layout with that group. */
static inline int span_shift(struct code_format f, int group) {
    if (f.scales == SCALES_E4M3) return 30;
    return __builtin_ctz((unsigned)(f.scales == SCALES_IN_HEADER ? group : SUPERBLOCK_COLS) / STEP_COLS);
}

size_t code_panel_bytes(struct layout layout, int height, int cols);

/* Writes one panel from `height` rows as matrix_read() gives them, and matrix_row_scale() of each. */
void code_panel_pack(struct layout layout, int height, int cols, struct plain_rows in, const float *row_scales,
                     void *panel);

/* A word for each point of a type's codebook. Four elements are its bytes, in the format's unit. Eight are its nibbles,
 * columns 0 to 3 the low ones, and each is the element's rank among the codebook's three values. */
const uint32_t *code_panel_points(enum superblock_type type);
