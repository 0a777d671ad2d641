/* The engine's policies, one at a time, on the fake back end. The simulation checks that they never change a token. */
#include <limits.h>

#include "engine_rig.h"

static void a_model_too_large_is_refused_before_compiling(void **state) {
    struct rig *r = rig_create(RECURRENT);
    struct backend *b = &r->fake->base;
    struct engine_options options = {.slots = 4, .context = 1000, .memory = 600000000};
    assert_fails(engine_open(b, &r->program, &options, &err),
                 "needs 1.1 GB of memory on fake, 473.7 MB more than is allowed");
    r->fake->free_memory = 500000000; /* of which a sixteenth is kept back */
    assert_fails(engine_open(b, &r->program, &options, &err),
                 "605.0 MB more than is free; use --quant q4, fewer requests at once or a smaller");
    assert_fails(engine_open(b, &r->program, &(struct engine_options){.slots = -1, .context = 9}, &err),
                 "at once, not -1");
    assert_fails(engine_open(b, &r->program, &(struct engine_options){.slots = 1}, &err), "--context");
    assert_null(r->fake->program);
    rig_free(r);
}

static void the_context_is_lowered_to_what_fits(void **state) {
    struct rig *r = rig_create(0);
    /* A page costs 512 bytes, and its positions 2 * 256 of scratch. */
    struct engine_options options = {.slots = 2, .context = INT_MAX, .memory = FAKE_WEIGHTS + 6 * 1024 - 1};
    assert_ok(r->engine = engine_open(&r->fake->base, &r->program, &options, &err));
    assert_int_equal(engine_context(r->engine), 5 * PAGE_TOKENS);
    assert_int_equal(r->fake->limits.pages, 6); /* the rest holds a page, but not its scratch */
    rig_free(r);
}

static struct footprint half_offloaded(struct backend *b, const struct program *p, const struct limits *limits) {
    struct footprint size = fake_footprint(b, p, limits);
    if (limits->offload) size.host = size.weights /= 2;
    return size;
}

static bool compile_without_pinning(struct backend *b, const struct program *p, const struct limits *limits,
                                    struct error *err) {
    if (limits->offload) error_set(err, "nothing can be pinned");
    return !limits->offload && fake_compile(b, p, limits, err);
}

/* Returns a rig whose back end offloads, with the footprint() and compile() of `changed`. One such rig may exist at a
 * time. */
static struct rig *offloading_rig(struct backend_calls changed) {
    static struct backend_calls calls;
    struct rig *r = rig_create(0);
    struct backend *b = &r->fake->base;
    calls = *b->calls;
    calls.footprint = changed.footprint;
    calls.compile = changed.compile;
    b->calls = &calls;
    b->offloads = true;
    return r;
}

static void a_host_that_cannot_pin_gets_a_shorter_context(void **state) {
    for (int pins = 0; pins < 2; pins++) {
        struct rig *r = offloading_rig((struct backend_calls){
            .footprint = half_offloaded, .compile = pins ? fake_compile : compile_without_pinning});
        struct backend *b = &r->fake->base;
        struct engine_options options = {.slots = 2, .context = 1000, .memory = FAKE_WEIGHTS + 6 * 1024 - 1};
        assert_ok(r->engine = engine_open(b, &r->program, &options, &err));
        assert_int_equal(engine_limits(r->engine)->offload, pins);
        assert_int_equal(engine_context(r->engine), pins ? 1000 : 5 * PAGE_TOKENS);
        rig_free(r);
    }
}

static void a_host_that_cannot_pin_what_a_model_needs_says_so(void **state) {
    struct rig *r =
        offloading_rig((struct backend_calls){.footprint = half_offloaded, .compile = compile_without_pinning});
    struct backend *b = &r->fake->base;
    struct engine_options options = {.slots = 1, .context = 64, .memory = FAKE_WEIGHTS - 1};
    assert_fails(engine_open(b, &r->program, &options, &err), "without host memory: nothing can be pinned");
    rig_free(r);
}

/* Where the program's weights may lie on the host, half of them do. */
static struct footprint half_streamed(struct backend *b, const struct program *p, const struct limits *limits) {
    struct footprint size = fake_footprint(b, p, limits);
    if (limits_move_weights(limits)) size.host = size.weights /= 2;
    return size;
}

static bool compile_pageable_only(struct backend *b, const struct program *p, const struct limits *limits,
                                  struct error *err) {
    bool pins_weights = limits_move_weights(limits) && !limits->pageable;
    if (pins_weights) error_set(err, "the weights cannot be pinned");
    return !pins_weights && compile_without_pinning(b, p, limits, err);
}

