#include "weights/hub.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "weights/hub/pull.h"
#include "weights/hub/snapshot.h"
#include "weights/ollama.h"

static bool is_offline(void) {
    const char *value = cache_variable("HF_HUB_OFFLINE"), *const yes[] = {"1", "on", "yes", "true"};
    for (int i = 0; value && i < COUNT(yes); i++)
        if (strcasecmp(value, yes[i]) == 0) return true;
    return false;
}

static enum pull_result try_pull(struct repo *repo, bool newest, const struct hub_options *options, struct error *err) {
    if (is_offline()) {
        error_set(err, "HF_HUB_OFFLINE is set, so nothing can be downloaded");
        return PULL_UNANSWERED;
    }
#ifdef RIDGE_CURL
    return pull_snapshot(repo, newest, options, err);
#else
    error_set(err, "this build cannot download; install libcurl and libcrypto, and build with -DRIDGE_CURL=ON");
    return PULL_UNANSWERED;
#endif
}

static bool make_ready(struct repo *repo, const struct hub_options *options, struct error *err) {
    enum snapshot_state state = snapshot_state(repo, options->need);
    if (state == SNAPSHOT_WHOLE && !options->refresh) return true;

    /* A snapshot that already runs keeps its commit: new weights come only when they are asked for. */
    enum pull_result result = try_pull(repo, options->refresh || state == SNAPSHOT_PARTIAL, options, err);
    if (result == PULL_UNANSWERED && state != SNAPSHOT_PARTIAL) {
        if (options->warning) *options->warning = *err;
        return true;
    }
    if (result != PULL_UNANSWERED) return result == PULL_DONE || fail_in(err, "%s", repo->id);
    return fail_in(err, "%s is %s", repo->id,
                   file_exists(repo->folder.text) ? "only partly cached" : "neither a local path nor cached");
}

char *hub_resolve(const char *model, const struct hub_options *options, struct error *err) {
    if (file_exists(model)) return format("%s", model);
    if (str_starts(str_of(model), STR(OLLAMA_PREFIX))) return ollama_resolve(model + strlen(OLLAMA_PREFIX), err);
    if (!cache_is_id(model)) {
        error_set(err, "\"%s\" is neither an existing path nor a hub id such as Qwen/Qwen3.5-4B", model);
        return NULL;
    }
    struct repo repo;
    repo_open(&repo, model);
    return make_ready(&repo, options, err) ? format("%s", repo_snapshot(&repo).text) : NULL;
}

static int64_t bytes_of_blobs(const struct repo *repo) {
    DIR *blobs = opendir(repo_blob(repo, "").text);
    if (!blobs) return 0;
    int64_t bytes = 0;
    for (const struct dirent *entry; (entry = readdir(blobs));) {
        int64_t size = entry->d_name[0] == '.' ? 0 : path_size(repo_blob(repo, entry->d_name).text);
        bytes += MAX(size, 0);
    }
    closedir(blobs);
    return bytes;
}

/* Turns "models--OWNER--NAME" into "OWNER/NAME". */
static bool id_of_folder(const char *name, struct path *id) {
    const struct str prefix = STR("models--");
    if (!str_starts(str_of(name), prefix)) return false;
    const char *owner = name + prefix.n, *end = strstr(owner, "--");
    if (!end) return false;
    *id = path_of("%.*s/%s", (int)(end - owner), owner, end + 2);
    return cache_is_id(id->text);
}

bool hub_list(void (*visit)(void *context, const struct hub_model *model), void *context, struct error *err) {
    struct path root = cache_root(), id;
    struct dirent **entries;
    int n = scandir(root.text, &entries, NULL, alphasort);
    if (n < 0) return errno == ENOENT || fail(err, "%s: %s", root.text, strerror(errno));
    for (int i = 0; i < n; i++) {
        if (id_of_folder(entries[i]->d_name, &id)) {
            struct repo repo;
            repo_open(&repo, id.text);
            struct path folder = repo_snapshot(&repo);
            visit(context, &(struct hub_model){.id = id.text,
                                               .folder = *repo.commit ? folder.text : NULL,
                                               .bytes = bytes_of_blobs(&repo),
                                               .has_config = snapshot_state(&repo, HUB_SETTINGS) != SNAPSHOT_PARTIAL,
                                               .complete = snapshot_state(&repo, HUB_WEIGHTS) != SNAPSHOT_PARTIAL});
        }
        free(entries[i]);
    }
    free(entries);
    return true;
}
