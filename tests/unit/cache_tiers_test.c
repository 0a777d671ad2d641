/* The cache below the device: restarts, sizes, and every way in which a folder can let it down. The fake proves that
 * whatever is reused is right, so these only count tokens and warnings. */
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "engine/cache/folder.h"
#include "engine_rig.h"
#include "scratch.h"

enum { BLOCK = 4096 }; /* what each of the fake's files counts for */

static atomic_int n_warnings;

static void count_warning(const char *text) {
    n_warnings++;
}

static struct cache_options on_disk(const char *folder) {
    return (struct cache_options){.disk_bytes = 1 << 30, .folder = folder, .warn = count_warning, .name = "tiny"};
}

static struct rig *open_on(int features, struct cache_options cache) {
    n_warnings = 0;
    return rig_open_with(features, (struct engine_options){1, 4096, .cache = cache}, 64);
}

/* One life of an engine, with one request. */
static int reused_after_restart(int features, struct cache_options cache, int start, int n) {
    struct rig *r = open_on(features, cache);
    int reused = reused_by(r, r->text + start, n, 0);
    rig_free(r);
    return reused;
}

static struct listing list(const char *folder) {
    struct listing listing;
    assert_ok(folder_list(folder, &listing, &err));
    return listing;
}

static size_t bytes_in(const char *folder) {
    struct listing listing = list(folder);
    size_t bytes = listing.bytes;
    listing_free(&listing);
    return bytes;
}

static void clear(const char *folder) {
    struct listing listing = list(folder);
    assert_ok(folder_trim(&listing, 0, &err));
    listing_free(&listing);
}

static void a_restart_loses_nothing(void **state) {
    for (int features = 0; features <= (RECURRENT | AHEAD | ASIDE); features++) {
        struct rig *r = open_on(features, on_disk(*state));
        reused_by(r, r->text, 1500, 300);
        rig_free(r);

        r = open_on(features, on_disk(*state));
        struct timings t = timings_of(r, r->text, 1550, 300);
        assert_true(t.cache_n == 1500 && t.cache.tier == TIER_DISK);
        assert_int_equal(r->fake->n_pages_loaded, DIV_UP(1500, PAGE_TOKENS));
        r->text[310] ^= 1; /* another conversation: the device has the pages for that */
        assert_int_equal(reused_by(r, r->text, 400, 300), features & RECURRENT ? 300 : 310);
        assert_int_equal(r->fake->n_pages_loaded, DIV_UP(1500, PAGE_TOKENS));
        rig_free(r);
        assert_int_equal(n_warnings, 0);
        clear(*state);
    }
}

static void the_host_keeps_what_the_device_has_evicted(void **state) {
    struct rig *r = open_on(RECURRENT, (struct cache_options){.host_bytes = 1 << 20});
    for (int start = 0; start < 2; start++) {
        reused_by(r, r->text + start, 4000, 0);
        assert_int_equal(r->fake->n_pages_saved, start * (DIV_UP(4000, PAGE_TOKENS) + 1)); /* only when it is idle */
        while (engine_write_back(r->engine)) continue;
    }
    struct timings t = timings_of(r, r->text, 4010, 0);
    assert_true(t.cache_n == 4000 && t.cache.tier == TIER_HOST);
    rig_free(r);
}

static void a_page_is_stored_once(void **state) {
    for (int n = 640; n <= 1280; n += 320) reused_after_restart(RECURRENT, on_disk(*state), 0, n);
    struct listing listing = list(*state);
    assert_int_equal(listing.n_model_dirs, 1);
    assert_string_equal(listing.model_dirs[0].name, "tiny on fake 1");
    /* Each prompt has a state at its end and one a token before, which also needs the start of a page. */
    assert_int_equal(listing.model_dirs[0].n_blobs[BLOB_STATE], 3 * 2);
    assert_int_equal(listing.model_dirs[0].n_blobs[BLOB_PAGE], 1280 / PAGE_TOKENS + 3);
    struct stat info;
    assert_true(stat(listing.model_dirs[0].path, &info) == 0 && (info.st_mode & 0777) == 0700);
    assert_true(stat(IN(listing.model_dirs[0].path, listing.files[0].name), &info) == 0 &&
                (info.st_mode & 0777) == 0600);
    listing_free(&listing);
}

