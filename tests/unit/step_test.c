/* How backend/step.c divides a batch into passes. */
#include "test.h"

#include "backend/check/test_model.h"
#include "backend/step.h"
#include "base/buf.h"

static int sampled[8], drafted[8];
static float hidden[8];

#define VERIFY(slot, n)                                                                                                \
    { slot, 10, 1 + (n), n, 1 + (n), .sampled = sampled, .drafted = drafted }

static const struct span spans[] = {
    {0, 0, 5},   VERIFY(1, 1), {2, 10, 1, 0, 1, .sampled = sampled}, VERIFY(3, 3), {4, 0, 2, 0, 2, .hidden = hidden},
    VERIFY(5, 2)};

/* `expected` has, for each pass, a letter for each stage that it runs and then slot@pos for each span. */
static void assert_passes(struct step_rules rules, const char *expected) {
    struct program p = test_model_build(&(struct test_model){"F", .drafter = "A", .attention = {2, 1, 8, 4}});
    struct step step;
    step_init(&step, &p, &(struct limits){.slots = COUNT(spans), .out_rows = 12}, rules);
    step_plan(&step, &(struct batch){spans, COUNT(spans)});
    struct buf text = {.cap = 1000};
    for (const struct step_pass *pass = step.passes; pass < step.passes + step.n_passes; pass++) {
        for (enum stage_kind kind = 0; kind < N_STAGES; kind++)
            if (pass_runs(pass, kind)) buf_add_byte(&text, "ELNHSdnhsK"[kind]);
        for (int i = 0; i < pass->n_spans; i++) {
            buf_printf(&text, " %d@%d", pass->spans[i].slot, pass->spans[i].pos);
            assert_int_equal(spans[pass->origins[i]].slot, pass->spans[i].slot);
        }
        buf_printf(&text, "; ");
        assert_int_equal(pass_runs(pass, STAGE_MTP), pass < step.passes + step.n_draft_passes);
    }
    assert_string_equal(buf_str(&text).p, expected);
    buf_free(&text);
    step_free(&step);
    program_free(&p);
}

static void drafts_go_a_depth_at_a_time_and_then_all_spans_share_the_trunk(void **state) {
    assert_passes((struct step_rules){0},
                  "dnhs 1@10 3@10 5@10; dnhs 3@11 5@11; dnhs 3@12; ELNHSK 0@0 1@10 2@10 3@10 4@0 5@10; ");
}

static void groups_of_drafts_keep_their_rows_and_chunks_run_only_the_stages_they_need(void **state) {
    assert_passes((struct step_rules){.max_draft_spans = 2, .separate_prefill = true},
                  "dnhs 3@10 5@10; dnhs 3@11 5@11; dnhs 3@12; dnhs 1@10; "
                  "ELNHSK 1@10 2@10 3@10 5@10; ELNK 0@0 4@0; ");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafts_go_a_depth_at_a_time_and_then_all_spans_share_the_trunk),
        cmocka_unit_test(groups_of_drafts_keep_their_rows_and_chunks_run_only_the_stages_they_need)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
