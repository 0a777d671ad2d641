/* What the checks of backend/check cannot show of CUDA's expert cache. It needs a card, or the simulated one. */
#include <math.h>

#include "backend/check/judge.h"
#include "backend/check/test_model.h"
#include "backend/check/workloads.h"
#include "test.h"

enum { N_EXPERTS = 40, ACTIVE = 2, N_TOKENS = 40, EXPERT_BYTES = 3 * 64 * 64 * 2 };

static const struct layout q4 = {4, 64, DTYPE_BF16};

/* With no op that mixes rows, a token always chooses the same experts. Returns how many of them missed. */
static int decode_at(struct backend *b, int token, int pos) {
    struct link_traffic before = b->traffic;
    int sampled, pages[] = {0, 1, 2, 3};
    struct sampling greedy = SAMPLING_GREEDY;
    struct span s = {.pos = pos, .n_rows = 1, .n_out = 1, .tokens = &token, .pages = pages, .sampling = &greedy};
    s.sampled = &sampled;
    assert_ok(b->calls->submit(b, &(struct batch){&s, 1}, &err) && b->calls->wait(b, &err));
    struct link_traffic used = link_traffic_add(b->traffic, before, -1);
    assert_true(used.hits + used.misses == ACTIVE && used.bytes == used.misses * EXPERT_BYTES);
    return (int)used.misses;
}

static int decode(struct backend *b, int token) {
    return decode_at(b, token, 0);
}

/* The slots hold two tokens' experts. Evicting by any other order than the last use would drop those of token 0. */
static void the_least_recently_used_experts_are_evicted(void **state) {
    struct program p = test_model_build(&(struct test_model){"E", 64, 64, .experts = {N_EXPERTS, ACTIVE, 64}});
    struct limits limits = {1, 1, 1, 1, 1, .expert_slots = 2 * ACTIVE};
    struct backend *b;
    assert_ok(b = backend_open("cuda", 1, &err));
    assert_ok(b->calls->compile(b, &p, &limits, &err) && b->calls->reserve(b, 1, &err));
    decode(b, 0);
    int misses = 0;
    for (int token = 1; token < N_TOKENS; token++) {
        misses += decode(b, token);
        assert_int_equal(decode(b, token), 0);
        assert_int_equal(decode(b, 0), 0);
    }
    assert_true(misses > N_TOKENS);
    backend_close(b);
    program_free(&p);
}

/* An expert that is drawn anew is as likely to be cached as any other. The tolerance is four standard deviations. */
static void forced_routing_gives_the_hit_rate_that_it_was_asked_for(void **state) {
    enum { POSITIONS = 4 * PAGE_TOKENS, SLOTS = N_EXPERTS / 4 };
    for (int tenths = 0; tenths < 10; tenths += 7) {
        struct program p = test_model_build(&(struct test_model){"E", 64, 64, .experts = {N_EXPERTS, ACTIVE, 64}});
        p.routing = (struct forced_routing){true, (float)tenths / 10};
        struct limits limits = {1, POSITIONS, 4, 1, 1, .expert_slots = SLOTS};
        struct backend *b;
        assert_ok(b = backend_open("cuda", 1, &err));
        assert_ok(b->calls->compile(b, &p, &limits, &err) && b->calls->reserve(b, 4, &err));
        int misses = 0;
        for (int pos = 0; pos < POSITIONS; pos++) misses += decode_at(b, 0, pos);
        double chance = (1 - p.routing.reuse) * (1 - (double)SLOTS / N_EXPERTS), n = POSITIONS * ACTIVE;
        assert_true(fabs(misses - n * chance) < 4 * sqrt(n * chance * (1 - chance)));
        backend_close(b);
        program_free(&p);
    }
}

/* As in a GGUF mix, some layers' experts are larger than the others', so the buffers cover odd numbers of slots. */
static void layers_of_different_types_keep_their_bits(void **state) {
    static const struct layout downs[] = {{2, 64, DTYPE_BF16}, {8, 32, DTYPE_F16}, {16, 0, DTYPE_BF16}};
    struct program p = test_model_build(&(struct test_model){"EEEEE", 64, 64, .layout = q4, .experts = {9, 2, 64}});
    for (int i = 0, layer = 0; i < p.n_ops; i++) {
        if (p.ops[i].kind != OP_MOE) continue;
        for (int e = 0; e < p.ops[i].moe.n_experts; e++)
            ((struct matrix *)p.ops[i].moe.routed[e].down)->layout = downs[layer % COUNT(downs)];
        layer++;
    }
    struct run run = {.device = "cuda", .threads = 1, .program = &p, .workload = &mixed_passes};
    struct trace resident, cached;
    assert_ok(drive(&run, &resident, &err));
    for (run.expert_slots = 1; run.expert_slots < 9; run.expert_slots += 3) {
        struct check_result result = {0};
        assert_ok(drive(&run, &cached, &err));
        judge_logits(&cached, &resident, NULL, &result);
        if (result.error) fail_msg("%d slots: %s", run.expert_slots, result.detail.text);
        trace_free(&cached);
    }
    trace_free(&resident);
    program_free(&p);
}

int main(void) {
    struct backend *card = backend_open("cuda", 1, &(struct error){0});
    bool offloads = card && card->offloads;
    backend_close(card);
    if (!offloads) return 77; /* skipped */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_least_recently_used_experts_are_evicted),
        cmocka_unit_test(forced_routing_gives_the_hit_rate_that_it_was_asked_for),
        cmocka_unit_test(layers_of_different_types_keep_their_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
