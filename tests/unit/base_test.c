#include <math.h>
#include <sys/stat.h>
#include <unistd.h>

#include "scratch.h"

#include "base/chip.h"
#include "base/file.h"
#include "base/json.h"

static void a_buffer_fills_to_its_cap_and_no_further(void **state) {
    struct buf b = {.cap = 8};
    assert_string_equal(buf_str(&b).p, "");
    buf_add(&b, STR("ab"));
    buf_printf(&b, "%05d", 42);
    buf_add(&b, STR("xy"));
    buf_add_byte(&b, 'z'); /* would fit, but would leave a hole in the text */
    assert_true(b.overflow);
    assert_string_equal(b.p, "ab00042");
    buf_cut(&b, 6);
    buf_add(&b, STR("\0!"));
    assert_false(b.overflow);
    assert_int_equal(b.n, 8);
    assert_memory_equal(b.p, "ab0004\0!", 9);
    buf_free(&b);
    assert_true(!b.p && !b.n && b.cap == 8);
}

static void an_error_is_one_bounded_line(void **state) {
    struct error err;
    assert_false(fail(&err, "a\n%s", "b\x1b[0m\x7f"));
    assert_false(fail_in(&err, "file\t%d", 1));
    assert_string_equal(err.text, "file 1: a b [0m ");
    error_set(&err, "%s%5000d", "start", 1);
    error_prefix(&err, "in");
    assert_int_equal(strlen(err.text), sizeof err.text - 1);
    assert_memory_equal(err.text, "in: start", 9);
}

static void json_is_exactly_one_valid_value(void **state) {
    const char *good[][2] = {{"12", "12"},
                             {"null", "null"},
                             {"[-0.5E-3, 0, 1e2]", "[-0.5E-3,0,1e2]"},
                             {"\"\\ud836\\udc00\\uD876\\uDC00\\ud83d\\ude00\"", "\"\U0001d800\U0002d800\U0001f600\""},
                             {"\"\\\\ud83d\\ude00\"", "\"\\\\ud83d\ufffd\""},
                             {" [1, {\"a/b\": \"\\u00e9\"}]\n", "[1,{\"a/b\":\"é\"}]"}};
    json *value;
    for (int i = 0; i < COUNT(good); i++) {
        assert_ok(json_parse(str_of(good[i][0]), &value, &err));
        assert_string_equal(json_text(value), good[i][1]);
        json_object_put(value);
    }
    const char *bad[] = {"",
                         "[1,]",
                         "{\"a\":1",
                         "{} {}",
                         "1 2",
                         "\"\xff\"",
                         "[1] // note",
                         "tru",
                         "\"open",
                         "NaN",
                         "[-Infinity]",
                         "{'a':1}",
                         "1.",
                         "-01",
                         "\"a\nb\"",
                         "\"\xc0\x80\"",
                         "\"\xed\xa0\x80\"",
                         "\"\xf4\x90\x80\x80\"",
                         "\"\\ud83d\\ud"};
    for (int i = 0; i < COUNT(bad); i++) assert_fails(json_parse(str_of(bad[i]), &value, &err), "invalid JSON");
    assert_fails(json_parse(STR("{}\0{}"), &value, &err), "invalid JSON");
    assert_fails(json_parse(STR("[\n1,\n?]"), &value, &err), "line 3");
    char deep[2 * JSON_MAX_DEPTH];
    assert_fails(json_parse((struct str){memset(deep, '[', sizeof deep), sizeof deep}, &value, &err), "too deep");
}

static void json_look_ups_check_types_and_ranges(void **state) {
    json *o;
    assert_ok(
        json_parse(STR("{\"n\":3.0,\"x\":0.5,\"big\":1e99,\"s\":\"a\\u0000b\",\"no\":null,\"l\":[7]}"), &o, &err));
    json_object_object_add(o, "nan", json_object_new_double(NAN));
    int n = 9;
    float x = 0;
    bool flag;
    const char *text;
    assert_ok(json_read_int(o, "no", 0, 3, &n, &err) && json_read_int(o, "absent", 0, 3, &n, &err) && n == 9);
    assert_ok(json_read_int(o, "n", 0, 3, &n, &err) && n == 3 && json_read_float(o, "x", 0, 1, &x, &err) && x == 0.5f);
    assert_fails(json_read_int(o, "n", 0, 2, &n, &err), "\"n\" must be a whole number from 0 to 2");
    assert_fails(json_read_int(o, "x", 0, 2, &n, &err), "\"x\"");
    assert_fails(json_read_int(o, "big", 0, INT32_MAX, &n, &err), "\"big\"");
    assert_fails(json_read_float(o, "nan", 0, 1, &x, &err), "\"nan\"");
    assert_fails(json_read_float(o, "s", 0, 1, &x, &err), "\"s\"");
    assert_fails(json_read_bool(o, "n", &flag, &err), "true or false");
    assert_fails(json_read_string(o, "n", &text, &err), "must be a string");
    assert_true(str_equal(json_str(json_get(o, "s")), STR("a\0b")) && !json_equals(json_get(o, "s"), "a"));
    const json *list = json_get(o, "l");
    assert_true(json_count(list) == 1 && json_at(list, 0) && !json_at(list, 1) && !json_at(list, -1));
    assert_true(!json_get(list, "n") && !json_get(NULL, "n") && !json_count(o) && !json_str(o).n);
    json_object_put(o);
}

