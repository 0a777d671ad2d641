#include "weights/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/file.h"
#include "weights/affine.h"

#define WRONG_CONFIG "use the config.json that came with these weights"

enum { MAX_INDEX = 32 << 20, MAX_SHARDS = 1024 };

struct entry {
    const struct tensor *tensor;
    bool taken;
};

struct checkpoint {
    char *folder;
    json *config;
    struct safetensors *shards;
    struct entry *entries; /* of all shards, sorted by name */
    int n_shards, n_entries, shards_room, entries_room;
};

static bool has_shard(const struct checkpoint *c, const char *path) {
    for (int i = c->n_shards - 1; i >= 0; i--)
        if (!strcmp(c->shards[i].path, path)) return true;
    return false;
}

static bool open_shard(struct checkpoint *c, const char *path, struct error *err) {
    if (c->n_shards == MAX_SHARDS) return fail(err, "%s: more than %d shards", c->folder, MAX_SHARDS);
    RESERVE(c->shards, c->shards_room, c->n_shards + 1);
    struct safetensors *shard = &c->shards[c->n_shards++];
    if (!safetensors_open(shard, path, err)) return false;
    RESERVE(c->entries, c->entries_room, c->n_entries + shard->n_tensors);
    for (int i = 0; i < shard->n_tensors; i++) c->entries[c->n_entries++] = (struct entry){&shard->tensors[i], false};
    return true;
}

static bool add_shard(struct checkpoint *c, const char *name, struct error *err) {
    char *path = format("%s/%s", c->folder, name);
    bool ok = has_shard(c, path) || open_shard(c, path, err);
    free(path);
    return ok;
}

/* By its name alone: in the Hugging Face cache every file is a link that leads out of the folder. */
static bool stays_inside(struct str name) {
    return str_ends(name, STR(".safetensors")) && strlen(name.p) == name.n && name.p[0] != '/' &&
           !str_starts(name, STR("../")) && !strstr(name.p, "/../");
}

static bool add_listed_shards(struct checkpoint *c, const char *path, json *map, struct error *err) {
    if (!json_object_is_type(map, json_type_object))
        return fail(err, "%s has no \"weight_map\" object; download it again", path);
    json_object_object_foreach(map, tensor, file) {
        if (!stays_inside(json_str(file)))
            return fail(err, "%s puts %.200s in %.200s, which is not a .safetensors file inside the model's folder",
                        path, tensor, json_text(file));
        if (!add_shard(c, json_str(file).p, err)) return false;
    }
    return true;
}

static bool read_index(struct checkpoint *c, const char *path, struct error *err) {
    json *index = json_load_capped(path, MAX_INDEX, err);
    bool ok = index && add_listed_shards(c, path, json_get(index, "weight_map"), err);
    json_object_put(index);
    return ok;
}

static bool scan_folder(struct checkpoint *c, struct error *err) {
    DIR *folder = opendir(c->folder);
    if (!folder) return fail(err, "%s: %s", c->folder, strerror(errno));
    bool ok = true;
    for (const struct dirent *file; ok && (file = readdir(folder));)
        if (fnmatch("model*.safetensors", file->d_name, 0) == 0) ok = add_shard(c, file->d_name, err);
    closedir(folder);
    return ok;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const struct entry *)a)->tensor->name, ((const struct entry *)b)->tensor->name);
}

static bool sort_entries(struct checkpoint *c, struct error *err) {
    if (!c->n_entries)
        return fail(err, "%s has no weights in model*.safetensors; download them (.bin and .gguf are not supported)",
                    c->folder);
    qsort(c->entries, c->n_entries, sizeof *c->entries, by_name);
    for (const struct entry *e = c->entries + 1; e < c->entries + c->n_entries; e++)
        if (by_name(e - 1, e) == 0)
            return fail(err, "tensor %.200s is in both %s and %s; remove the file that does not belong",
                        e->tensor->name, e[-1].tensor->path, e->tensor->path);
    return true;
}

struct checkpoint *checkpoint_open(const char *folder, json *config, struct error *err) {
    struct checkpoint *c = allocate(1, sizeof *c);
    c->folder = format("%s", folder);
    c->config = json_object_get(config);
    char *index = format("%s/model.safetensors.index.json", folder);
    bool ok = (affine_check_config(config, err) || fail_in(err, "%s/config.json", folder)) &&
              (file_exists(index) ? read_index(c, index, err) : scan_folder(c, err)) && sort_entries(c, err);
    free(index);
    if (ok) return c;
    checkpoint_close(c);
    return NULL;
}

void checkpoint_close(struct checkpoint *c) {
    if (!c) return;
    for (int i = 0; i < c->n_shards; i++) safetensors_close(&c->shards[i]);
    free(c->entries);
    free(c->shards);
    json_object_put(c->config);
    free(c->folder);
    free(c);
}

