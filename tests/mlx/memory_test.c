/* The memory that the mlx back end takes, by MLX's own count, while several slots draft after one long prefix. */
#include "../unit/test.h"

#include "backend/backend.h"
#include "backend/check/test_model.h"

size_t take_peak_memory(void);

/* The kernel's partial results grow with the rows. With these they are under a third of a layer's 8-bit KV. */
enum { SLOTS = 3, DRAFTS = 2, SHARED_PAGES = 32, PREFIX = SHARED_PAGES * PAGE_TOKENS };

static void run(struct backend *b, const struct span *spans, int n) {
    assert_ok(b->calls->submit(b, &(struct batch){spans, n}, &err) && b->calls->wait(b, &err));
}

/* Only the prefix's first token is computed. The rest of its KV is the zeros that pages start with. */
static void draft_after_prefix(struct backend *b) {
    static const int tokens[PREFIX];
    int pages[SLOTS][SHARED_PAGES + 1], sampled[SLOTS][1 + DRAFTS], drafted[SLOTS][DRAFTS];
    struct span spans[SLOTS];
    run(b, &(struct span){.n_rows = 1, .tokens = tokens, .pages = tokens}, 1);
    assert_ok(b->calls->snapshot_take(b, 0, 1, 0, &err));
    for (int slot = 0; slot < SLOTS; slot++) {
        for (int i = 0; i < SHARED_PAGES; i++) pages[slot][i] = SHARED_PAGES - 1 - i;
        pages[slot][SHARED_PAGES] = SHARED_PAGES + slot;
        assert_ok(b->calls->restore(b, slot, 0, tokens, PREFIX, &err));
        spans[slot] = (struct span){slot,
                                    PREFIX,
                                    1 + DRAFTS,
                                    DRAFTS,
                                    1 + DRAFTS,
                                    tokens,
                                    pages[slot],
                                    .sampling = &SAMPLING_GREEDY,
                                    .sampled = sampled[slot],
                                    .drafted = drafted[slot]};
    }
    run(b, spans, SLOTS);
}

/* With the paged attention kernel a step copies no KV: not the prefix, and not a layer for each draft. */
static void stays_within_the_plan(enum kv_type kv) {
    struct program p = test_model_build(&(struct test_model){"A", 64, .attention = {2, 2, 64, 8}, .drafter = "A"});
    int rows = SLOTS * (1 + DRAFTS);
    struct limits limits = {SLOTS, PREFIX + PAGE_TOKENS, SHARED_PAGES + SLOTS, rows, rows, DRAFTS, 1, kv};
    struct backend *b;
    assert_ok(b = backend_open("mlx", 1, &err));
    struct footprint size = b->calls->footprint(b, &p, &limits);
    size_t pool = size.page * limits.pages, layer = pool / 2;
    size_t planned = size.weights + size.scratch + size.state * SLOTS + size.snapshot + pool;
    assert_ok(b->calls->compile(b, &p, &limits, &err));
    assert_string_equal(b->warning.text, "");

    take_peak_memory();
    assert_ok(b->calls->reserve(b, limits.pages / 2, &err) && b->calls->reserve(b, limits.pages, &err));
    assert_in_range(take_peak_memory(), pool, planned);
    draft_after_prefix(b);
    assert_in_range(take_peak_memory(), pool, b->n_kernel_trials ? size.weights + pool + layer - 1 : planned);
    backend_close(b);
    program_free(&p);
}

static void shared_prefixes_and_drafts_stay_within_the_plan(void **state) {
    stays_within_the_plan(KV_BF16);
}

static void so_they_do_with_8_bit_kv(void **state) {
    stays_within_the_plan(KV_Q8);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(shared_prefixes_and_drafts_stay_within_the_plan),
                                       cmocka_unit_test(so_they_do_with_8_bit_kv)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