static void weights_that_cannot_be_pinned_are_pageable(void **state) {
    struct rig *r =
        offloading_rig((struct backend_calls){.footprint = half_streamed, .compile = compile_pageable_only});
    struct backend *b = &r->fake->base;
    struct engine_options options = {.slots = 1, .context = 64, .memory = FAKE_WEIGHTS - 1};
    assert_ok(r->engine = engine_open(b, &r->program, &options, &err));
    const struct limits *limits = engine_limits(r->engine);
    assert_true(limits->streamed_ops && limits->pageable && !limits->offload);
    rig_free(r);
}

static size_t left_by_another_program;

static bool compile_after_another_program(struct backend *b, const struct program *p, const struct limits *limits,
                                          struct error *err) {
    bool taken = ((struct fake *)b)->free_memory > left_by_another_program;
    ((struct fake *)b)->free_memory = left_by_another_program;
    if (taken) error_set(err, "out of memory");
    return !taken && fake_compile(b, p, limits, err);
}

static void memory_taken_during_the_load_gives_another_plan_or_a_reason(void **state) {
    for (int enough = 0; enough < 2; enough++) {
        struct rig *r = rig_create(0);
        struct backend *b = &r->fake->base;
        struct backend_calls calls = *b->calls;
        calls.compile = compile_after_another_program;
        b->calls = &calls;
        b->own_memory = true;
        left_by_another_program = enough ? (FAKE_WEIGHTS + (size_t)5500) * 16 / 15 : FAKE_WEIGHTS / 2;
        struct engine_options options = {.slots = 2, .context = 1000};
        if (enough) assert_ok(r->engine = engine_open(b, &r->program, &options, &err));
        else assert_fails(engine_open(b, &r->program, &options, &err), "more than is free");
        assert_true(!enough || engine_context(r->engine) == 5 * PAGE_TOKENS);
        rig_free(r);
    }
}

static void bad_requests_are_refused(void **state) {
    struct rig *r = rig_open(0, 1, 100, 2);
    struct answer a;
    const struct {
        struct request request;
        const char *words;
    } cases[] = {
        {greedy_request(r->text, 0, 1, &a), "empty"},
        {greedy_request(r->text, 100, 1, &a), "100 tokens, and a context of 100"},
        {greedy_request(r->text, 5, 0, &a), "max_tokens"},
        {greedy_request((int[]){1, TINY_TOKENS}, 2, 1, &a), "token id 24"},
        {greedy_request((int[]){-1}, 1, 1, &a), "token id -1"},
        {{r->text, 5, 1, SAMPLING_GREEDY, .n_stop_tokens = ENGINE_MAX_STOP_TOKENS + 1}, "stop tokens"},
        {{r->text, 5, 1, SAMPLING_GREEDY, .n_best = ENGINE_MAX_LOGPROBS + 1}, "top_logprobs"},
        {{r->text, 5, 1, .sampling.top_p = 2}, "top_p"},
    };
    for (int i = 0; i < COUNT(cases); i++) assert_fails(engine_add(r->engine, &cases[i].request, &err), cases[i].words);
    assert_true(engine_idle(r->engine));
    rig_free(r);
}

static void note_widest_span(void *widest, const struct batch *batch) {
    for (int i = 0; i < batch->n_spans; i++) *(int *)widest = MAX(*(int *)widest, batch->spans[i].n_rows);
}

static void chunks_merge_only_while_no_reply_runs_and_bits_are_kept(void **state) {
    for (int keeps_bits = 0; keeps_bits < 2; keeps_bits++) {
        struct rig *r = rig_create(RECURRENT);
        int widest = 0, best = r->fake->base.chunk_rows;
        r->fake->base.chunk_grain = keeps_bits;
        r->fake->observe = note_widest_span;
        r->fake->context = &widest;
        struct engine_options options = {.slots = 2, .context = 1000, .serving = true};
        assert_ok(r->engine = engine_open(&r->fake->base, &r->program, &options, &err));
        struct answer running, second;
        add(r, greedy_request(r->text, 100, INT_MAX, &running));
        step(r, 20);
        assert_int_equal(widest, keeps_bits ? best : best / 4);
        widest = 0;
        add(r, greedy_request(r->text + 100, 100, 1, &second));
        step(r, 20);
        assert_int_equal(second.last.finish, FINISH_LENGTH);
        assert_int_equal(widest, best / 4);
        rig_free(r);
    }
}

