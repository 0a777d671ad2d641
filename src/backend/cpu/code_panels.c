/* Repacks rows of quantized weights into the bit planes of code_panels.h, 256 columns of a panel at a time. */
#include "backend/cpu/code_panels.h"

#include <pthread.h>

#include "backend/cpu/panels.h"
#include "weights/unpacked_row.h"

enum { STEP_VECTORS = 16, MAX_POINTS = 2048 };

enum code_format_id code_format_id_of(struct layout layout) {
    if (layout.superblock) return (enum code_format_id)(CODES_Q2_K + (int)layout.superblock - SUPERBLOCK_Q2_K);
    if (layout.coding == CODING_IQ4) return CODES_IQ4_NL;
    if (layout.coding == CODING_E2M1) return layout.floats == DTYPE_E4M3 ? CODES_NVFP4 : CODES_MXFP4;
    return layout.bits == 8 ? CODES_PLAIN_8 : (enum code_format_id)(CODES_PLAIN_2 + layout.bits - 2);
}

const struct code_format *code_format_of(struct layout layout) {
#define CODE_FORMAT(name, ...) {__VA_ARGS__},
    static const struct code_format formats[] = {CODE_FORMATS(CODE_FORMAT)};
    return &formats[code_format_id_of(layout)];
}

size_t code_panel_bytes(struct layout layout, int height, int cols) {
    struct code_format f = *code_format_of(layout);
    size_t steps = DIV_UP(cols, STEP_COLS), spans = steps ? ((steps - 1) >> span_shift(f, layout.group)) + 1 : 0;
    return height * (spans * header_bytes(f, layout.coding == CODING_AFFINE) + steps * step_bytes(f));
}

static uint32_t point_words[N_SUPERBLOCK_TYPES - SUPERBLOCK_IQ3_S][MAX_POINTS];

static void make_point_words(void) {
    for (enum superblock_type type = SUPERBLOCK_IQ3_S; type < N_SUPERBLOCK_TYPES; type++) {
        const struct codebook *book = codebook_of(type);
        float to_unit = book->unit / code_format_of((struct layout){.superblock = type})->unit;
        for (int at = 0; at < book->n_points * book->width; at++) {
            int value = (int)book->values[at], col = at % book->width;
            int rank = value <= 1 ? value + 1 : value / 17; /* of -1, 0 and 1, or of 8, 25 and 43 */
            uint32_t element = (uint32_t)(book->width == 4 ? (int)((float)value * to_unit) : rank);
            point_words[type - SUPERBLOCK_IQ3_S][at / book->width] |= element << (8 * (col % 4) + col / 4 * 4);
        }
    }
}

const uint32_t *code_panel_points(enum superblock_type type) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_point_words);
    return point_words[type - SUPERBLOCK_IQ3_S];
}

/* A panel that is being written. */
struct packer {
    struct layout layout;
    struct code_format format;
    int height, cols;
    struct plain_rows in;
    const float *row_scales;
    uint8_t *out;                       /* where the next field goes */
    struct superblock rows[MAX_HEIGHT]; /* the current 256 columns. Plain rows have only codes and NVFP4's scales */
};

static void unpack_rows(struct packer *p, int col) {
    for (int row = 0, n = MIN(SUPERBLOCK_COLS, p->cols - col); row < p->height; row++) {
        struct superblock *b = &p->rows[row];
        struct plain_rows in = layout_skip(p->layout, p->in, (size_t)row * p->cols + col);
        if (n < SUPERBLOCK_COLS) *b = (struct superblock){0};
        if (p->layout.superblock) superblock_unpack(p->layout.superblock, in.data, b);
        else unpack_codes(p->layout.bits, in.data, n, b->codes);
        if (p->format.scales == SCALES_E4M3) memcpy(b->scales, in.scales, (size_t)(n / p->layout.group));
    }
}

/* Appends a field of `bytes` bytes for each row. With `paired`, row r is next to row r + LANES. */
static inline void put_field(struct packer *p, const uint32_t *values, int bytes, bool paired) {
    for (int row = 0, lanes = p->height / 2; row < p->height; row++) {
        int place = !paired ? row : row < lanes ? 2 * row : 2 * (row - lanes) + 1;
        for (int i = 0; i < bytes; i++) p->out[place * bytes + i] = (uint8_t)(values[row] >> 8 * i);
    }
    p->out += p->height * bytes;
}

static void put_header(struct packer *p, int col) {
    uint32_t scales[MAX_HEIGHT], biases[MAX_HEIGHT];
    bool affine = p->layout.coding == CODING_AFFINE, nvfp4 = p->format.scales == SCALES_E4M3;
    size_t groups = (size_t)(p->cols / p->layout.group), first = (size_t)(col / p->layout.group);
    for (int row = 0; row < p->height; row++) {
        size_t at = 2 * (row * groups + first);
        if (nvfp4) {
            scales[row] = bits_of_float(p->row_scales[row]);
        } else if (p->layout.superblock) {
            scales[row] = f16_narrow(p->rows[row].d), biases[row] = f16_narrow(p->rows[row].dmin);
        } else {
            scales[row] = read_u16((const uint8_t *)p->in.scales + at);
            biases[row] = affine ? read_u16((const uint8_t *)p->in.biases + at) : 0;
        }
    }
    put_field(p, scales, nvfp4 ? 4 : 2, p->layout.floats == DTYPE_BF16);
    if (affine) put_field(p, biases, 2, p->layout.floats == DTYPE_BF16);
}

