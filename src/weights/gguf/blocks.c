/* A block of 32 weights, or of 256 for the K and most IQ types, has a 16-bit scale d, and perhaps a second float m.
 * Blocks of 256 scale those by small integers for each group. Every type comes out as plain codes and factors. */
#include "weights/gguf/blocks.h"

static float half(const uint8_t *at) {
    return f16_widen((uint16_t)(at[0] | at[1] << 8));
}

/* `n` bytes hold 2 n codes: first all the low nibbles, then all the high ones. */
static inline void nibbles(const uint8_t *restrict q, int n, uint8_t *restrict codes) {
    for (int i = 0; i < n; i++) codes[i] = q[i] & 15, codes[n + i] = q[i] >> 4;
}

/* 64 bytes hold 256 fields of two bits, in two runs of 32 bytes. Each is ORed into its code at bit `at`. */
static inline void add_pairs(const uint8_t *restrict q, int at, uint8_t *restrict codes) {
    for (int j = 0; j < 8; j++)
        for (int i = 0; i < 32; i++) codes[32 * j + i] |= (q[j / 4 * 32 + i] >> 2 * (j % 4) & 3) << at;
}

/* The same for 32 bytes of single bits. */
static inline void add_bits(const uint8_t *restrict h, int at, uint8_t *restrict codes) {
    for (int j = 0; j < 8; j++)
        for (int i = 0; i < 32; i++) codes[32 * j + i] |= (h[i] >> j & 1) << at;
}

/* Bit i of `bits` as byte i, 0 or 1. */
static uint64_t bytes_of_bits(uint8_t bits) {
    const uint64_t ones = 0x0101010101010101;
    return (((bits * ones & 0x8040201008040201) + 0x7f * ones) >> 7) & ones;
}

static void xor_word(uint8_t *codes, uint64_t with) {
    uint64_t word;
    memcpy(&word, codes, sizeof word);
    word ^= with;
    memcpy(codes, &word, sizeof word);
}

/* h[4], q[16] */
static void five_bits(const uint8_t *restrict h, uint8_t *restrict codes) {
    nibbles(h + 4, 16, codes);
    for (int i = 0; i < 4; i++) xor_word(codes + 8 * i, bytes_of_bits(h[i]) << 4);
}

#define UNPACK(name) static void name(const uint8_t *restrict b, uint8_t *restrict codes, float *scales, float *biases)

UNPACK(q4_0) { /* d, q[16]; also IQ4_NL */
    nibbles(b + 2, 16, codes);
    *biases = -8 * (*scales = half(b));
}

UNPACK(q4_1) { /* d, m, q[16] */
    nibbles(b + 4, 16, codes);
    *scales = half(b), *biases = half(b + 2);
}

UNPACK(q5_0) { /* d, h[4], q[16] */
    five_bits(b + 2, codes);
    *biases = -16 * (*scales = half(b));
}

UNPACK(q5_1) { /* d, m, h[4], q[16] */
    five_bits(b + 4, codes);
    *scales = half(b), *biases = half(b + 2);
}

UNPACK(q8_0) { /* d, signed q[32] */
    for (int i = 0; i < 32; i++) codes[i] = b[2 + i] ^ 128;
    *biases = -128 * (*scales = half(b));
}

UNPACK(mxfp4) { /* exponent, q[16] */
    nibbles(b + 1, 16, codes);
    *scales = dtype_read(DTYPE_E8M0, b, 0);
}

UNPACK(q2_k) { /* s[16], q[64], d, m */
    memset(codes, 0, 256);
    add_pairs(b + 16, 0, codes);
    float d = half(b + 80), m = half(b + 82);
    for (int j = 0; j < 16; j++) scales[j] = d * (float)(b[j] & 15), biases[j] = -m * (float)(b[j] >> 4);
}

UNPACK(q3_k) { /* h[32], q[64], s[12], d */
    memset(codes, 0, 256);
    add_pairs(b + 32, 0, codes);
    add_bits(b, 2, codes);
    const uint8_t *s = b + 96;
    float d = half(b + 108);
    for (int j = 0; j < 16; j++) {
        int steps = (s[j % 8] >> 4 * (j / 8) & 15) | (s[8 + j % 4] >> 2 * (j / 4) & 3) << 4;
        biases[j] = -4 * (scales[j] = d * (float)(steps - 32));
    }
}

/* d, m, s[12]: six bits for each of eight scales and eight biases. */
static void k_factors(const uint8_t *b, float *scales, float *biases) {
    const uint8_t *s = b + 4;
    float d = half(b), m = half(b + 2);
    for (int j = 0; j < 4; j++) {
        scales[j] = d * (float)(s[j] & 63);
        biases[j] = -m * (float)(s[j + 4] & 63);
        scales[j + 4] = d * (float)((s[j + 8] & 15) | s[j] >> 6 << 4);
        biases[j + 4] = -m * (float)(s[j + 8] >> 4 | s[j + 4] >> 6 << 4);
    }
}

UNPACK(q4_k) { /* d, m, s[12], q[128] */
    for (int j = 0; j < 4; j++) nibbles(b + 16 + 32 * j, 32, codes + 64 * j);
    k_factors(b, scales, biases);
}

UNPACK(q5_k) { /* d, m, s[12], h[32], q[128] */
    for (int j = 0; j < 4; j++) nibbles(b + 48 + 32 * j, 32, codes + 64 * j);
    add_bits(b + 16, 4, codes);
    k_factors(b, scales, biases);
}

