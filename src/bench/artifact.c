#include "bench/artifact.h"

#include <libgen.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json_put.h"
#include "model/fingerprint.h"
#include "text/utf8.h"
#include "weights/hub/cache.h"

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

/* The hub's cache keeps a commit's files in snapshots/COMMIT. */
static json *revision_of(const char *path) {
    const char *snapshots = strstr(path, "/snapshots/"), *commit = snapshots ? strchr(snapshots + 1, '/') + 1 : "";
    return cache_is_digest((struct str){commit, strcspn(commit, "/")}, SHA1_DIGITS)
               ? json_object_new_string_len(commit, SHA1_DIGITS)
               : NULL;
}

bool artifact_describe(json *about, const char *name, const struct llm *llm, const char *notes, struct error *err) {
    struct digest digest;
    if (!model_files_digest(llm->runner->model, notes, &digest, err)) return false;
    put(about, "model", public_name(name));
    put(about, "revision", revision_of(llm->path));
    put_name(about, "digest", llm->options.model.random_weights ? NULL : digest_text(digest).text);
    return true;
}
