/* Loads a model: reads its config, opens its checkpoint, and has its architecture build the trunk and any drafters. */
#include "model/model.h"

#include <stdlib.h>

#include "base/file.h"
#include "model/builder.h"
#include "model/generation.h"
#include "model/vision_tower.h"
#include "weights/package.h"
#include "weights/quantization.h"

static const struct {
    void (*trunk)(struct builder *b), (*drafter)(struct builder *b);
} architectures[] = {[ARCH_QWEN3_5] = {build_qwen3_5, build_qwen3_5_drafter},
                     [ARCH_QWEN3_5_MOE] = {build_qwen3_5, build_qwen3_5_drafter},
                     [ARCH_QWEN4_EXP] = {build_qwen4_exp, build_qwen4_exp_drafter},
                     [ARCH_LLAMA] = {build_transformer},
                     [ARCH_QWEN2] = {build_transformer},
                     [ARCH_QWEN3] = {build_transformer},
                     [ARCH_QWEN3_MOE] = {build_transformer},
                     [ARCH_BERT] = {build_bert},
                     [ARCH_NOMIC_BERT] = {build_bert}};

/* Opens the checkpoint that --mtp names. It may hold an MTP head alone, so of a folder's config only what tells how the
 * head is stored counts, and a GGUF file need not describe a whole model. */
static bool open_separate_mtp(struct model *model, struct source *source, const char *path, struct error *err) {
    if (!package_is(path)) return fail(err, "%s is neither a folder nor a GGUF file", path);
    bool folder = file_is_folder(path);
    char *file = folder ? package_need(path, "config.json", err) : NULL;
    json *config = file ? json_load_capped(file, CONFIG_MAX_FILE, err) : NULL;
    if (config || !folder) model->mtp_checkpoint = checkpoint_open_head(path, config, err);
    if (model->mtp_checkpoint) source_use_mtp_from(source, model->mtp_checkpoint, config);
    if (config) model->settings = digest_after(model->settings, json_text(config), strlen(json_text(config)));
    json_object_put(config);
    free(file);
    return model->mtp_checkpoint;
}

/* Sets model->mtp to the file that holds an MTP head, if any. Configs announce a head whether or not its tensors were
 * kept, so only the tensors can tell. */
static bool find_mtp(struct model *model, struct source *source, const struct config *c, const char *from,
                     struct error *err) {
    if (!architectures[c->architecture].drafter)
        return !*from || fail(err, "--mtp: a %s model has no place for an MTP head; leave the flag out", c->name);
    if (*from && !model->checkpoint)
        return fail(err, "--mtp: random weights have a head of their own; leave the flag out");
    if (*from && !open_separate_mtp(model, source, from, err)) return fail_in(err, "--mtp");
    const char *file = model->checkpoint ? source_has(source, "mtp.pre_fc_norm_hidden.weight") : "random weights";
    if (file) model->mtp = format("%s", file);
    return true;
}

/* A drafter of floats is quantized about as much as its trunk is, which cannot change the text. */
static void quantize_like_trunk(struct builder *b) {
    double bits = 8.0 * (double)program_weight_bytes(b->program) / (double)b->parameters;
    if (!b->source.quant.group && bits < 12) b->source.quant = layout_default(bits < 6 ? 4 : 8);
}

static bool add_mtp(const struct model *model, struct builder *b) {
    architectures[b->config->architecture].drafter(b);
    if (!b->failed) return true;
    if (!model->mtp_checkpoint)
        return fail_in(b->err, "the MTP head does not fit the model (--draft ngram does without it)");
    char *remedy = strrchr(b->err->text, ';'); /* which takes the head's files for damaged */
    if (remedy) *remedy = 0;
    return fail(b->err, "--mtp: the MTP head does not fit the model: %s; " CHECKPOINT_HEAD_REMEDY, b->err->text);
}

static bool add_dflash(struct model *model, struct builder *b, const struct model_options *options) {
    const char *folder = options->drafter;
    const struct config *own = &b->dflash->layers;
    if (b->n_tokens < TOP_K_CANDIDATES) return fail(b->err, "the model has fewer than %d tokens", TOP_K_CANDIDATES);
    if (!options->random_weights && !options->random_drafter) {
        if (!file_is_folder(folder)) return fail(b->err, "%s is not a folder; give the one with its weights", folder);
        model->drafter_checkpoint = checkpoint_open_drafter(folder, own->root, b->err);
        if (!model->drafter_checkpoint) return false;
    }
    model->settings = digest_after(model->settings, &b->dflash->digest, sizeof b->dflash->digest);
    b->config = own;
    b->frequencies = NULL;
    b->source = source_of_drafter(model->drafter_checkpoint, b->source.quant);
    build_dflash(b);
    return !b->failed && source_check_all_used(&b->source, b->err);
}

static bool build_program(struct model *model, const struct config *c, const struct dflash_config *dflash,
                          const char *path, const struct model_options *options, struct error *err) {
    model->program = (struct program){.epsilon = c->epsilon, .encoder = c->encoder, .hc_streams = c->hc_streams};
    struct builder b = {.program = &model->program,
                        .config = c,
                        .source = source_of(model->checkpoint, c, options),
                        .err = err,
                        .dflash = dflash,
                        .aux_hidden = NO_VALUE,
                        .generates = model->task.kind == TASK_GENERATE,
                        .n_tokens = options->n_tokens ? MIN(options->n_tokens, c->vocabulary) : c->vocabulary};
    architectures[c->architecture].trunk(&b);
    if (model->task.kind == TASK_RERANK) model->classifier = build_classifier(&b, path);
    if (b.failed || !source_check_all_used(&b.source, err)) return false;
    model->parameters = b.parameters;
    tally_describe(&b.source.tally, model->weights, sizeof model->weights);
    if (!find_mtp(model, &b.source, c, options->mtp_from, err)) return false;
    quantize_like_trunk(&b);
    if (model->mtp && options->mtp && !add_mtp(model, &b)) return false;
    if (dflash && !add_dflash(model, &b, options)) return fail_in(err, "--drafter");
    program_finish(&model->program);
    return true;
}

