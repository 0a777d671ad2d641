#include "weights/matrix.h"

#include <math.h>
#include <stdlib.h>

#include "base/file.h"
#include "weights/random_matrix.h"

enum { MAX_GROUP = 64 }; /* at run time */

struct layout layout_default(int bits) {
    return (struct layout){bits, bits < 16 ? MAX_GROUP : 0, DTYPE_BF16};
}

struct layout layout_for(struct layout stored) {
    return (struct layout){MIN(stored.bits, 16), MIN(stored.group, MAX_GROUP),
                           stored.floats == DTYPE_F32 ? DTYPE_F16 : stored.floats};
}

struct layout layout_widest(struct layout a, struct layout b) {
    return (struct layout){MAX(a.bits, b.bits), MIN(a.group, b.group), a.floats == b.floats ? a.floats : DTYPE_F16};
}

bool layout_equal(struct layout a, struct layout b) {
    return a.bits == b.bits && a.group == b.group && a.floats == b.floats && a.coding == b.coding;
}

static size_t data_bytes(struct layout layout, size_t n) {
    return n * (size_t)layout.bits / 8;
}

/* Of the scales alone, or of the biases. */
static size_t factor_bytes(struct layout layout, size_t n) {
    return layout.group ? n / (size_t)layout.group * (layout.floats == DTYPE_F32 ? 4 : 2) : 0;
}

size_t layout_bytes(struct layout layout, size_t n) {
    return data_bytes(layout, n) + (layout.coding == CODING_AFFINE ? 2 : 1) * factor_bytes(layout, n);
}

float dtype_read(enum dtype type, const void *floats, size_t index) {
    if (type == DTYPE_F32) {
        float value;
        memcpy(&value, (const char *)floats + 4 * index, 4);
        return value;
    }
    uint16_t half;
    memcpy(&half, (const char *)floats + 2 * index, 2);
    return type == DTYPE_F16 ? f16_widen(half) : bf16_widen(half);
}

static void put_half(void *halves, size_t index, uint16_t half) {
    memcpy((char *)halves + 2 * index, &half, 2);
}

/* Returns the value as rounded. */
static float put_float(enum dtype type, void *halves, size_t index, float value) {
    put_half(halves, index, dtype_narrow(type, value));
    return dtype_read(type, halves, index);
}

static int code_at(int bits, const void *data, size_t index) {
    const uint8_t *bytes = data;
    return bits == 8 ? bytes[index] : bytes[index / 2] >> 4 * (index % 2) & 15;
}

/* Weights are counted through the whole matrix, row after row. */
static float weight_at(struct layout layout, struct plain_rows rows, size_t index) {
    if (!layout.group) return dtype_read(layout.floats, rows.data, index);
    size_t group = index / (size_t)layout.group;
    return dtype_read(layout.floats, rows.scales, group) * (float)code_at(layout.bits, rows.data, index) +
           dtype_read(layout.floats, rows.biases, group);
}

static struct plain_rows skip(struct layout layout, struct plain_rows rows, size_t n) {
    rows.data = (char *)rows.data + data_bytes(layout, n);
    if (!layout.group) return rows;
    rows.scales = (char *)rows.scales + factor_bytes(layout, n);
    rows.biases = (char *)rows.biases + factor_bytes(layout, n);
    return rows;
}

/* One group. As in MLX, code 0 stands for the weight farthest from zero, and the scale is nudged so that zero is a
 * code too. Unlike MLX, the codes are chosen after the factors have been rounded, which loses less. */
static void quantize(struct layout layout, const float *weights, struct plain_rows out) {
    float low = weights[0], high = weights[0], top = (float)((1 << layout.bits) - 1);
    for (int i = 1; i < layout.group; i++) low = MIN(low, weights[i]), high = MAX(high, weights[i]);
    bool from_low = fabsf(low) > fabsf(high);
    float bias = put_float(layout.floats, out.biases, 0, from_low ? low : high);
    float scale = ((from_low ? high : low) - bias) / top, steps_to_zero = scale != 0 ? rintf(-bias / scale) : 0;
    scale = put_float(layout.floats, out.scales, 0, steps_to_zero >= 1 ? -bias / steps_to_zero : scale);

    uint8_t codes[MAX_GROUP] = {0}, *bytes = out.data;
    float inverse = scale != 0 ? 1 / scale : 0;
    for (int i = 0; i < layout.group; i++) {
        float code = (weights[i] - bias) * inverse + 0.5f;
        codes[i] = (uint8_t)(code > 0 ? MIN(code, top) : 0);
    }
    if (layout.bits == 8) memcpy(bytes, codes, (size_t)layout.group);
    for (int i = 0; layout.bits == 4 && i < layout.group; i += 2) bytes[i / 2] = codes[i] | codes[i + 1] << 4;
}