static void another_model_or_format_misses(void **state) {
    struct cache_options cache = on_disk(*state);
    reused_after_restart(RECURRENT, cache, 0, 500);
    assert_int_equal(reused_after_restart(0, cache, 0, 510), 0);
    cache.model.high = 1;
    assert_int_equal(reused_after_restart(RECURRENT, cache, 0, 510), 0);

    struct rig *r = rig_create(RECURRENT);
    strcpy(r->fake->base.state_format, "fake 2");
    assert_ok(r->engine =
                  engine_open(&r->fake->base, &r->program, &(struct engine_options){1, 600, .cache = cache}, &err));
    assert_int_equal(reused_by(r, r->text, 520, 0), 0);
    rig_free(r);
    assert_int_equal(reused_after_restart(RECURRENT, cache, 0, 520), 510);
}

/* A flipped bit, a cut, another blob's bytes, or nothing at all. */
static void damage(const struct listing *listing, int file, uint64_t dice) {
    const char *model_dir = listing->model_dirs[0].path;
    int kind = (int)(dice % 4), source = kind == 2 ? (file + 1) % listing->n_files : file;
    struct buf bytes = {.cap = BLOCK};
    assert_ok(file_read(IN(model_dir, listing->files[source].name), &bytes, &err));
    size_t at = dice / 4 % bytes.n;
    if (kind == 0) bytes.p[at] ^= 4;
    write_file(IN(model_dir, listing->files[file].name), str_slice(buf_str(&bytes), 0, kind == 1 ? at : bytes.n));
    if (kind == 3) remove(IN(model_dir, listing->files[file].name));
    buf_free(&bytes);
}

static void a_damaged_file_is_a_miss_and_is_written_again(void **state) {
    int n_missed = 0, n_warned = 0;
    for (uint64_t seed = 0; seed < 100; seed++) {
        int features = seed % 2 ? RECURRENT : 0;
        reused_after_restart(features, on_disk(*state), 0, 200);
        struct listing listing = list(*state);
        damage(&listing, (int)(random_bits(seed, 0) % listing.n_files), random_bits(seed, 1));
        listing_free(&listing);
        n_missed += reused_after_restart(features, on_disk(*state), 0, 200) < 199;
        n_warned += n_warnings;
        assert_true(n_warnings <= 1);
        assert_int_equal(reused_after_restart(features, on_disk(*state), 0, 200), 199);
        clear(*state);
    }
    assert_true(n_missed > 40 && n_warned > 30);
}

static void a_file_that_cannot_be_opened_just_now_is_kept(void **state) {
    reused_after_restart(RECURRENT, on_disk(*state), 0, 200);
    size_t before = bytes_in(*state);
    struct rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    struct rig *r = open_on(RECURRENT, on_disk(*state));
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, usual.rlim_max});
    int reused = reused_by(r, r->text, 210, 0);
    setrlimit(RLIMIT_NOFILE, &usual);
    assert_true(reused == 0 && n_warnings == 1);
    assert_int_equal(bytes_in(*state), before);
    assert_int_equal(reused_after_restart(RECURRENT, on_disk(*state), 0, 210), 200);
    rig_free(r);
}

static void no_room_for_a_snapshot_is_one_warning(void **state) {
    const struct {
        int features, snapshots;
        bool off;
        int n_warnings;
    } cases[] = {{RECURRENT, 0, false, 1}, {RECURRENT, 1, false, 0}, {RECURRENT, 0, true, 0}, {0, 0, false, 0}};
    for (int i = 0; i < COUNT(cases); i++) {
        struct rig *r = rig_create(cases[i].features);
        struct engine_options options = {1, PAGE_TOKENS, 32, .cache = {cases[i].off, cases[i].snapshots},
                                         .warn = count_warning};
        options.memory = memory_for_pages(&r->fake->base, &r->program, options, 1);
        n_warnings = 0;
        assert_ok(r->engine = engine_open(&r->fake->base, &r->program, &options, &err));
        reused_by(r, r->text, 10, 0);
        rig_free(r);
        assert_int_equal(n_warnings, cases[i].n_warnings);
    }
}

static void a_folder_that_cannot_be_made_or_is_not_private_is_not_used(void **state) {
    write_file(IN(*state, "file"), STR(""));
    struct scratch_path under_a_file = path_in(*state, "file/cache");
    reused_after_restart(RECURRENT, on_disk(under_a_file.text), 0, 200);
    assert_int_equal(n_warnings, 1);

    reused_after_restart(RECURRENT, on_disk(*state), 0, 200);
    struct listing listing = list(*state);
    chmod(listing.model_dirs[0].path, 0777);
    listing_free(&listing);
    assert_int_equal(reused_after_restart(RECURRENT, on_disk(*state), 0, 210), 0);
    assert_int_equal(n_warnings, 1);
}

