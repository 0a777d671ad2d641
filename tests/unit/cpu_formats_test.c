/* The CPU's integer kernels on every stored format, in each set of kernels that this processor runs. */
#include <math.h>

#include "stored_formats.h"

#include "backend/cpu/kernels.h"
#include "base/random.h"

enum { BATCH = 53, WIDTH = BUNDLE_PANELS * MAX_HEIGHT };

struct batch_of_rows {
    float x[BATCH][MAX_COLS];
    float sums[BATCH][WIDTH];
};

static struct panels repack(const struct kernels *k, const struct matrix *m) {
    struct panels p = panels_shape(&m, 1, k->panel);
    p.data = allocate(panels_bytes(&p), 1);
    panels_fill(&p, &m, 1);
    return p;
}

/* Fills the sums, and checks that they have the same bits in batches of any size, and from a lone panel. */
static void multiply(const struct kernels *k, const struct panels *p, struct batch_of_rows *b) {
    static float again[BATCH][WIDTH];
    struct quantized in = quantized_for(k, p->layout, p->layout, p->cols);
    in.at = allocate(BATCH, in.stride);
    for (int row = 0; row < BATCH; row++) {
        float x[MAX_COLS];
        k->quantize(quantized_from(in, row), memcpy(x, b->x[row], sizeof x), p->cols);
    }
    k->multiply_codes(p->layout, panels_bundle(p, 0), quantized_from(in, 0), BATCH, (struct sums){b->sums[0], WIDTH});
    for (int n = 1; n <= BATCH / 2; n += n < 13 ? 1 : 4) {
        k->multiply_codes(p->layout, panels_bundle(p, 0), quantized_from(in, n), n, (struct sums){again[0], WIDTH});
        for (int row = 0; row < n; row++) assert_memory_equal(again[row], b->sums[n + row], sizeof(float) * p->rows);
        struct bundle lone = panels_bundle(p, 0);
        lone.n = 1;
        k->multiply_codes(p->layout, lone, quantized_from(in, 0), n, (struct sums){again[0], WIDTH});
        for (int row = 0; row < n; row++)
            assert_memory_equal(again[row], b->sums[row], sizeof(float) * MIN(p->rows, k->panel));
    }
    free(in.at);
}

/* Activations are at most 1, apart from outliers, and their step at most 4/253. Rounding to that errs by a deviation of
 * 0.0046 for each, and the limit is five deviations. */
static void check_against_oracle(const struct kernels *k, const struct matrix *m, const struct tensor *want) {
    static struct batch_of_rows b;
    for (int row = 0; row < BATCH; row++)
        for (int col = 0; col < m->cols; col++)
            b.x[row][col] = (col + 7 * row) % 113 ? 2 * random_uniform(row, col) - 1 : 30;
    struct panels p = repack(k, m);
    multiply(k, &p, &b);
    for (int n = 0; n < ROWS; n++) {
        float weights[MAX_COLS], squares = 0;
        panels_row(k, &p, n, weights);
        for (int col = 0; col < m->cols; col++) squares += powf(tensor_float(want, n * m->cols + col), 2);
        for (int col = 0; col < m->cols; col++)
            if (!(fabsf(weights[col] - tensor_float(want, n * m->cols + col)) <= 0x1p-21f * sqrtf(squares)))
                fail_msg("%s, %s: weight %d of row %d is wrong", k->name, want->name, col, n);
        for (int row = 0; row < BATCH; row++) {
            double exact = 0;
            for (int col = 0; col < m->cols; col++) exact += b.x[row][col] * tensor_float(want, n * m->cols + col);
            if (!(fabs(b.sums[row][n] - exact) <= 0.023 * sqrtf(squares)))
                fail_msg("%s, %s: %g is not %g", k->name, want->name, b.sums[row][n], exact);
        }
    }
    free(p.data);
}

static const struct kernels *next_set(int *at) {
    const char *const names[] = {"portable", "avx2", "avxvnni", "avx512", "amx", "simulated-amx", "neon", "i8mm"};
    const struct kernels *k = NULL;
    while (!k && *at < COUNT(names)) k = kernels_choose(names[(*at)++], &(struct error){0});
    return k;
}

static void every_format_multiplies_as_its_maker_reads_it(void **state) {
    const struct oracle *o = *state;
    for (const struct tensor *want = o->values.tensors; want < o->values.tensors + N_FORMATS; want++) {
        struct matrix m = take(o, want->name);
        const struct kernels *k;
        for (int at = 0; multiplies_integers(m.layout) && (k = next_set(&at));) check_against_oracle(k, &m, want);
    }
}

/* MXFP4 is left out: its scales of a byte become bf16. */
static void panels_take_at_most_5_percent_more_than_the_file(void **state) {
    enum { COLS = 512 };
    const struct oracle *o = *state;
    for (const struct tensor *want = o->values.tensors; want < o->values.tensors + N_FORMATS; want++) {
        struct matrix m = take(o, want->name);
        if (!multiplies_integers(m.layout) || m.stored.floats == DTYPE_E8M0) continue;
        assert_true((double)code_panel_bytes(m.layout, 1, COLS) <= 1.05 * (double)layout_bytes(m.stored, COLS));
    }
}

/* Every code of a row is the lowest or the highest, and the activations are 1 and -1 in patterns of eight columns. Rows
 * whose activations all agree give the largest sums that AVX2's 16-bit lanes can meet. */
