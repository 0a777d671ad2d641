/* The benchmark's arithmetic, its reading of streams, its judges and its shapes, with no clock and no server. */
#include <stdlib.h>

#include "test.h"

#include "base/random.h"
#include "bench/artifact.h"
#include "bench/suite/shapes.h"
#include "bench/suite/suite.h"
#include "bench/target/events.h"

#define assert_near(value, expected) assert_true(fabs((value) / (expected)-1) < 1e-9)

/* The first request has a token at 1 s and another every 0.5 s. The second has two at 2 s, and three at 4 s. */
static enum trial_status send_staggered(struct target *t, const struct trial_spec *spec, bool priming,
                                        struct stream *streams, struct error *err) {
    for (int i = 0; i < 5; i++) stream_add_chunk(&streams[0], 1 + 0.5 * i, 1);
    stream_add_chunk(&streams[1], 2, 2);
    stream_add_chunk(&streams[1], 4, 3);
    for (int i = 0; i < 2; i++) {
        streams[i].prompt_tokens = 130;
        streams[i].cached_tokens = 30;
        streams[i].generated_tokens = 5;
    }
    return TRIAL_OK;
}

static size_t three_bytes_a_token(struct target *t, int n_tokens) {
    return 3 * (size_t)n_tokens;
}

static const struct target_calls staggered = {send_staggered, three_bytes_a_token};

static void tokens_count_only_with_their_time(void **state) {
    struct trial trial;
    trial_run(&(struct target){&staggered}, &(struct trial_spec){{30, 100, 5, 2}}, &trial);
    assert_near(trial.rates.prompt_tps, 200 / 2.0);
    assert_near(trial.rates.generation_tps, (2 + 3) / 2.0);
    assert_near(trial.rates.request_tps, (4 / 2.0 + 3 / 2.0) / 2);
    assert_near(trial.rates.output_tps, 10 / 4.0);
    assert_near(trial.rates.ttft_s, 1.5);
    assert_near(trial.rates.e2e_s, 4);
    trial_free(&trial);
}

static const char events[] =
    ": hello\r\n\r\ndata: {\"choices\": [{\"delta\": {\"role\": \"assistant\", \"content\": \"\"}}]}\r\n\r\n"
    "data:{\"choices\": [{\"delta\": {\"reasoning_content\": \"Hm\"}, \"token_ids\": [1, 2]}]}\n\n"
    "data: {\"choices\":[{\"prompt_token_ids\":[7,8,9],\"text\":\"\\\"prompt_token_ids\\\":[7] "
    "\",\"token_ids\":[4]}]}\n\n"
    "data: {\"choices\": [{\"delta\": {\"content\": \"caf\\u00e9\"}, \"token_ids\": [3], \"finish_reason\": "
    "\"stop\"}]}\n\n"
    "data: {\"choices\": [], \"usage\": {\"prompt_tokens\": 9, \"completion_tokens\": 3}, \"timings\": {\"cache_n\": "
    "4}}\n\n"
    "data: [DONE]\n\n";

static bool read_events(struct str text, size_t piece, struct trial *out) {
    *out = (struct trial){.streams = allocate(1, sizeof *out->streams), .n_streams = 1};
    out->streams->text.cap = 100;
    struct event_reader reader = event_reader_of(out->streams, 3);
    bool ok = true;
    for (size_t at = 0; ok && at < text.n; at += piece)
        ok = events_add(&reader, str_slice(text, at, MIN(text.n, at + piece)), 1, &out->why);
    buf_free(&reader.line);
    return ok && events_end(&reader, &out->why);
}

static void a_stream_reads_the_same_however_it_is_cut(void **state) {
    for (size_t piece = 1; piece < sizeof events; piece += 1 + piece / 8) {
        struct trial trial;
        assert_true(read_events(str_of(events), piece, &trial));
        const struct stream *s = trial.streams;
        assert_true(s->n_chunks == 3 && s->chunks[0].tokens == 2 && s->chunks[1].tokens == 1 &&
                    s->chunks[2].tokens == 1);
        assert_true(s->prompt_tokens == 9 && s->cached_tokens == 4 && s->generated_tokens == 3);
        assert_string_equal(s->text.p, "\"prompt_token_ids\":[7] café");
        assert_string_equal(s->stop, "stop");
        trial_free(&trial);
    }
}