/* A limit on the size of files makes writes fail half way, as a full disk does. */
static void a_disk_that_refuses_writes_gives_one_warning_and_is_still_read(void **state) {
    reused_after_restart(RECURRENT, on_disk(*state), 0, 200);
    size_t before = bytes_in(*state);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    struct rig *r = open_on(RECURRENT | ASIDE, on_disk(*state));
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, usual.rlim_max});
    int reused[] = {reused_by(r, r->text, 300, 0), reused_by(r, r->text, 400, 0)};
    rig_free(r);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_true(reused[0] == 200 && reused[1] == 300);
    assert_int_equal(n_warnings, 1);
    assert_int_equal(bytes_in(*state), before);
}

static void the_folder_stays_under_its_cap_and_keeps_the_long_conversation(void **state) {
    struct cache_options cache = on_disk(*state);
    cache.disk_bytes = (size_t)100 * BLOCK;
    reused_after_restart(RECURRENT, cache, 0, 4000);
    for (int i = 1; i < 40; i++) {
        reused_after_restart(RECURRENT, cache, i, 100);
        assert_true(bytes_in(*state) <= cache.disk_bytes);
    }
    assert_int_equal(reused_after_restart(RECURRENT, cache, 39, 110), 100);
    assert_int_equal(reused_after_restart(RECURRENT, cache, 0, 4010), 4000);
}

static void two_engines_share_a_folder_that_is_cleared_under_them(void **state) {
    struct rig *a = open_on(RECURRENT, on_disk(*state)), *b = open_on(RECURRENT, on_disk(*state));
    write_file(IN(*state, "notes.txt"), STR("not the cache's"));
    clear(*state);
    reused_by(a, a->text, 500, 0);
    while (engine_write_back(a->engine)) continue;
    assert_int_equal(reused_by(b, b->text, 510, 0), 500);
    rig_free(a);
    rig_free(b);
    assert_true(n_warnings == 0 && file_exists(IN(*state, "notes.txt")));
}

static atomic_bool writes_may_go_on;

/* Gives up after some seconds, so that a failure is no hang. */
static bool save_page_when_allowed(struct backend *b, int page, void *kv, struct error *err) {
    for (int i = 0; i < 5000 && !writes_may_go_on; i++) usleep(1000);
    return fake_page_save(b, page, kv, err);
}

static void allow_writes_once_finished(void *answer) {
    assert_int_equal(((struct answer *)answer)->last.finish, FINISH_LENGTH);
    writes_may_go_on = true;
}

/* The first request's writes hold two of the three snapshots, and the second request needs two. */
static void a_reply_can_be_sent_before_its_end_waits_for_the_disk(void **state) {
    struct answer second;
    struct cache_options cache = on_disk(*state);
    cache.snapshots = 3;
    cache.before_waiting = (struct wait_notice){allow_writes_once_finished, &second};
    struct rig *r = open_on(RECURRENT | ASIDE, cache);
    struct backend_calls calls = *r->fake->base.calls;
    calls.page_save = save_page_when_allowed;
    r->fake->base.calls = &calls;
    reused_by(r, r->text, 1000, 0);
    add(r, greedy_request(r->text + 1, 500, 4, &second));
    run_until_idle(r->engine);
    bool noticed = writes_may_go_on;
    rig_free(r);
    assert_true(noticed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(a_restart_loses_nothing),
        scratch_test(the_host_keeps_what_the_device_has_evicted),
        scratch_test(a_page_is_stored_once),
        scratch_test(another_model_or_format_misses),
        scratch_test(a_damaged_file_is_a_miss_and_is_written_again),
        scratch_test(a_file_that_cannot_be_opened_just_now_is_kept),
        cmocka_unit_test(no_room_for_a_snapshot_is_one_warning),
        scratch_test(a_folder_that_cannot_be_made_or_is_not_private_is_not_used),
        scratch_test(a_disk_that_refuses_writes_gives_one_warning_and_is_still_read),
        scratch_test(the_folder_stays_under_its_cap_and_keeps_the_long_conversation),
        scratch_test(two_engines_share_a_folder_that_is_cleared_under_them),
        scratch_test(a_reply_can_be_sent_before_its_end_waits_for_the_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