/* Byte `index` of a row's scales in a step. */
static uint32_t scale_byte(struct code_format f, const struct superblock *b, int step, int index) {
    int groups = f.group == STEP_COLS ? 1 : 2, at = step * groups + index;
    if (f.scales == SCALES_NIBBLES) return (uint32_t)(b->scales[at] | b->mins[at] << 4);
    if (f.scales == SCALES_ODD_NIBBLES) return (uint32_t)(b->scales[at] / 2 | b->scales[at + 1] / 2 << 4);
    return index < groups ? (uint8_t)b->scales[at] : b->mins[at - groups];
}

static uint32_t high_bits(struct code_format f, const struct superblock *b, int step) {
    int points = STEP_COLS / f.point_cols;
    bool own_signs = f.signs == SIGNS_OF_DELTA && f.scales != SCALES_IN_HIGH;
    uint32_t bits = 0;
    for (int i = 0; i < points; i++) {
        int high = b->points[step * points + i] >> 8 | (own_signs ? b->signs[4 * step + i] << 3 : 0);
        bits |= (uint32_t)high << i * (f.high_bits + own_signs);
    }
    if (f.scales == SCALES_IN_HIGH) bits |= (uint32_t)(b->scales[step] / 2 << 12 | b->signs[4 * step] << 15);
    return bits;
}

static uint32_t sign_word(struct code_format f, const struct superblock *b, int step) {
    uint32_t word = 0;
    for (int i = 0; i < 8; i++) { /* the multiply moves bit k of four signs to byte k */
        uint32_t four = (uint32_t)read_nibble(b->signs + 4 * step, i);
        word |= (four * 0x204081 & 0x01010101) << (i / 2 + i % 2 * 4);
    }
    if (f.signs == SIGNS_WORD) return word;
    return word ^ (f.scales == SCALES_IN_PARITY ? (uint32_t)b->scales[step] / 2 : high_bits(f, b, step)) << 28;
}

static void put_points(struct packer *p, int step) {
    struct code_format f = p->format;
    uint32_t values[MAX_HEIGHT];
    for (int row = 0; step_high_bytes(f) && row < p->height; row++) values[row] = high_bits(f, &p->rows[row], step);
    if (step_high_bytes(f)) put_field(p, values, step_high_bytes(f), true);
    for (int row = 0; step_sign_bytes(f) && row < p->height; row++) values[row] = sign_word(f, &p->rows[row], step);
    if (step_sign_bytes(f)) put_field(p, values, 4, false);
    for (int points = STEP_COLS / f.point_cols, at = step * points; at < (step + 1) * points; at++) {
        for (int row = 0; row < p->height; row++) values[row] = p->rows[row].points[at];
        put_field(p, values, 1, true);
    }
}

/* Appends `bits` bits of each code, from bit `from` on. The words go four at a time, which any vector holds. */
static void put_plane(struct packer *p, const uint32_t *vectors, int from, int bits) {
    typedef uint32_t four_words __attribute__((vector_size(16)));
    uint32_t mask = ((1U << bits) - 1) * 0x01010101;
    int lanes = p->height / 2, together = 8 / bits;
    for (int first = 0; first < STEP_VECTORS; first += together) {
        for (int lane = 0; lane < lanes; lane += 4, p->out += sizeof(four_words)) {
            four_words packed = {0}, codes;
            for (int i = 0; i < together; i++) {
                memcpy(&codes, vectors + (first + i) * lanes + lane, sizeof codes);
                packed |= (codes >> from & mask) << i * bits;
            }
            memcpy(p->out, &packed, sizeof packed);
        }
    }
}

static void put_planes(struct packer *p, int step) {
    uint32_t vectors[STEP_COLS / 4 * MAX_HEIGHT];
    int low = low_plane_bits(p->format), height = p->height;
    for (int row = 0; row < height; row++)
        for (int quad = 0; quad < STEP_COLS / 4; quad++)
            memcpy(&vectors[quad * height + row], p->rows[row].codes + step * STEP_COLS + 4 * quad, 4);
    put_plane(p, vectors, 0, low);
    if (p->format.bits > low) put_plane(p, vectors, low, p->format.bits - low);
}

void code_panel_pack(struct layout layout, int height, int cols, struct plain_rows in, const float *row_scales,
                     void *panel) {
    struct packer p = {layout, *code_format_of(layout), height, cols, in, row_scales, panel};
    int span_mask = (1 << span_shift(p.format, layout.group)) - 1;
    for (int col = 0; col < cols; col += STEP_COLS) {
        int step = col % SUPERBLOCK_COLS / STEP_COLS;
        if (!step) unpack_rows(&p, col);
        if (!(col / STEP_COLS & span_mask)) put_header(&p, col);
        for (int i = 0; i < step_scale_bytes(p.format); i++)
            for (int row = 0; row < height; row++) *p.out++ = (uint8_t)scale_byte(p.format, &p.rows[row], step, i);
        (p.format.bits ? put_planes : put_points)(&p, step);
    }
    assert(p.out == (uint8_t *)panel + code_panel_bytes(layout, height, cols));
}