UNPACK(q6_k) { /* q[128], h[64], signed s[16], d */
    for (int j = 0; j < 2; j++) nibbles(b + 64 * j, 64, codes + 128 * j);
    add_pairs(b + 128, 4, codes);
    float d = half(b + 208);
    for (int j = 0; j < 16; j++) biases[j] = -32 * (scales[j] = d * (float)(int8_t)b[192 + j]);
}

UNPACK(iq4_xs) { /* d, h[2], s[4], q[128] */
    float d = half(b);
    for (int j = 0; j < 8; j++) {
        int steps = (b[4 + j / 2] >> 4 * (j % 2) & 15) | (b[2 + j / 4] >> 2 * (j % 4) & 3) << 4;
        scales[j] = d * (float)(steps - 32);
        nibbles(b + 8 + 16 * j, 16, codes + 32 * j);
    }
}

/* d, q[64], h[8], signs[32], s[4]. A weight is an odd number from -15 to 15, which is 2 * code - 15: magnitude k from
 * the codebook is code 8 + k, and flipping all four bits negates it. */
UNPACK(iq3_s) {
    for (int i = 0; i < 64; i++) {
        uint32_t four = iq3s_codebook[b[2 + i] | (b[66 + i / 8] >> i % 8 & 1) << 8];
        four = (four | four << 10) & 0x3f003f;
        memcpy(codes + 4 * i, &(uint32_t){((four | four << 5) & 0x07070707) | 0x08080808}, 4);
    }
    for (int i = 0; i < 32; i++) xor_word(codes + 8 * i, 15 * bytes_of_bits(b[74 + i]));
    float d = half(b);
    for (int j = 0; j < 8; j++) {
        float unit = d * (float)(1 + 2 * (b[106 + j / 2] >> 4 * (j % 2) & 15));
        scales[j] = 2 * unit, biases[j] = -15 * unit;
    }
}

enum { ID_F32 = 0, ID_F16 = 1, ID_BF16 = 30 };

/* By id. Those with only a name are not read as blocks. */
static const struct block_type types[] = {
    [2] = {"Q4_0", 32, 18, {4, 32, DTYPE_F16}, q4_0},
    [3] = {"Q4_1", 32, 20, {4, 32, DTYPE_F16}, q4_1},
    [6] = {"Q5_0", 32, 22, {5, 32, DTYPE_F16}, q5_0},
    [7] = {"Q5_1", 32, 24, {5, 32, DTYPE_F16}, q5_1},
    [8] = {"Q8_0", 32, 34, {8, 32, DTYPE_F16}, q8_0},
    [10] = {"Q2_K", 256, 84, {2, 16, DTYPE_F16}, q2_k},
    [11] = {"Q3_K", 256, 110, {3, 16, DTYPE_F16}, q3_k},
    [12] = {"Q4_K", 256, 144, {4, 32, DTYPE_F16}, q4_k},
    [13] = {"Q5_K", 256, 176, {5, 32, DTYPE_F16}, q5_k},
    [14] = {"Q6_K", 256, 210, {6, 16, DTYPE_F16}, q6_k},
    [20] = {"IQ4_NL", 32, 18, {4, 32, DTYPE_F16, CODING_IQ4}, q4_0},
    [21] = {"IQ3_S", 256, 110, {4, 32, DTYPE_F16}, iq3_s},
    [23] = {"IQ4_XS", 256, 136, {4, 32, DTYPE_F16, CODING_IQ4}, iq4_xs},
    [39] = {"MXFP4", 32, 17, {4, 32, DTYPE_E8M0, CODING_E2M1}, mxfp4},
    /* clang-format off */
    [ID_F32] = {"F32"}, [ID_F16] = {"F16"}, [ID_BF16] = {"BF16"},
    [9] = {"Q8_1"}, [15] = {"Q8_K"}, [16] = {"IQ2_XXS"}, [17] = {"IQ2_XS"}, [18] = {"IQ3_XXS"}, [19] = {"IQ1_S"},
    [22] = {"IQ2_S"}, [24] = {"I8"}, [25] = {"I16"}, [26] = {"I32"}, [27] = {"I64"}, [28] = {"F64"}, [29] = {"IQ1_M"},
    [34] = {"TQ1_0"}, [35] = {"TQ2_0"}, [40] = {"NVFP4"}, [41] = {"Q1_0"}, [42] = {"Q2_0"}, [43] = {"F8_E4M3"},
    /* clang-format on */
};

void blocks_set_type(struct tensor *t, uint32_t id) {
    const struct block_type *type = id < COUNT(types) && types[id].name ? &types[id] : NULL;
    t->type_name = type ? type->name : "of an unknown type";
    t->blocks = type && type->unpack ? type : NULL;
    t->type = t->blocks       ? TENSOR_BLOCKS
              : id == ID_F32  ? TENSOR_F32
              : id == ID_F16  ? TENSOR_F16
              : id == ID_BF16 ? TENSOR_BF16
                              : TENSOR_OTHER;
}

uint64_t blocks_bytes(const struct tensor *t, int64_t weights) {
    if (t->blocks) return (uint64_t)(weights / t->blocks->cols * t->blocks->bytes);
    return tensor_has_floats(t) ? (uint64_t)(weights * dtype_bytes((enum dtype)t->type)) : 0;
}