static bool load_config(struct config *c, const char *path, bool alone, struct error *err) {
    if (!package_is(path)) {
        if (alone || !file_exists(path)) return config_load(c, path, err);
        return fail(err, "%s is neither a folder nor a GGUF file; give one, or --random-weights with a config", path);
    }
    char *inside = package_need(path, "config.json", err);
    bool ok = inside && config_load(c, inside, err);
    free(inside);
    return ok;
}

static bool load_drafter_config(struct dflash_config *d, const char *drafter, const struct config *target,
                                const char *path, struct error *err) {
    struct model_task task;
    return task_read(&task, target, path, err) && task_check(task.kind, TASK_GENERATE, path, err) &&
           dflash_config_load(d, drafter, target, err);
}

static struct digest digest_settings(const struct config *c, const struct model_options *o) {
    struct layout layout = o->random_layout;
    char *text = format("%d %d %d %d %d %d %d %s", o->quant_bits, o->random_weights, layout.bits, layout.group,
                        layout.floats, layout.coding, layout.superblock, json_text(c->root));
    struct digest digest = digest_of(text, strlen(text));
    free(text);
    return digest;
}

static bool load(struct model *model, const struct config *c, const char *path, const struct model_options *options,
                 struct error *err) {
    if (!task_read(&model->task, c, path, err)) return false;
    if (!options->any_task && !task_check(model->task.kind, TASK_GENERATE, path, err)) return false;
    model->architecture = c->name;
    model->vocabulary = c->vocabulary;
    model->context = model->task.max_tokens;
    model->settings = digest_settings(c, options);
    for (int i = 0; i < c->layers; i++) model->recurrent |= c->recurrent[i];
    generation_advise(model, c);
    if (!options->random_weights) {
        if (options->random_layout.bits)
            return fail(err, "this --quant is only for --random-weights; use q4 or q8, or `ridge quantize`");
        if (options->routing.forced) return fail(err, "--expert-reuse is only for --random-weights; leave it out");
        model->checkpoint = checkpoint_open(path, c->root, err);
        if (!model->checkpoint || !generation_read(model, c, path, err)) return false;
        if (*options->manifest && !generation_read_modelfile(model, options->manifest, err)) return false;
    }
    vision_tower_find(&model->tower, path, c, model->checkpoint, &model->tower_error); /* text does not need it */
    struct dflash_config dflash = {0};
    bool ok = (!*options->drafter || load_drafter_config(&dflash, options->drafter, c, path, err) ||
               fail_in(err, "--drafter")) &&
              build_program(model, c, *options->drafter ? &dflash : NULL, path, options, err);
    model->program.routing = options->routing;
    config_free(&dflash.layers);
    return ok;
}

struct model *model_load(const char *path, const struct model_options *options, struct error *err) {
    struct model *model = allocate(1, sizeof *model);
    struct config config = {0};
    bool ok = load_config(&config, path, options->random_weights, err) && load(model, &config, path, options, err);
    config_free(&config);
    if (ok) return model;
    model_free(model);
    return NULL;
}

void model_free(struct model *model) {
    if (!model) return;
    program_free(&model->program);
    vision_tower_free(model->tower);
    checkpoint_close(model->checkpoint);
    checkpoint_close(model->mtp_checkpoint);
    checkpoint_close(model->drafter_checkpoint);
    free(model->mtp);
    free(model);
}

bool model_check_config(const char *folder, struct error *err) {
    struct config config = {0};
    bool ok = load_config(&config, folder, false, err) && task_read(&(struct model_task){0}, &config, folder, err) &&
              (quantization_read(config.root, &(int){0}, err) || fail_in(err, "%s/config.json", folder));
    config_free(&config);
    return ok;
}

bool model_check_drafter(const char *path, const char *drafter, struct error *err) {
    struct config config = {0};
    struct dflash_config dflash = {0};
    bool ok = load_config(&config, path, true, err) && load_drafter_config(&dflash, drafter, &config, path, err);
    config_free(&dflash.layers);
    config_free(&config);
    return ok;
}

bool model_read_task(const char *path, struct model_task *out, struct error *err) {
    struct config config = {0};
    bool ok = load_config(&config, path, true, err) && task_read(out, &config, path, err);
    config_free(&config);
    return ok;
}

bool model_read_vision(const char *path, bool random_weights, struct vision_settings *out, struct error *err) {
    struct config config = {0};
    struct vision_tower *tower = NULL;
    bool ok = load_config(&config, path, random_weights, err);
    struct checkpoint *checkpoint = ok && !random_weights ? checkpoint_open(path, config.root, err) : NULL;
    ok = ok && (checkpoint || random_weights) && vision_tower_find(&tower, path, &config, checkpoint, err);
    *out = tower ? tower->settings : (struct vision_settings){0};
    vision_tower_free(tower);
    checkpoint_close(checkpoint);
    config_free(&config);
    return ok;
}
