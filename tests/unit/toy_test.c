/* The toy model gives exactly the tokens that transformers does. RIDGE_TEST_DEVICE names another device than cpu, and
 * RIDGE_TEST_MODEL another build of the toy, such as a quantized one. */
#include <stdlib.h>

#include "base/json.h"
#include "engine_client.h"
#include "model/model.h"

enum { MAX_CASES = 16, CONTEXT = 1024 };

struct toy {
    json *expected;
    const json *cases;
    struct model *model;
    struct backend *backend;
    struct engine *engine;
};

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static int open_toy(void **state) {
    struct toy *t = *state = allocate(1, sizeof *t);
    assert_ok(t->expected = json_load("data/toy-qwen3.5/expected.json", &err));
    t->cases = json_get(t->expected, "cases");
    assert_in_range(json_count(t->cases), 1, MAX_CASES);
    assert_ok(t->model = model_load(setting("RIDGE_TEST_MODEL", "data/toy-qwen3.5"), &(struct model_options){0}, &err));
    assert_ok(t->backend = backend_open(setting("RIDGE_TEST_DEVICE", "cpu"), 1, &err));
    struct engine_options options = {.slots = MAX_CASES, .context = CONTEXT};
    assert_ok(t->engine = engine_open(t->backend, &t->model->program, &options, &err));
    return 0;
}

static int close_toy(void **state) {
    struct toy *t = *state;
    engine_close(t->engine);
    backend_close(t->backend);
    model_free(t->model);
    json_object_put(t->expected);
    free(t);
    return 0;
}

static int read_ids(const json *toy_case, const char *key, int *ids) {
    const json *list = json_get(toy_case, key);
    assert_in_range(json_count(list), 1, CONTEXT);
    for (int i = 0; i < json_count(list); i++) ids[i] = json_object_get_int(json_at(list, i));
    return json_count(list);
}

static bool finished(const json *toy_case) {
    return json_object_get_boolean(json_get(toy_case, "finished"));
}

/* The state before the last token is kept, so a request that is not cold computes only that. */
static void add_case(struct toy *t, int i, bool cold, struct answer *a) {
    const json *toy_case = json_at(t->cases, i);
    int prompt[CONTEXT], n_prompt = read_ids(toy_case, "prompt_ids", prompt);
    int max_tokens = finished(toy_case) ? COUNT(a->tokens) : json_count(json_get(toy_case, "output_ids"));
    struct request r = greedy_request(prompt, n_prompt, max_tokens, a);
    for (; r.n_stop_tokens < t->model->n_stop_tokens; r.n_stop_tokens++)
        r.stop_tokens[r.n_stop_tokens] = t->model->stop_tokens[r.n_stop_tokens];
    r.cold = cold;
    assert_ok(engine_add(t->engine, &r, &err));
}

static void check_case(const struct toy *t, int i, const struct answer *a) {
    const json *toy_case = json_at(t->cases, i);
    int expected[CONTEXT], n = read_ids(toy_case, "output_ids", expected);
    for (int at = 0; at < MIN(n, a->n); at++)
        if (a->tokens[at] != expected[at])
            fail_msg("%s: token %d is %d, not %d", json_text(json_get(toy_case, "name")), at, a->tokens[at],
                     expected[at]);
    assert_int_equal(a->n, n);
    assert_int_equal(a->last.finish, finished(toy_case) ? FINISH_STOP : FINISH_LENGTH);
}

static void one_by_one(void **state) {
    struct toy *t = *state;
    for (int i = 0; i < json_count(t->cases); i++) {
        struct answer a;
        add_case(t, i, true, &a);
        run_until_idle(t->engine);
        check_case(t, i, &a);
    }
}

static void all_at_once_and_again_from_the_cache(void **state) {
    struct toy *t = *state;
    struct answer answers[MAX_CASES] = {0};
    for (int again = 0; again < 2; again++) {
        for (int i = 0; i < json_count(t->cases); i++) add_case(t, i, !again, &answers[i]);
        run_until_idle(t->engine);
        for (int i = 0; i < json_count(t->cases); i++) {
            check_case(t, i, &answers[i]);
            assert_int_equal(answers[i].last.timings.prompt_n == 1, again);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(one_by_one, open_toy, close_toy),
        cmocka_unit_test_setup_teardown(all_at_once_and_again_from_the_cache, open_toy, close_toy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
