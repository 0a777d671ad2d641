/* ref_sample(), which every back end's sampler is compared with: cases worked out by hand, and the frequencies of many
 * draws against probabilities that are written here without reference to it. */
#include "test.h"

#include "backend/ref/ref.h"

#define SAMPLING(...) with_defaults((struct sampling){__VA_ARGS__})

enum { N = 6, DRAWS = 20000 };

static const int no_text[DRAWS]; /* token 0 at every position */

static struct sampling with_defaults(struct sampling s) {
    if (s.top_p == 0) s.top_p = 1;
    if (s.repetition_penalty == 0) s.repetition_penalty = 1;
    return s;
}

static int greedy(const float *logits, uint32_t mask) {
    return ref_sample(logits, N, &SAMPLING_GREEDY, &mask, no_text, 0);
}

static void greedy_takes_the_first_of_the_best(void **state) {
    assert_int_equal(greedy((float[N]){1, 3, 2, 3, -1, 0}, ~0u), 1);
    assert_int_equal(greedy((float[N]){-5, -4, -3, -2, -1.5f, -1}, ~0u), 5);
    assert_int_equal(greedy((float[N]){NAN, -2, NAN, -1, NAN, -3}, ~0u), 3);
    assert_int_equal(greedy((float[N]){1, INFINITY, 2, 3, 4, 5}, ~0u), 1);
}

static void masks_drop_tokens(void **state) {
    assert_int_equal(greedy((float[N]){9, 8, 7, 6, 5, 4}, 0x28), 3);
    assert_int_equal(greedy((float[N]){9, 8, -INFINITY, 6, 5, 4}, 0x04),
                     2); /* even a banned token beats a masked one */
    assert_int_equal(greedy((float[N]){1, 2, NAN, 4, 5, 6}, 0x04), 0);

    float logits[70] = {[3] = 9, [31] = 1, [32] = 2, [69] = 3};
    assert_int_equal(ref_sample(logits, 70, &SAMPLING_GREEDY, (uint32_t[]){1u << 31, 1, 0}, no_text, 0), 32);
    assert_int_equal(ref_sample(logits, 70, &SAMPLING_GREEDY, (uint32_t[]){1u << 31, 1, 1 << 5}, no_text, 0), 69);
}

/* Token 0 is only in the prompt, 1 once in the reply and 2 three times, the last at `position`. 3 comes after it, and 7
 * is a padding column. The logit that `token` ends up with is found by racing it against token 5. */
static void assert_penalized(struct sampling s, int token, float logit, float expected) {
    static const int text[] = {0, 2, 7, 1, 2, 2, 2, 3};
    float logits[N] = {-99, -99, -99, -99, -99};
    s.reply_start = 3;
    logits[token] = logit;
    logits[5] = expected - 0.01f;
    assert_int_equal(ref_sample(logits, N, &s, NULL, text, 6), token);
    logits[5] = expected + 0.01f;
    assert_int_equal(ref_sample(logits, N, &s, NULL, text, 6), 5);
}

static void penalties_count_the_right_tokens(void **state) {
    static const float presence[] = {4, 3.5f, 3.5f, 4}, frequency[] = {4, 3.5f, 2.5f, 4}, repetition[] = {2, 2, 2, 4};
    for (int token = 0; token < 4; token++) {
        assert_penalized(SAMPLING(.presence_penalty = 0.5f), token, 4, presence[token]);
        assert_penalized(SAMPLING(.frequency_penalty = 0.5f), token, 4, frequency[token]);
        assert_penalized(SAMPLING(.repetition_penalty = 2), token, 4, repetition[token]);
    }
    assert_penalized(SAMPLING(.repetition_penalty = 2), 0, -4, -8);
}

static void biases_come_first_then_repetition(void **state) {
    struct sampling s = SAMPLING(.presence_penalty = 1, .frequency_penalty = 0.5f, .repetition_penalty = 2);
    s.biases = (struct logit_bias[]){{4, -1}, {2, 10}};
    s.n_biases = 2;
    assert_penalized(s, 2, -2, (-2.0f + 10) / 2 - 1 - 3 * 0.5f);
    assert_penalized(s, 4, 3, 2);
}

/* The weights need not sum to 1, and a token of weight 0 must never be drawn. With 5 degrees of freedom or fewer, a
 * right sampler passes 36 less than once in a million times. */
static void assert_frequencies(const int *counts, const double *weights) {
    double total = 0, chi_square = 0;
    for (int i = 0; i < N; i++) total += weights[i];
    for (int i = 0; i < N; i++) {
        double expected = DRAWS * weights[i] / total;
        if (expected == 0) assert_int_equal(counts[i], 0);
        else chi_square += (counts[i] - expected) * (counts[i] - expected) / expected;
    }
    if (chi_square > 36) fail_msg("chi-square is %.1f", chi_square);
}

/* The logits are the logarithms of `odds`. Draws differ first in their seed, then in their position. */
static void assert_draws(struct sampling s, uint32_t mask, const float *odds, const double *weights) {
    float logits[N];
    for (int i = 0; i < N; i++) logits[i] = logf(odds[i]) - 3;
    int by_seed[N] = {0}, by_position[N] = {0};
    for (s.seed = 0; s.seed < DRAWS; s.seed++) by_seed[ref_sample(logits, N, &s, &mask, no_text, 0)]++;
    for (int position = 0; position < DRAWS; position++)
        by_position[ref_sample(logits, N, &s, &mask, no_text, position)]++;
    assert_frequencies(by_seed, weights);
    assert_frequencies(by_position, weights);
}

