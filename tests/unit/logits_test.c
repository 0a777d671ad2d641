/* Whole models against transformers: the folders that scripts/oracles/tiny_models.py writes.
 * They run on ref and cpu, or on the one device that RIDGE_TEST_DEVICE names. */
#include <math.h>

#include "scratch.h"
#include "tensors.h"

#include "backend/backend.h"
#include "backend/check/check.h"
#include "model/model.h"

enum { N_TOKENS = 300, N_DECODED = 4, N_PAGES = DIV_UP(N_TOKENS, PAGE_TOKENS) };

/* A prompt in one span, then the last tokens one at a time. Returns [N_TOKENS, vocabulary]. */
static float *run(struct backend *b, const struct model *model, const int *tokens) {
    struct limits limits = {.slots = 1, .context = N_TOKENS, .pages = N_PAGES, .rows = N_TOKENS, .out_rows = N_TOKENS};
    assert_ok(b->calls->compile(b, &model->program, &limits, &err) && b->calls->reserve(b, N_PAGES, &err));
    float *logits = allocate((size_t)N_TOKENS * model->vocabulary, sizeof *logits);
    int pages[N_PAGES], sampled[N_TOKENS];
    for (int i = 0; i < N_PAGES; i++) pages[i] = N_PAGES - 1 - i;
    for (int pos = 0, n = N_TOKENS - N_DECODED; pos < N_TOKENS; pos += n, n = 1) {
        struct span span = {.pos = pos,
                            .n_rows = n,
                            .n_out = n,
                            .tokens = tokens + pos,
                            .pages = pages,
                            .sampling = &SAMPLING_GREEDY,
                            .sampled = sampled,
                            .logits = logits + (size_t)pos * model->vocabulary};
        assert_ok(b->calls->submit(b, &(struct batch){&span, 1}, &err) && b->calls->wait(b, &err));
    }
    return logits;
}

static double row_rms(const struct tensor *logits, int row) {
    double sum = 0, width = (double)logits->shape.sizes[1];
    for (int i = 0; i < width; i++) sum += pow(tensor_float(logits, row * logits->shape.sizes[1] + i), 2);
    return sqrt(sum / width);
}

static void compare(const char *folder, const char *device) {
    struct safetensors oracle;
    struct model *model;
    struct backend *b;
    assert_ok(safetensors_open(&oracle, IN(folder, "expected.safetensors"), &err));
    assert_ok((model = model_load(folder, &(struct model_options){0}, &err)));
    assert_ok((b = backend_open(device, 2, &err)));
    const struct tensor *positions = tensor_named(&oracle, "positions"), *expected = tensor_named(&oracle, "logits");
    assert_int_equal(tensor_named(&oracle, "tokens")->shape.sizes[0], N_TOKENS);
    assert_int_equal(expected->shape.sizes[1], model->vocabulary);

    float *logits = run(b, model, tensor_named(&oracle, "tokens")->data);
    double relative = check_tolerance(&model->program, b->name, 0), worst = 0, share = 0;
    for (int row = 0; row < positions->shape.sizes[0]; row++) {
        int position = ((const int *)positions->data)[row];
        double tolerance = strcmp(b->name, "ref") == 0 ? 1e-4 : relative * row_rms(expected, row);
        for (int token = 0; token < model->vocabulary; token++) {
            float got = logits[position * model->vocabulary + token];
            float want = tensor_float(expected, row * model->vocabulary + token);
            if (!(fabsf(got - want) <= tolerance))
                fail_msg("%s, position %d, token %d: %g is not %g within %g", device, position, token, got, want,
                         tolerance);
            worst = fmax(worst, fabsf(got - want));
            share = fmax(share, fabsf(got - want) / tolerance);
        }
    }
    print_message("%s: largest difference %.2g, at most %.2g of the tolerance\n", device, worst, share);
    free(logits);
    backend_close(b);
    model_free(model);
    safetensors_close(&oracle);
}

static void agrees_with_transformers(void **state) {
    const char *folder = *state, *device = getenv("RIDGE_TEST_DEVICE");
    if (!device) {
        compare(folder, "ref");
        compare(folder, "cpu");
    } else if (strstr(folder, "-odd") && strstr(device, "cuda")) {
        skip(); /* its kernels need the head sizes of real models */
    } else {
        compare(folder, device);
    }
}

#define TINY(model)                                                                                                    \
    { .name = (model), .test_func = agrees_with_transformers, .initial_state = "data/tiny/" model }

int main(void) {
    const struct CMUnitTest tests[] = {TINY("qwen3_5"), TINY("qwen3_5-mlx"), TINY("qwen3_5-odd"), TINY("llama"),
                                       TINY("llama3"),  TINY("qwen2"),       TINY("qwen3")};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
