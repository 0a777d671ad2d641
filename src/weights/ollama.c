#include "weights/ollama.h"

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
    int slashes = 0;
    for (size_t at = strlen(path); at-- > 0;) {
        slashes += path[at] == '/';
        if (slashes == MANIFEST_DEPTH && (!at || path[at - 1] == '/'))
            return str_starts(str_of(path + at), STR("manifests/")) ? path + at : NULL;
    }
    return NULL;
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
    if (!gguf || file_exists(gguf)) return gguf ? gguf : format("%s", manifest.text);
    error_set(err, "%s is missing; fetch \"%s\" again with `ollama pull`", gguf, name);
    free(gguf);
    return NULL;
}

static int64_t bytes_of_layers(const char *manifest, bool *whole) {
    json *layers = load_layers(manifest, &(struct error){0});
    int64_t bytes = 0;
    for (int i = 0; i < json_count(layers); i++) {
        char *path = blob_path(manifest, json_at(layers, i));
        int64_t size = path_size(path);
        bytes += MAX(size, 0);
        *whole &= size >= 0;
        free(path);
    }
    json_object_put(layers);
    return bytes;
}

struct walk {
    ollama_lister *visit;
    void *context;
};

static void visit_manifest(void *context, const char *path) {
    const struct walk *walk = context;
    if (!ollama_is_manifest(path)) return;
    const char *name = root_end(path) + strlen("manifests/"), *tag = strrchr(name, '/');
    if (str_starts(str_of(name), STR(HOST NAMESPACE))) name += strlen(HOST NAMESPACE);
    else if (str_starts(str_of(name), STR(HOST))) name += strlen(HOST);
    char *id = format(OLLAMA_PREFIX "%.*s:%s", (int)(tag - name), name, tag + 1);
    char *model = ollama_resolve(id + strlen(OLLAMA_PREFIX), &(struct error){0});
    bool whole = model;
    int64_t bytes = model ? bytes_of_layers(path, &whole) : 0;
    walk->visit(walk->context, id, model, bytes, whole);
    free(model);
    free(id);
}

void ollama_list(ollama_lister *visit, void *context) {
    path_walk(path_of("%s/manifests", store_root().text).text, MANIFEST_DEPTH, visit_manifest,
              &(struct walk){visit, context});
}
