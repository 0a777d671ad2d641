#include "bench/artifact.h"

#include <dirent.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json_put.h"
#include "base/random.h"
#include "text/utf8.h"
#include "weights/hub/cache.h"

enum { SAMPLES = 64, SAMPLE_BYTES = 4096 };

static struct str last_component(struct str path) {
    size_t begin = path.n;
    while (begin && path.p[begin - 1] != '/') begin--;
    return str_slice(path, begin, path.n);
}

json *text_without_paths(const char *text) {
    static const char *const breaks = " \"'`(=";
    const char *home = cache_variable("HOME");
    struct buf out = {.cap = SIZE_MAX};
    struct utf8_stream mender = {0};
    while (*text) {
        bool at_home = home && home[1] && str_starts(str_of(text), str_of(home));
        if (at_home) text += strlen(home);
        struct str word = {text, strcspn(text, breaks)};
        text += word.n;
        if (at_home && !word.n) word = STR("~");
        utf8_stream_add(&mender, *word.p == '/' ? last_component(word) : word, &out);
        if (*text) utf8_stream_add(&mender, (struct str){text++, 1}, &out);
    }
    utf8_stream_end(&mender, &out);
    json *string = json_object_new_string(buf_str(&out).p);
    buf_free(&out);
    return string;
}

/* A hub id as it is, and a path by its last component; but every model has a config.json, so that goes by its folder.
 */
static json *public_name(const char *name) {
    if (!file_exists(name)) return text_without_paths(name);
    struct path copy = path_of("%s", name), folder;
    struct str last = last_component(str_of(name));
    if (!file_is_folder(name) && !str_equal(last, STR("config.json"))) return text_without_paths(last.p);
    if (!realpath(file_is_folder(name) ? name : dirname(copy.text), folder.text)) return NULL;
    const char *home = cache_variable("HOME");
    return text_without_paths(home && !strcmp(folder.text, home) ? "~" : last_component(str_of(folder.text)).p);
}

static uint64_t digest_file(uint64_t digest, const char *path) {
    struct str bytes;
    struct error ignored;
    if (!file_map(path, &bytes, &ignored)) return digest;
    digest = random_bits(digest, bytes.n);
    size_t stride = MAX(bytes.n / SAMPLES, SAMPLE_BYTES);
    for (size_t begin = 0; begin < bytes.n; begin += stride)
        for (size_t i = begin; i < MIN(begin + SAMPLE_BYTES, bytes.n); i++)
            digest = random_bits(digest, (uint8_t)bytes.p[i]);
    file_unmap(bytes);
    return digest;
}

static int is_model_file(const struct dirent *entry) {
    struct str name = str_of(entry->d_name);
    return str_ends(name, STR(".safetensors")) || str_ends(name, STR(".gguf")) || str_equal(name, STR("config.json"));
}

/* Of each file's size and of samples spread through it: enough to tell two checkpoints apart in a millisecond, where
 * hashing all of them would take longer than the benchmark. */
static uint64_t digest_of(const char *path) {
    struct dirent **entries;
    int n = scandir(path, &entries, is_model_file, alphasort);
    if (n < 0) return digest_file(0, path);
    uint64_t digest = 0;
    for (int i = 0; i < n; i++) {
        digest = digest_file(digest, path_of("%s/%s", path, entries[i]->d_name).text);
        free(entries[i]);
    }
    free(entries);
    return digest;
}

/* The hub's cache keeps a commit's files in snapshots/COMMIT. */
static json *revision_of(const char *path) {
    const char *snapshots = strstr(path, "/snapshots/"), *commit = snapshots ? strchr(snapshots + 1, '/') + 1 : "";
    return cache_is_digest((struct str){commit, strcspn(commit, "/")}, SHA1_DIGITS)
               ? json_object_new_string_len(commit, SHA1_DIGITS)
               : NULL;
}

void artifact_describe(json *about, const char *name, const char *path) {
    char digest[24];
    snprintf(digest, sizeof digest, "%016" PRIx64, digest_of(path));
    put(about, "model", public_name(name));
    put(about, "revision", revision_of(path));
    put_name(about, "digest", digest);
}