static struct entry *find(const struct checkpoint *c, const char *name, const char *suffix) {
    char *whole = format("%s%s", name, suffix);
    struct entry key = {.tensor = &(struct tensor){.name = whole}};
    struct entry *found = bsearch(&key, c->entries, c->n_entries, sizeof key, by_name);
    free(whole);
    return found;
}

const struct tensor *checkpoint_find(const struct checkpoint *c, const char *name) {
    const struct entry *found = find(c, name, "");
    return found ? found->tensor : NULL;
}

const struct tensor *checkpoint_next_left(const struct checkpoint *c, int *at) {
    while (*at < c->n_entries && c->entries[*at].taken) ++*at;
    return *at < c->n_entries ? c->entries[(*at)++].tensor : NULL;
}

static void describe(struct buf *text, struct shape shape) {
    buf_add_byte(text, '[');
    for (int i = 0; i < shape.rank; i++) buf_printf(text, "%s%" PRId64, i ? ", " : "", shape.sizes[i]);
    buf_add_byte(text, ']');
}

static bool check_shape(const struct tensor *t, struct shape shape, struct error *err) {
    if (t->shape.rank == shape.rank && !memcmp(t->shape.sizes, shape.sizes, shape.rank * sizeof *shape.sizes))
        return true;
    struct buf text = {.cap = sizeof err->text};
    describe(&text, t->shape);
    buf_add(&text, STR(", but config.json implies "));
    describe(&text, shape);
    error_set(err, "%s: tensor %s has shape %s; " WRONG_CONFIG, t->path, t->name, text.p);
    buf_free(&text);
    return false;
}

static bool check_type(const struct tensor *t, bool codes, struct error *err) {
    if (codes ? t->type == TENSOR_U32 : t->type <= TENSOR_F32) return true;
    return fail(err, "%s: tensor %s is %.20s, not %s; use the 16-bit model or an MLX 4bit or 8bit build", t->path,
                t->name, t->type_name, codes ? "U32" : "BF16, F16 or F32");
}

static const struct tensor *take(struct checkpoint *c, const char *name, const char *suffix, bool codes,
                                 struct shape shape, struct error *err) {
    struct entry *found = find(c, name, suffix);
    if (!found) {
        error_set(err, "%s has no tensor %s%s; download any missing shard, and " WRONG_CONFIG, c->folder, name, suffix);
        return NULL;
    }
    found->taken = true;
    return check_type(found->tensor, codes, err) && check_shape(found->tensor, shape, err) ? found->tensor : NULL;
}

const struct tensor *checkpoint_take_floats(struct checkpoint *c, const char *name, struct shape shape,
                                            struct error *err) {
    return take(c, name, "", false, shape, err);
}

static bool take_plain(struct checkpoint *c, const char *module, struct matrix *m, struct error *err) {
    const struct tensor *weight = take(c, module, ".weight", false, (struct shape){2, {m->rows, m->cols}}, err);
    if (!weight) return false;
    m->stored = (struct layout){weight->type == TENSOR_F32 ? 32 : 16, 0, (enum dtype)weight->type};
    m->at.data = (void *)weight->data;
    return true;
}

/* Given the columns, the shapes determine the bits and the group, so matching them proves the config's settings. */
static bool take_affine(struct checkpoint *c, const char *module, struct matrix *m, struct error *err) {
    struct affine affine;
    if (!affine_of_module(c->config, module, &affine, err))
        return fail_in(err, "%s/config.json: %s", c->folder, module);
    if (!affine.bits || m->cols % affine.group)
        return fail(err,
                    "%s: %s has scales, but \"quantization\" gives no group that fits its %d columns; " WRONG_CONFIG,
                    c->folder, module, m->cols);
    struct shape words = {2, {m->rows, m->cols * affine.bits / 32}}, groups = {2, {m->rows, m->cols / affine.group}};
    const struct tensor *codes = take(c, module, ".weight", true, words, err);
    const struct tensor *scales = codes ? take(c, module, ".scales", false, groups, err) : NULL;
    const struct tensor *biases = scales ? take(c, module, ".biases", false, groups, err) : NULL;
    if (!biases) return fail_in(err, "reading %d-bit codes in groups of %d", affine.bits, affine.group);
    if (biases->type != scales->type)
        return fail(err, "%s: tensor %s is %s but its scales are %s; convert the model again", biases->path,
                    biases->name, biases->type_name, scales->type_name);
    m->stored = (struct layout){affine.bits, affine.group, (enum dtype)scales->type};
    m->at = (struct plain_rows){(void *)codes->data, (void *)scales->data, (void *)biases->data};
    return true;
}

bool checkpoint_take_matrix(struct checkpoint *c, const char *module, int rows, int cols, struct matrix *out,
                            struct error *err) {
    *out = (struct matrix){.rows = rows, .cols = cols, .source = MATRIX_FILE};
    if (!(find(c, module, ".scales") ? take_affine : take_plain)(c, module, out, err)) return false;
    out->layout = layout_for(out->stored);
    return true;
}
