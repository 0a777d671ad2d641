#include "weights/ollama.h"

#include <glob.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "weights/hub/cache.h"

#define HOST "registry.ollama.ai/"
#define NAMESPACE "library/"
#define LAYER "application/vnd.ollama.image."

enum { MAX_MANIFEST = 16 << 20, MANIFEST_DEPTH = 4 };

/* On Linux, Ollama's installer keeps the store under a user of its own. */
static struct path store_root(void) {
    struct path own = path_in_variable("OLLAMA_MODELS", "~/.ollama/models");
    const char *shared = "/usr/share/ollama/.ollama/models";
    return cache_variable("OLLAMA_MODELS") || file_exists(own.text) || !file_exists(shared) ? own
                                                                                            : path_of("%s", shared);
}

/* Where "manifests/" starts in a manifest's path, or NULL. */
static const char *root_end(const char *path) {
    const char *at = path + strlen(path);
    for (int slashes = 0; at > path && (at[-1] != '/' || slashes++ < MANIFEST_DEPTH);) at--;
    int slashes = 0;
    for (const char *c = at; *c; c++) slashes += *c == '/';
    return slashes == MANIFEST_DEPTH && str_starts(str_of(at), STR("manifests/")) ? at : NULL;
}

bool ollama_is_manifest(const char *path) {
    return root_end(path) && !file_is_folder(path);
}

static bool check_layers(const char *path, const json *layers, struct error *err) {
    if (!json_count(layers)) return fail(err, "%s lists no \"layers\"; fetch it again with `ollama pull`", path);
    for (int i = 0; i < json_count(layers); i++) {
        const json *digest = json_get(json_at(layers, i), "digest");
        struct str text = json_str(digest), prefix = STR("sha256:");
        if (!str_starts(text, prefix) || !cache_is_digest(str_slice(text, prefix.n, text.n), SHA256_DIGITS))
            return fail(err, "%s: layer %d has the malformed \"digest\" %.100s; fetch it again with `ollama pull`",
                        path, i + 1, json_text(digest));
    }
    return true;
}

/* The caller releases them. */
static json *load_layers(const char *path, struct error *err) {
    json *manifest = json_load_capped(path, MAX_MANIFEST, err), *layers = json_get(manifest, "layers");
    layers = manifest && check_layers(path, layers, err) ? json_object_get(layers) : NULL;
    json_object_put(manifest);
    return layers;
}

static char *blob_path(const char *manifest, const json *layer) {
    return format("%.*sblobs/sha256-%s", (int)(root_end(manifest) - manifest), manifest,
                  json_str(json_get(layer, "digest")).p + strlen("sha256:"));
}

static bool find_layer(const char *manifest, const char *key, const char *value, char **out, struct error *err) {
    json *layers = load_layers(manifest, err);
    *out = NULL;
    for (int i = 0; !*out && i < json_count(layers); i++)
        if (json_equals(json_get(json_at(layers, i), key), value)) *out = blob_path(manifest, json_at(layers, i));
    json_object_put(layers);
    return layers;
}

bool ollama_find(const char *manifest, const char *name, char **out, struct error *err) {
    return find_layer(manifest, "name", name, out, err);
}

bool ollama_visit_weights(const char *manifest, ollama_visitor *visit, void *context, struct error *err) {
    json *layers = load_layers(manifest, err);
    bool ok = layers;
    for (int i = 0; ok && i < json_count(layers); i++) {
        if (!json_equals(json_get(json_at(layers, i), "mediaType"), LAYER "tensor")) continue;
        char *path = blob_path(manifest, json_at(layers, i));
        ok = visit(context, path, err) || fail_in(err, "%s", manifest);
        free(path);
    }
    json_object_put(layers);
    return ok;
}

char *ollama_resolve(const char *name, struct error *err) {
    const char *tag = strrchr(name, ':');
    int length = (int)(tag ? (size_t)(tag - name) : strlen(name)), slashes = 0;
    for (const char *c = name; *c; c++) slashes += *c == '/';
    struct path inside = path_of("manifests/%s%s%.*s/%s", slashes < 2 ? HOST : "", slashes < 1 ? NAMESPACE : "", length,
                                 name, tag ? tag + 1 : "latest");
    struct path root = store_root(), manifest = path_of("%s/%s", root.text, inside.text);
    if (!cache_is_file_name(str_of(inside.text)) || !ollama_is_manifest(manifest.text) || !file_exists(manifest.text)) {
        error_set(err, "%s has no model \"%s\"; fetch it with `ollama pull`, or set OLLAMA_MODELS", root.text, name);
        return NULL;
    }
    char *gguf;
    if (!find_layer(manifest.text, "mediaType", LAYER "model", &gguf, err)) return NULL;
    return gguf ? gguf : format("%s", manifest.text);
}

static int64_t bytes_of_layers(const char *manifest) {
    json *layers = load_layers(manifest, &(struct error){0});
    int64_t bytes = 0;
    for (int i = 0; i < json_count(layers); i++) {
        char *path = blob_path(manifest, json_at(layers, i));
        int64_t size = path_size(path);
        bytes += MAX(size, 0);
        free(path);
    }
    json_object_put(layers);
    return bytes;
}

void ollama_list(void (*visit)(void *context, const char *id, int64_t bytes), void *context) {
    glob_t found;
    if (glob(path_of("%s/manifests/*/*/*/*", store_root().text).text, 0, NULL, &found) != 0) return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        if (!ollama_is_manifest(found.gl_pathv[i])) continue;
        const char *name = root_end(found.gl_pathv[i]) + strlen("manifests/"), *tag = strrchr(name, '/');
        if (str_starts(str_of(name), STR(HOST NAMESPACE))) name += strlen(HOST NAMESPACE);
        else if (str_starts(str_of(name), STR(HOST))) name += strlen(HOST);
        visit(context, path_of(OLLAMA_PREFIX "%.*s:%s", (int)(tag - name), name, tag + 1).text,
              bytes_of_layers(found.gl_pathv[i]));
    }
    globfree(&found);
}