static const float percent[N] = {10, 40, 3, 25, 7, 15}, tied[N] = {20, 5, 30, 20, 5, 20};

static void temperature_is_a_power(void **state) {
    assert_draws(SAMPLING(.temperature = 1), ~0u, percent, (double[N]){10, 40, 3, 25, 7, 15});
    assert_draws(SAMPLING(.temperature = 0.5f), ~0u, percent, (double[N]){100, 1600, 9, 625, 49, 225});
    assert_draws(SAMPLING(.temperature = 2), ~0u, (float[N]){1, 4, 9, 16, 0, NAN}, (double[N]){1, 2, 3, 4, 0, 0});
}

static void top_k_keeps_ties(void **state) {
    assert_draws(SAMPLING(.temperature = 1, .top_k = 1), ~0u, percent, (double[N]){0, 1, 0, 0, 0, 0});
    assert_draws(SAMPLING(.temperature = 1, .top_k = 3), ~0u, percent, (double[N]){0, 40, 0, 25, 0, 15});
    assert_draws(SAMPLING(.temperature = 1, .top_k = 99), ~0u, percent, (double[N]){10, 40, 3, 25, 7, 15});
    assert_draws(SAMPLING(.temperature = 1, .top_k = 2), ~0u, tied, (double[N]){20, 0, 30, 20, 0, 20});
}

static void top_p_keeps_the_token_that_crosses_it(void **state) {
    assert_draws(SAMPLING(.temperature = 1, .top_p = 1e-9f), ~0u, percent, (double[N]){0, 1, 0, 0, 0, 0});
    assert_draws(SAMPLING(.temperature = 1, .top_p = 0.64f), ~0u, percent, (double[N]){0, 40, 0, 25, 0, 0});
    assert_draws(SAMPLING(.temperature = 1, .top_p = 0.66f), ~0u, percent, (double[N]){0, 40, 0, 25, 0, 15});
    assert_draws(SAMPLING(.temperature = 1, .top_p = 0.35f), ~0u, tied, (double[N]){20, 0, 30, 20, 0, 20});
}

static void min_p_is_a_share_of_the_best(void **state) {
    assert_draws(SAMPLING(.temperature = 1, .min_p = 0.2f), ~0u, percent, (double[N]){10, 40, 0, 25, 0, 15});
    assert_draws(SAMPLING(.temperature = 1, .min_p = 1), ~0u, percent, (double[N]){0, 1, 0, 0, 0, 0});
}

static void filters_apply_in_order(void **state) {
    /* The best two hold 65/80 of the best three, but only 65/100 of all. */
    assert_draws(SAMPLING(.temperature = 1, .top_k = 3, .top_p = 0.8f), ~0u, percent, (double[N]){0, 40, 0, 25, 0, 0});
    /* Squared, the best two hold 2225/2608, and the third has 225/1600 of the best. */
    assert_draws(SAMPLING(.temperature = 0.5f, .top_p = 0.8f), ~0u, percent, (double[N]){0, 1600, 0, 625, 0, 0});
    assert_draws(SAMPLING(.temperature = 0.5f, .min_p = 0.2f), ~0u, percent, (double[N]){0, 1600, 0, 625, 0, 0});
    /* A masked token takes no place among the top k, and is not the best for min_p. */
    assert_draws(SAMPLING(.temperature = 1, .top_k = 2), ~2u, percent, (double[N]){0, 0, 0, 25, 0, 15});
    assert_draws(SAMPLING(.temperature = 1, .min_p = 0.3f), ~2u, percent, (double[N]){10, 0, 0, 25, 0, 15});
}

/* Neighbors in position or seed must be independent: of two fair draws, the difference is fair too. */
static void draws_are_independent(void **state) {
    static const float logits[N] = {0};
    static const int steps[][2] = {{1, 0}, {0, 1}, {1, -1}};
    for (int i = 0; i < COUNT(steps); i++) {
        int differences[N] = {0};
        for (int draw = 0; draw < DRAWS; draw++) {
            struct sampling a = SAMPLING(.temperature = 1, .seed = 2 * (uint64_t)draw), b = a;
            b.seed += steps[i][0];
            int first = ref_sample(logits, N, &a, NULL, no_text, 5);
            differences[(ref_sample(logits, N, &b, NULL, no_text, 5 + steps[i][1]) - first + N) % N]++;
        }
        assert_frequencies(differences, (double[N]){1, 1, 1, 1, 1, 1});
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(greedy_takes_the_first_of_the_best),
        cmocka_unit_test(masks_drop_tokens),
        cmocka_unit_test(penalties_count_the_right_tokens),
        cmocka_unit_test(biases_come_first_then_repetition),
        cmocka_unit_test(temperature_is_a_power),
        cmocka_unit_test(top_k_keeps_ties),
        cmocka_unit_test(top_p_keeps_the_token_that_crosses_it),
        cmocka_unit_test(min_p_is_a_share_of_the_best),
        cmocka_unit_test(filters_apply_in_order),
        cmocka_unit_test(draws_are_independent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