static void kv_grows_with_use_in_large_steps(void **state) {
    struct rig *r = rig_open(AHEAD, 4, FAKE_CONTEXT, FAKE_PAGES);
    assert_int_equal(r->fake->reserved, 0);
    struct answer a;
    add(r, greedy_request(r->text, 10, INT_MAX, &a));
    step(r, 200);
    assert_int_equal(r->fake->n_reserves, 1);
    assert_true(r->fake->reserved < FAKE_CONTEXT / PAGE_TOKENS);
    rig_free(r); /* with a step in flight */
}

static void streams_flow_while_prompts_are_computed(void **state) {
    struct rig *r = rig_open(AHEAD, 5, 512, 40);
    struct answer stream, slow, quick[3];
    add(r, greedy_request(r->text, 4, 200, &stream));
    step(r, 1);
    add(r, greedy_request(r->text, 10 * 32 + 2, 1, &slow));
    for (int i = 0; i < COUNT(quick); i++) add(r, greedy_request(r->text, 10, 1, &quick[i]));
    step(r, 11); /* ten whole chunks of the slow one, and one that the quick ones share */
    assert_int_equal(stream.n, 12);
    assert_int_equal(quick[0].n + quick[1].n + quick[2].n, 3);
    assert_int_equal(slow.n, 0);
    step(r, 1);
    assert_int_equal(slow.n, 1);
    rig_free(r);
}

static void a_short_prompt_does_not_wait_for_a_long_one(void **state) {
    struct rig *r = rig_open(RECURRENT, 2, 640, 20);
    struct answer long_one, short_one;
    add(r, greedy_request(r->text, 10 * 32, 1, &long_one));
    for (int i = 0; i < 9; i++) {
        add(r, greedy_request(r->text + 1 + i, 20, 1, &short_one));
        step(r, 2);
        assert_int_equal(short_one.n, 1);
    }
    assert_int_equal(long_one.n, 0);
    step(r, 1); /* and it had every other step meanwhile */
    assert_int_equal(long_one.n, 1);
    rig_free(r);
}

static void decoding_runs_ahead_but_not_past_the_end(void **state) {
    struct rig *r = rig_open(AHEAD, 1, 100, 2);
    struct answer first, waiting;
    add(r, greedy_request(r->text, 10, INT_MAX, &first));
    add(r, greedy_request(r->text + 50, 10, 5, &waiting));
    run_until_idle(r->engine);
    assert_int_equal(first.n, 90);
    assert_int_equal(r->fake->n_rows, 99 + 14);
    assert_int_equal(r->fake->n_queued_behind, 88 + 3); /* every decode step but each request's first */
    rig_free(r);
}

static void a_newcomer_waits_only_for_the_step_in_flight(void **state) {
    struct rig *r = rig_open(AHEAD, 2, 512, 16);
    struct answer stream, newcomer;
    add(r, greedy_request(r->text, 4, 200, &stream));
    step(r, 5);
    add(r, greedy_request(r->text, 10, 10, &newcomer));
    step(r, 2);
    assert_int_equal(stream.n, 7);
    assert_int_equal(newcomer.n, 1);
    rig_free(r);
}

static void a_cancelled_prompt_stops_at_once_and_keeps_its_work(void **state) {
    struct rig *r = rig_open(RECURRENT | AHEAD, 1, 512, 8);
    struct answer a;
    int64_t id = add(r, greedy_request(r->text, 400, 10, &a));
    step(r, 3);
    engine_cancel(r->engine, id);
    step(r, 1);
    assert_true(a.last.finish == FINISH_CANCELLED && engine_idle(r->engine));
    assert_int_equal(r->fake->n_rows, 3 * 32);
    assert_int_equal(reused_by(r, r->text, 400, 0), 3 * 32);
    rig_free(r);
}

static void a_surplus_row_counts_as_consumed(void **state) {
    struct rig *r = rig_open(RECURRENT | AHEAD, 1, 512, 8);
    struct answer a;
    int64_t id = add(r, greedy_request(r->text, 20, 100, &a));
    step(r, 5);
    engine_cancel(r->engine, id);
    run_until_idle(r->engine);
    memcpy(r->text + 20, a.tokens, sizeof *a.tokens * a.n);
    assert_int_equal(a.n, 5);
    assert_int_equal(reused_by(r, r->text, 40, 0), 20 + 5);
    rig_free(r);
}