static void check_extremes(const struct kernels *k, struct layout layout) {
    enum { COLS = 64 };
    static struct batch_of_rows b;
    uint8_t codes[2 * COLS] = {0};
    uint16_t ones[2 * COLS / 32] = {0x3c00, 0x3c00, 0x3c00, 0x3c00}, zeros[COUNT(ones)] = {0};
    memset(codes, 255, layout_data_bytes(layout, COLS));
    struct matrix m = {2, COLS, layout, MATRIX_MEMORY, layout, {codes, ones, zeros}};
    struct panels p = repack(k, &m);
    for (int first = 0; first < 256; first += BATCH) {
        for (int row = 0; row < BATCH; row++)
            for (int col = 0; col < COLS; col++) b.x[row][col] = (first + row) >> col % 8 & 1 ? -1 : 1;
        multiply(k, &p, &b);
        for (int i = 0; i < 2 * BATCH; i++) {
            int code = i % 2 ? 0 : (1 << layout.bits) - 1, total = 0;
            for (int col = 0; col < COLS; col++) total += (int)b.x[i / 2][col];
            float exact = (float)total * (coding_value(layout.coding, code) - (float)layout_zero(layout));
            if (!(fabsf(b.sums[i / 2][i % 2] - exact) <= 0.01f * fabsf(exact) + 0.01f))
                fail_msg("%s, %d bits: %g is not %g", k->name, layout.bits, b.sums[i / 2][i % 2], exact);
        }
    }
    free(p.data);
}

static void extreme_codes_do_not_overflow(void **state) {
    const struct kernels *k;
    for (int at = 0; (k = next_set(&at));) {
        for (int group = 32; group <= 64; group *= 2) {
            for (int bits = 2; bits <= 8; bits += bits == 6 ? 2 : 1)
                check_extremes(k, (struct layout){bits, group, DTYPE_F16});
            check_extremes(k, (struct layout){8, group, DTYPE_F16, CODING_SYMMETRIC});
        }
        check_extremes(k, (struct layout){4, 32, DTYPE_F16, CODING_IQ4});
    }
}

/* Returns the sum of the squared errors with which the rows reach weights in groups of 64, as an identity matrix shows
 * them. `other` is the layout of another matrix that shares the rows. */
static double rounding_of(const struct kernels *k, struct layout other, float x[][64], int rows) {
    enum { COLS = 64 };
    const struct layout layout = {4, COLS, DTYPE_F16};
    uint8_t codes[COLS][COLS / 2] = {0};
    uint16_t ones[COLS], zeros[COLS] = {0};
    for (int i = 0; i < COLS; i++) codes[i][i / 2] = i % 2 ? 0x10 : 1, ones[i] = f16_narrow(1);
    struct panels p = repack(k, &(struct matrix){COLS, COLS, layout, MATRIX_MEMORY, layout, {codes, ones, zeros}});
    struct quantized in = quantized_for(k, layout, other, COLS);
    in.at = allocate(in.stride, 1);
    double squares = 0;
    for (int row = 0; row < rows; row++) {
        float copy[COLS], got[WIDTH];
        k->quantize(in, memcpy(copy, x[row], sizeof copy), COLS);
        for (int i = 0; i < p.bundles; i++)
            k->multiply_codes(layout, panels_bundle(&p, i), in, 1, (struct sums){got + i * BUNDLE_PANELS * k->panel});
        for (int col = 0; col < COLS; col++) squares += pow(got[col] - x[row][col], 2);
    }
    free(in.at);
    free(p.data);
    return squares;
}

/* AMX's blocks of 64 with a zero point must lose no more than blocks of 32 without, on normal values and on the long
 * tails of their products. The 3% are for the luck of the rounding: its deviation is 0.5% on so many values. */
static void no_set_rounds_activations_more_than_blocks_of_32(void **state) {
    enum { N = 1000 };
    static float x[N][64];
    for (int factors = 1; factors <= 2; factors++) {
        double expected = 0;
        for (int block = 0; block < 2 * N; block++) {
            float *values = x[block / 2] + block % 2 * BLOCK, peak = 0;
            for (int i = 0; i < BLOCK; i++) {
                values[i] = 1;
                for (int j = 2 * factors * i; j < 2 * factors * (i + 1); j += 2)
                    values[i] *= sqrtf(-2 * logf(1 - random_uniform(block, j))) *
                                 cosf(2 * (float)M_PI * random_uniform(block, j + 1));
                peak = fmaxf(peak, fabsf(values[i]));
            }
            for (int i = 0; i < BLOCK; i++) expected += pow(remainder(values[i], peak / 127.0), 2);
        }
        const struct kernels *k;
        for (int at = 0; (k = next_set(&at));) {
            for (int group = 32; group <= 64; group *= 2) {
                double got = rounding_of(k, (struct layout){4, group, DTYPE_F16}, x, N);
                if (!(got <= 1.03 * expected)) fail_msg("%s: %g, where blocks of 32 give %g", k->name, got, expected);
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_format_multiplies_as_its_maker_reads_it),
                                       cmocka_unit_test(panels_take_at_most_5_percent_more_than_the_file),
                                       cmocka_unit_test(extreme_codes_do_not_overflow),
                                       cmocka_unit_test(no_set_rounds_activations_more_than_blocks_of_32)};
    return cmocka_run_group_tests(tests, open_oracle, close_oracle);
}