static void json_files_hold_an_object(void **state) {
    struct scratch_path file = path_in(*state, "a.json");
    json *value;
    write_file(file.text, STR("\xef\xbb\xbf{\"a\": 1}"));
    assert_ok((value = json_load(file.text, &err)));
    assert_string_equal(json_text(value), "{\"a\":1}");
    json_object_put(value);
    assert_fails(json_load_capped(file.text, 10, &err), "a.json is larger than the limit of 10");
    write_file(file.text, STR("{\"é NaN\": [NaN, -Infinity], \"long\": 1000000000000000019884624838656}"));
    assert_ok((value = json_load(file.text, &err)));
    const json *list = json_get(value, "é NaN");
    assert_true(isnan(json_number(json_at(list, 0))) && json_number(json_at(list, 1)) == -INFINITY);
    json_object_put(value);
    const char *bad[] = {"{\"a\":1,}", "{'a':1}", "{\"a\":1 /**/}", "{NaN:1}", "{\"a\":nan}", "{\"a\":\"\xff\"}"};
    for (int i = 0; i < COUNT(bad); i++) {
        write_file(file.text, str_of(bad[i]));
        assert_fails(json_load(file.text, &err), "a.json: invalid JSON at line 1");
    }
    write_file(file.text, STR("[]"));
    assert_fails(json_load(file.text, &err), "a.json: expected a JSON object");
    write_file(file.text, STR("version https://git-lfs.github.com/spec/v1\n"));
    assert_fails(json_load(file.text, &err), "a.json is a Git LFS pointer");
}

static void a_file_reads_and_maps_whole(void **state) {
    static char content[200000];
    for (size_t i = 0; i < sizeof content; i++) content[i] = (char)(i % 251);
    struct scratch_path file = path_in(*state, "file");
    struct str written = {content, sizeof content}, mapping;
    struct buf read = {.cap = sizeof content};
    write_file(file.text, written);
    assert_ok(file_read(file.text, &read, &err) && str_equal(buf_str(&read), written));
    assert_fails(file_read(file.text, &read, &err), "larger than the limit");
    buf_free(&read);
    assert_ok(file_map(file.text, &mapping, &err));
    file_evict(str_slice(mapping, 5, 150001));
    assert_true(str_equal(mapping, written));
    file_unmap(mapping);
    write_file(file.text, STR(""));
    assert_ok(file_map(file.text, &mapping, &err) && mapping.n == 0);
}

static void other_things_are_not_files(void **state) {
    struct str mapping;
    struct buf read = {.cap = 10};
    assert_int_equal(mkfifo(IN(*state, "pipe"), 0600), 0);
    assert_int_equal(symlink("nowhere", IN(*state, "link")), 0);
    assert_true(file_is_folder(*state) && !file_is_folder(IN(*state, "pipe")) && !file_exists(IN(*state, "link")));
    assert_fails(file_map(IN(*state, "pipe"), &mapping, &err), "pipe: not a regular file");
    assert_fails(file_map(IN(*state, "link"), &mapping, &err), "link: No such file");
    assert_fails(file_read(*state, &read, &err), "Is a directory");
}

/* The figures are those of Apple's specifications for each configuration. */
static void memory_tells_a_chips_two_buses_apart(void **state) {
    const size_t gb = (size_t)1 << 30;
    assert_true(chip_bandwidth("Apple M4", 16 * gb) == 120e9);
    assert_true(chip_bandwidth("Apple M4 Max", 36 * gb) == 410e9 && chip_bandwidth("Apple M4 Max", 48 * gb) == 546e9);
    assert_true(chip_bandwidth("Apple M3 Max", 96 * gb) == 300e9 && chip_bandwidth("Apple M2 Max", 96 * gb) == 400e9);
    assert_true(chip_bandwidth("Apple M1 (Virtual)", 7 * gb) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_buffer_fills_to_its_cap_and_no_further),
                                       cmocka_unit_test(an_error_is_one_bounded_line),
                                       cmocka_unit_test(json_is_exactly_one_valid_value),
                                       cmocka_unit_test(json_look_ups_check_types_and_ranges),
                                       cmocka_unit_test(memory_tells_a_chips_two_buses_apart),
                                       scratch_test(json_files_hold_an_object),
                                       scratch_test(a_file_reads_and_maps_whole),
                                       scratch_test(other_things_are_not_files)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
