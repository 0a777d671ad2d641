#include <math.h>

#include "tensors.h"

static uint16_t half_at(const struct tensor *t, int index) {
    uint16_t half;
    memcpy(&half, (const char *)t->data + 2 * index, sizeof half);
    return half;
}

static void compare(const struct safetensors *oracle, enum dtype type, const char *narrow, const char *wide) {
    const struct tensor *floats = tensor_named(oracle, "floats"), *halves = tensor_named(oracle, narrow);
    const struct tensor *widened = tensor_named(oracle, wide);
    assert_true(floats->shape.sizes[0] > 3000);
    for (int i = 0; i < floats->shape.sizes[0]; i++) {
        assert_int_equal(dtype_narrow(type, tensor_float(floats, i)), half_at(halves, i));
        assert_int_equal(bits_of_float(dtype_read(type, halves->data, i)), bits_of_float(tensor_float(widened, i)));
    }
}

static void f16_is_numpys_and_bf16_is_mlxs(void **state) {
    struct safetensors oracle;
    assert_ok(safetensors_open(&oracle, "data/number_formats.safetensors", &err));
    compare(&oracle, DTYPE_F16, "f16", "f16.widened");
    compare(&oracle, DTYPE_BF16, "bf16", "bf16.widened");
    safetensors_close(&oracle);
}

static void every_gap_rounds_to_nearest_and_ties_to_even(void **state) {
    for (enum dtype type = DTYPE_BF16; type <= DTYPE_F16; type++) {
        for (uint16_t pair[2] = {0, 1}; isfinite(dtype_read(type, pair, 1)); pair[0]++, pair[1]++) {
            float low = dtype_read(type, pair, 0), high = dtype_read(type, pair, 1), tie = low + (high - low) / 2;
            assert_int_equal(dtype_narrow(type, -high), pair[1] | 0x8000);
            assert_int_equal(dtype_narrow(type, nextafterf(tie, low)), pair[0]);
            assert_int_equal(dtype_narrow(type, tie), pair[pair[0] % 2]);
            assert_int_equal(dtype_narrow(type, nextafterf(tie, high)), pair[1]);
        }
    }
}

static void nan_stays_nan(void **state) {
    const uint32_t nans[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff};
    for (int i = 0; i < COUNT(nans); i++) {
        assert_true(isnan(f16_widen(f16_narrow(float_of_bits(nans[i])))));
        assert_true(isnan(bf16_widen(bf16_narrow(float_of_bits(nans[i])))));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(f16_is_numpys_and_bf16_is_mlxs),
                                       cmocka_unit_test(every_gap_rounds_to_nearest_and_ties_to_even),
                                       cmocka_unit_test(nan_stays_nan)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