static void the_youngest_is_preempted_and_computes_nothing_twice(void **state) {
    struct rig *r = rig_open(RECURRENT | AHEAD, 2, 256, 4);
    struct answer old, young, late;
    add(r, greedy_request(r->text, 10, 200, &old));
    add(r, greedy_request(r->text + 1000, 10, 200, &young));
    add(r, greedy_request(r->text + 2000, 1, 1, &late));
    step(r, 200);
    assert_int_equal(old.n, 200);
    assert_int_equal(young.n, 2 * PAGE_TOKENS - 9); /* it had come so far when the old one needed a third page */
    assert_int_equal(late.n, 0);
    run_until_idle(r->engine);
    assert_int_equal(r->fake->n_rows, 2 * 209 + 1);
    rig_free(r);
}

static void in_the_hosts_memory_a_preempted_request_takes_no_copy(void **state) {
    struct rig *r = rig_open(RECURRENT | AHEAD, 2, 256, 4);
    r->fake->base.own_memory = false;
    struct answer old, young;
    add(r, greedy_request(r->text, 10, 200, &old));
    add(r, greedy_request(r->text + 1000, 10, 200, &young));
    run_until_idle(r->engine);
    assert_true(engine_stats(r->engine).preemptions == 1 && young.n == 200);
    assert_int_equal(r->fake->n_pages_saved, 0);
    assert_int_equal(r->fake->n_rows, 2 * 209 + 2 * PAGE_TOKENS); /* the old one came to need every page */
    assert_true(young.last.timings.prompt_n == 10 && young.last.timings.cache_n == 0);
    rig_free(r);
}

static void requests_that_fit_whole_all_run_at_once(void **state) {
    for (int n_prompt = 64; n_prompt <= 96; n_prompt += 32) {
        struct rig *r = rig_open(RECURRENT, FAKE_SLOTS, 2 * PAGE_TOKENS, 2 * FAKE_SLOTS);
        struct answer answers[FAKE_SLOTS];
        for (int i = 0; i < FAKE_SLOTS; i++) add(r, greedy_request(r->text + i, n_prompt, INT_MAX, &answers[i]));
        step(r, 1);
        assert_int_equal(engine_stats(r->engine).running, FAKE_SLOTS);
        run_until_idle(r->engine);
        assert_int_equal(engine_stats(r->engine).preemptions, 0);
        rig_free(r);
    }
}

static void a_device_without_room_for_one_request_is_an_error(void **state) {
    for (int n_prompt = 64; n_prompt <= 65; n_prompt++) {
        struct rig *r = rig_open(0, 2, 256, 8);
        struct answer a;
        r->fake->reserve_limit = 1;
        add(r, greedy_request(r->text, n_prompt, 10, &a));
        step(r, n_prompt == 64 ? 2 : 0);
        assert_fails(engine_step(r->engine, &err), "no memory left for the KV of 65 tokens");
        rig_free(r);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_too_large_is_refused_before_compiling),
        cmocka_unit_test(the_context_is_lowered_to_what_fits),
        cmocka_unit_test(a_host_that_cannot_pin_gets_a_shorter_context),
        cmocka_unit_test(a_host_that_cannot_pin_what_a_model_needs_says_so),
        cmocka_unit_test(weights_that_cannot_be_pinned_are_pageable),
        cmocka_unit_test(memory_taken_during_the_load_gives_another_plan_or_a_reason),
        cmocka_unit_test(bad_requests_are_refused),
        cmocka_unit_test(chunks_merge_only_while_no_reply_runs_and_bits_are_kept),
        cmocka_unit_test(kv_grows_with_use_in_large_steps),
        cmocka_unit_test(streams_flow_while_prompts_are_computed),
        cmocka_unit_test(a_short_prompt_does_not_wait_for_a_long_one),
        cmocka_unit_test(decoding_runs_ahead_but_not_past_the_end),
        cmocka_unit_test(a_newcomer_waits_only_for_the_step_in_flight),
        cmocka_unit_test(a_cancelled_prompt_stops_at_once_and_keeps_its_work),
        cmocka_unit_test(a_surplus_row_counts_as_consumed),
        cmocka_unit_test(the_youngest_is_preempted_and_computes_nothing_twice),
        cmocka_unit_test(in_the_hosts_memory_a_preempted_request_takes_no_copy),
        cmocka_unit_test(requests_that_fit_whole_all_run_at_once),
        cmocka_unit_test(a_device_without_room_for_one_request_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
