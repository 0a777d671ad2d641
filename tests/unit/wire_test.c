/* A launch and a job, through the wire and back. Their options are initialized by position, so a new member stops this
 * file from compiling until it has a value here, and the test then fails until wire.c lists it. */
#include "server/pool/wire.h"

#include <stdlib.h>

#include "server/pool/prefix.h"
#include "test.h"

#pragma GCC diagnostic error "-Wmissing-field-initializers"

static struct str parts_of(const struct buf *frames, enum frame_kind kind) {
    struct inbox inbox = {.bytes = frames->p, .end = frames->n - 1};
    struct frame frame;
    assert_false(wire_next(&inbox, &frame));
    inbox.end++;
    assert_true(wire_next(&inbox, &frame) && frame.kind == kind && inbox.begin == inbox.end);
    return frame.parts;
}

/* Static structs have zeros in their padding, which lets them be compared as bytes. */
static void a_launch_arrives_whole_and_without_its_pointers(void **state) {
    static char local; /* what the pointers that cannot cross point to */
    static struct worker_launch sent = {
        "path",
        {"device",
         1,
         {2,
          true,
          3,
          {.bits = 4, .group = 5},
          true,
          "head",
          "drafter",
          true,
          "manifest",
          true,
          (void *)&local,
          {true, 0.5f}},
         {6, 7},
         {8,
          9,
          10,
          11,
          KV_CHOOSE_Q8,
          0, /* the worker works it out */
          true,
          0, /* this comes with the grant */
          {true, 12, true, 13, 14, false, "folder", NULL, {15, 16}, "name", {NULL, &local}, {NULL, &local}},
          {true, true, true, true, 17},
          0,
          NULL,
          NULL,
          true},
         21,
         NULL,
         NULL,
         &local},
        18,
        19,
        20,
        true};
    struct buf frames = {.cap = SIZE_MAX};
    wire_add_launch(&frames, &sent);
    struct worker_launch got = wire_take_launch(parts_of(&frames, FRAME_OPEN));

    struct cache_options *cache = &sent.options.engine.cache;
    assert_string_equal(sent.path = got.path, "path");
    assert_string_equal(sent.options.device = got.options.device, "device");
    assert_string_equal(cache->folder = got.options.engine.cache.folder, "folder");
    assert_string_equal(cache->name = got.options.engine.cache.name, "name");
    cache->guard.context = cache->before_waiting.context = sent.options.context = sent.options.model.inventory = NULL;
    assert_memory_equal(&got, &sent, sizeof sent);
    buf_free(&frames);
}

static void a_job_arrives_with_its_reply_so_far(void **state) {
    static int tokens[] = {1, 2, 3, 4, 5};
    static const struct logit_bias biases[] = {{6, 7}, {8, 9}};
    static struct generation_job sent = {
        {.tokens = {.ids = tokens, .n = 3}, .thinks = true, .snapshot_points = {{{2, true}}, 1}},
        {10, {11, 12, 13, 14, 15, 16, 17, 18, 19, biases, COUNT(biases)}, true, true, 20},
        {{CALLS_XML, NULL, TOOLS_REQUIRED, true, 1, NULL}, true, true, 21, 22, "field", true},
        true,
        true,
        true,
        23,
        2};
    json *tools = sent.constraint.rules.tools = json_from_text("[{}]"),
         *format = sent.constraint.rules.format = json_from_text("7");
    struct buf parts = {.cap = SIZE_MAX}, frames = {.cap = SIZE_MAX};
    wire_add_job(&parts, &sent);
    wire_add_job_frame(&frames, 1, buf_str(&parts), 0, &(struct tokens){.ids = tokens + 3, .n = 2});
    assert_true(wire_job_is_constrained(parts_of(&frames, FRAME_JOB)));
    struct generation_job got = wire_take_job(parts_of(&frames, FRAME_JOB));

    sent.prompt.tokens = got.prompt.tokens;
    assert_int_equal(got.prompt.tokens.n, COUNT(tokens));
    assert_memory_equal(got.prompt.tokens.ids, tokens, sizeof tokens);
    assert_memory_equal(sent.options.sampling.biases = got.options.sampling.biases, biases, sizeof biases);
    assert_true(json_object_equal(sent.constraint.rules.tools = got.constraint.rules.tools, tools));
    assert_true(json_object_equal(sent.constraint.rules.format = got.constraint.rules.format, format));
    assert_memory_equal(&got, &sent, sizeof sent);

    json *const owned[] = {tools, format, got.constraint.rules.tools, got.constraint.rules.format};
    for (int i = 0; i < COUNT(owned); i++) json_object_put(owned[i]);
    free(got.prompt.tokens.ids);
    buf_free(&parts);
    buf_free(&frames);
}

static void images_arrive_with_their_files_and_any_pixels(void **state) {
    uint8_t pixels[2 * 3 * 3] = {1, 2, [17] = 3};
    struct prompt_image images[] = {{{STR("first"), {4, [31] = 5}, 2, 3, 1}, 6, NULL},
                                    {{STR("the second file"), {7}, 3, 2, 1}, 20, pixels}};
    struct buf parts = {.cap = SIZE_MAX};
    wire_add_job(&parts, &(struct generation_job){.prompt = {.images = images, .n_images = COUNT(images)}});
    struct prompt got = wire_take_job(buf_str(&parts)).prompt;

    assert_int_equal(got.n_images, COUNT(images));
    for (int i = 0; i < COUNT(images); i++) {
        const struct image *a = &got.images[i].image, *b = &images[i].image;
        assert_true(str_equal(a->file, b->file) && got.images[i].start == images[i].start);
        assert_true(a->rows == b->rows && a->cols == b->cols && a->token_side == b->token_side);
        assert_memory_equal(a->digest, b->digest, sizeof a->digest);
    }
    assert_null(got.images[0].pixels);
    assert_memory_equal(got.images[1].pixels, pixels, sizeof pixels);
    free(got.images);
    buf_free(&parts);
}

static void routing_tells_images_of_one_size_apart(void **state) {
    static int tokens[4 * PREFIX_BLOCK];
    static struct prefixes seen;
    struct prompt_image image = {.start = 2 * PREFIX_BLOCK - 1};
    struct prompt prompt = {.tokens = {.ids = tokens, .n = COUNT(tokens)}, .images = &image, .n_images = 1};
    struct prefix first = prefix_of(&prompt);
    image.image.digest[IMAGE_DIGEST_BYTES - 1] = 1;
    struct prefix second = prefix_of(&prompt);
    prefixes_add(&seen, &first);
    assert_int_equal(prefixes_match(&seen, &first), COUNT(tokens));
    assert_int_equal(prefixes_match(&seen, &second), PREFIX_BLOCK);
    free(first.hashes);
    free(second.hashes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_launch_arrives_whole_and_without_its_pointers),
        cmocka_unit_test(a_job_arrives_with_its_reply_so_far),
        cmocka_unit_test(images_arrive_with_their_files_and_any_pixels),
        cmocka_unit_test(routing_tells_images_of_one_size_apart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
