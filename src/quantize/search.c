/* As in MLX, code 0 stands for a group's weight farthest from zero. Only the other end of the grid is searched: moving
 * both, or fitting them by least squares, gives a smaller squared error but shrinks the largest weights, and that
 * raised SmolLM2-1.7B's KL divergence by a fifth. */
#include "quantize/search.h"

#include <math.h>

#include "weights/strip.h"

enum { MAX_GROUP = 128, LANES = 8, GRIDS = 8 };

struct group {
    struct layout layout;
    const float *weights;
    float top; /* the highest code */
};

struct grid {
    float scale, bias;
};

/* The nearest whole number from 0 to `top`, in a form that vectorizes. NaN gives 0. */
static float nearest_code(float steps, float top) {
    float code = steps + 0x1.8p23f - 0x1.8p23f;
    code = code > 0 ? code : 0;
    return code < top ? code : top;
}

static struct grid as_stored(const struct group *g, struct grid grid) {
    return (struct grid){dtype_round(g->layout.floats, grid.scale), dtype_round(g->layout.floats, grid.bias)};
}

static float sum_lanes(const float *lanes) {
    return ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) + ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
}

static float squared_error(const struct group *g, struct grid grid) {
    float sums[LANES] = {0}, inverse = grid.scale != 0 ? 1 / grid.scale : 0, top = g->top;
    for (int at = 0; at < g->layout.group; at += LANES) {
#pragma GCC unroll 1
        for (int i = 0; i < LANES; i++) {
            float above = g->weights[at + i] - grid.bias,
                  rest = above - grid.scale * nearest_code(above * inverse, top);
            sums[i] += rest * rest;
        }
    }
    return sum_lanes(sums);
}

/* Starts from MLX's grid, in which zero is a code too. The others end from 0.45 steps past the last weight to 0.6
 * short. */
static struct grid search_grid(const struct group *g) {
    float low = g->weights[0], high = low;
    for (int i = 1; i < g->layout.group; i++) low = MIN(low, g->weights[i]), high = MAX(high, g->weights[i]);
    float edge = -low > high ? low : high, step = ((-low > high ? high : low) - edge) / g->top;
    float steps_to_zero = step != 0 ? rintf(-edge / step) : 0;
    struct grid best = as_stored(g, (struct grid){steps_to_zero >= 1 ? -edge / steps_to_zero : step, edge});
    float least = squared_error(g, best);
    for (int i = 0; i < GRIDS; i++) {
        struct grid grid = as_stored(g, (struct grid){step * (1 + (0.45f - 0.15f * (float)i) / g->top), edge});
        float error = squared_error(g, grid);
        if (error < least) best = grid, least = error;
    }
    return best;
}

static void round_affine(struct layout layout, const float *weights, uint8_t *codes, struct plain_rows out) {
    struct group g = {layout, weights, (float)((1 << layout.bits) - 1)};
    struct grid grid = search_grid(&g);
    float inverse = grid.scale != 0 ? 1 / grid.scale : 0;
    for (int i = 0; i < layout.group; i++) codes[i] = (uint8_t)nearest_code((weights[i] - grid.bias) * inverse, g.top);
    floats_write(layout.floats, &grid.scale, 1, out.scales);
    floats_write(layout.floats, &grid.bias, 1, out.biases);
}

/* The nearest code of E2M1 or E4M3, ties to even. Both are floats without infinities. */
static inline uint8_t nearest_float(enum coding coding, float value) {
    const bool small = coding == CODING_E2M1;
    const int mantissa = small ? 1 : 3, lowest = small ? 0 : -6, dropped = 23 - mantissa;
    float size = MIN(fabsf(value), small ? 6.0f : 448.0f), least_normal = small ? 1 : 0x1p-6f;
    uint32_t bits = bits_of_float(size);
    int normal =
        (int)((bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) - ((126 + lowest) << mantissa);
    int subnormal = (int)nearest_code(size / least_normal * (float)(1 << mantissa), 8);
    return (uint8_t)((size < least_normal ? subnormal : normal) | (value < 0 ? (small ? 8 : 128) : 0));
}

/* Returns the squared error. */
static inline float round_to_scale(enum coding coding, const float *weights, int n, float scale, uint8_t *codes) {
    float error = 0, inverse = 1 / scale;
    for (int i = 0; i < n; i++) codes[i] = nearest_float(coding, weights[i] * inverse);
    for (int i = 0; i < n; i++) {
        float rest = weights[i] - scale * coding_value(coding, codes[i]);
        error += rest * rest;
    }
    return error;
}

/* Tries the scales around the one that makes the largest weight the largest code. With E4M3 scales they go up by half,
 * to where it becomes E2M1's 4, below which the codes lie closer. */
static void round_floats(struct layout layout, const float *weights, uint8_t *codes, struct plain_rows out) {
    float largest = 0, best = INFINITY;
    for (int i = 0; i < layout.group; i++) largest = MAX(largest, fabsf(weights[i]));
    float exact = largest / (layout.coding == CODING_E2M1 ? 6 : 448);
    bool fine = layout.floats == DTYPE_E4M3;
    int middle = fine ? nearest_float(CODING_E4M3, exact) : (int)(bits_of_float(exact) >> 23);
    int first = MAX(middle - (fine ? 2 : 0), 1), last = MIN(middle + (fine ? 5 : 1), fine ? 126 : 254);
    for (int byte = MIN(first, last); byte <= last; byte++) {
        uint8_t tried[MAX_GROUP];
        float scale = dtype_read(layout.floats, &(uint8_t){(uint8_t)byte}, 0);
        float error = layout.coding == CODING_E2M1 ? round_to_scale(CODING_E2M1, weights, layout.group, scale, tried)
                                                   : round_to_scale(CODING_E4M3, weights, layout.group, scale, tried);
        if (error >= best && byte > first) continue;
        best = error;
        memcpy(codes, tried, (size_t)layout.group);
        *(uint8_t *)out.scales = (uint8_t)byte;
    }
}

static void pack(const uint8_t *codes, int n, int bits, uint8_t *out) {
    for (int at = 0; at < n; at += 8, out += bits) {
        uint64_t word = 0;
        for (int i = 0; i < 8; i++) word |= (uint64_t)codes[at + i] << bits * i;
        for (int i = 0; i < bits; i++) out[i] = (uint8_t)(word >> 8 * i);
    }
}

void search_groups(struct layout layout, const float *weights, int n, struct plain_rows out) {
    assert(layout_mlx_mode(layout) && layout.group <= MAX_GROUP && n % layout.group == 0);
    for (int at = 0; at < n; at += layout.group, out = layout_skip(layout, out, (size_t)layout.group)) {
        uint8_t codes[MAX_GROUP] = {0};
        (layout.coding == CODING_AFFINE ? round_affine : round_floats)(layout, weights + at, codes, out);
        pack(codes, layout.group, layout.bits, out.data);
    }
}