static void read_quantizing(const struct matrix *m, struct plain_rows in, size_t n, struct plain_rows out) {
    for (size_t at = 0; at < n; at += (size_t)m->layout.group) {
        float weights[MAX_GROUP] = {0};
        for (int i = 0; i < m->layout.group; i++) weights[i] = dtype_read(m->stored.floats, in.data, at + i);
        quantize(m->layout, weights, skip(m->layout, out, at));
    }
}

static void read_codes(const struct matrix *m, struct plain_rows in, size_t n, struct plain_rows out) {
    struct layout from = m->stored, to = m->layout;
    if (from.bits == to.bits) memcpy(out.data, in.data, data_bytes(to, n));
    for (size_t i = 0; from.bits < to.bits && i < n; i++) ((uint8_t *)out.data)[i] = code_at(from.bits, in.data, i);
    size_t repeats = (size_t)(from.group / to.group);
    for (size_t group = 0; group < n / (size_t)to.group; group++) {
        put_float(to.floats, out.scales, group, dtype_read(from.floats, in.scales, group / repeats));
        put_float(to.floats, out.biases, group, dtype_read(from.floats, in.biases, group / repeats));
    }
}

static void read_floats(const struct matrix *m, struct plain_rows in, size_t n, struct plain_rows out) {
    bool same = layout_equal(m->stored, m->layout);
    if (same) memcpy(out.data, in.data, 2 * n);
    for (size_t i = 0; !same && i < n; i++) put_float(m->layout.floats, out.data, i, weight_at(m->stored, in, i));
}

static void read_random(const struct matrix *m, size_t begin, size_t n, struct plain_rows out) {
    size_t first_word = data_bytes(m->layout, begin) / 2, words = data_bytes(m->layout, n) / 2;
    for (size_t i = 0; i < words; i++) put_half(out.data, i, random_data(m, first_word + i));
    for (size_t i = 0; i < factor_bytes(m->layout, n) / 2; i++) {
        uint16_t scale, bias;
        random_factors(m, begin / (size_t)m->layout.group + i, &scale, &bias);
        put_half(out.scales, i, scale);
        put_half(out.biases, i, bias);
    }
}

static bool quantizes(const struct matrix *m) {
    return m->layout.group && !m->stored.group;
}

/* `n` weights from `begin` on. */
static void read_weights(const struct matrix *m, size_t begin, size_t n, struct plain_rows out) {
    if (m->source == MATRIX_RANDOM) read_random(m, begin, n, out);
    else if (quantizes(m)) read_quantizing(m, skip(m->stored, m->at, begin), n, out);
    else if (m->layout.group) read_codes(m, skip(m->stored, m->at, begin), n, out);
    else read_floats(m, skip(m->stored, m->at, begin), n, out);
}

void matrix_read(const struct matrix *m, int first, int n, struct plain_rows out) {
    assert(first >= 0 && n >= 0 && first + n <= m->rows);
    size_t begin = (size_t)first * m->cols, weights = (size_t)n * m->cols;
    read_weights(m, begin, weights, out);
    if (m->source != MATRIX_FILE) return;
    struct plain_rows in = skip(m->stored, m->at, begin);
    file_evict((struct str){in.data, data_bytes(m->stored, weights)});
    file_evict((struct str){in.scales, factor_bytes(m->stored, weights)});
    file_evict((struct str){in.biases, factor_bytes(m->stored, weights)});
}

void matrix_row(const struct matrix *m, int row, float *out) {
    size_t begin = (size_t)row * m->cols;
    if (m->source != MATRIX_RANDOM && !quantizes(m)) {
        for (int i = 0; i < m->cols; i++) out[i] = weight_at(m->stored, m->at, begin + i);
        return;
    }
    for (int at = 0; at < m->cols; at += MAX_GROUP) {
        uint16_t data[MAX_GROUP] = {0}, scales[2] = {0}, biases[2] = {0};
        struct plain_rows piece = {data, scales, biases};
        int n = MIN(MAX_GROUP, m->cols - at);
        read_weights(m, begin + at, n, piece);
        for (int i = 0; i < n; i++) out[at + i] = weight_at(m->layout, piece, i);
    }
}