static void a_damaged_stream_is_read_or_explained(void **state) {
    for (uint64_t seed = 0; seed < 1000; seed++) {
        char text[sizeof events];
        memcpy(text, events, sizeof text);
        text[random_bits(seed, 0) % sizeof text] = events[random_bits(seed, 1) % sizeof text];
        struct trial trial;
        assert_true(read_events((struct str){text, random_bits(seed, 2) % sizeof text}, 64, &trial) || *trial.why.text);
        trial_free(&trial);
    }
}

/* The fault that the task's judge finds in the reply, or "". */
static void assert_fault(const char *job, const char *reply, const char *expected) {
    struct tasks tasks = suite_tasks(&(struct target){&staggered, .context = 4096});
    const struct task *task = tasks.all;
    while (strcmp(task->name, job) != 0) task++;
    json *record = json_object_new_object();
    struct stream stream = {.text = {(char *)reply, strlen(reply)}};
    task_judge(task, &(struct trial){.streams = &stream}, true, record);
    assert_int_equal(json_object_get_boolean(json_get(record, "correct")), !*expected);
    const char *fault = json_str(json_get(record, "fault")).p;
    if (!strstr(fault, expected)) fail_msg("\"%s\" should mention \"%s\"", fault, expected);
    json_object_put(record);
    tasks_free(&tasks);
}

static void an_extraction_must_have_its_facts_and_no_more(void **state) {
#define ORDER "{\"paid\": false, \"order\": \"K-4471\", \"total\": 86.40"
    assert_fault("extract_order", ORDER ", \"items\": 3}\n", "");
    assert_fault("extract_order", "Here:\n```json\n" ORDER ", \"items\": 3.0}\n```\nDone.", "");
    assert_fault("extract_order", ORDER ", \"items\": 4}", "\"items\" is wrong");
    assert_fault("extract_order", ORDER ", \"items\": \"3\"}", "\"items\" is wrong");
    assert_fault("extract_order", ORDER "}", "\"items\" is missing");
    assert_fault("extract_order", ORDER ", \"items\": 3, \"day\": 2}", "schema");
    assert_fault("extract_order", "[]", "missing");
    assert_fault("extract_order", "```\n```", "invalid JSON");
}

static void code_must_run_to_the_end_of_its_tests(void **state) {
#define SECONDS                                                                                                        \
    "import re\ndef seconds(t): return sum(int(n) * 60 ** 'smh'.index(u) for n, u in re.findall(r'(\\d+)(.)', t))\n"
    assert_fault("code_duration", "```python\n" SECONDS "```", "");
    assert_fault("code_duration", "def seconds(text): return 45", "fails its tests");
    assert_fault("code_duration", SECONDS "raise SystemExit(0)", "fails its tests");
    assert_fault("code_duration", SECONDS "while True: pass", "limit");
    assert_fault("code_duration", SECONDS "open('large', 'w').write(' ' * 2 ** 21)", "fails its tests");
#ifdef __linux__ /* macOS has no limit of memory */
    assert_fault("code_duration", SECONDS "large = bytes(2 ** 31)", "fails its tests");
#endif
}

/* The counts are those of transformers for the published configs, in millions. */
static void the_shapes_are_the_published_ones(void **state) {
    static const int parameters[LADDER_RUNGS] = {752, 1882, 4206, 8954, 26896, 34661};
    for (int i = 0; i < LADDER_RUNGS; i++) {
        char *config;
        struct model *model;
        assert_ok(config = shape_write(&model_shapes[i], &err));
        assert_ok(model = model_load(config, &(struct model_options){.random_weights = true}, &err));
        assert_int_equal(llround((double)model->parameters / 1e6), parameters[i]);
        model_free(model);
        shape_remove(config);
    }
}

static void a_record_names_nobody(void **state) {
    setenv("HOME", "/Users/Some One", 1);
    json *text =
        redacted_string("/Users/Some One/a/b.gguf: no \"/mnt/someone/c\" in /Users/Some One (Qwen/Qwen3.5-4B)");
    assert_string_equal(json_str(text).p, "b.gguf: no \"c\" in ~ (Qwen/Qwen3.5-4B)");
    json_object_put(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(tokens_count_only_with_their_time),
                                       cmocka_unit_test(a_stream_reads_the_same_however_it_is_cut),
                                       cmocka_unit_test(a_damaged_stream_is_read_or_explained),
                                       cmocka_unit_test(an_extraction_must_have_its_facts_and_no_more),
                                       cmocka_unit_test(code_must_run_to_the_end_of_its_tests),
                                       cmocka_unit_test(the_shapes_are_the_published_ones),
                                       cmocka_unit_test(a_record_names_nobody)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
