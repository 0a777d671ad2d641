/* ridge info: a model's shape and size, and what each device could hold of it. It loads and downloads no weights. */
#include <stdlib.h>

#include "base/file.h"
#include "base/platform.h"
#include "cli/load.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "weights/quantization.h"

struct search {
    const char *id;
    bool found;
};

static void match_complete(void *context, const struct hub_model *model) {
    struct search *search = context;
    search->found |= model->complete && !strcmp(model->id, search->id);
}

static bool weights_on_disk(const char *name, const char *path) {
    if (!file_is_folder(path)) return !str_ends(str_of(path), STR(".json"));
    if (file_exists(name)) return true;
    struct search search = {.id = name};
    return hub_list(match_complete, &search, &(struct error){0}) && search.found;
}

/* Sets the options such that random weights take the width which the config describes. */
static bool stand_in(const char *path, struct model_options *options, struct error *err) {
    char *file = file_is_folder(path) ? format("%s/config.json", path) : format("%s", path);
    json *config = json_load(file, err);
    int bits = 0;
    bool ok = config && (quantization_read(config, &bits, err) || fail_in(err, "%s", file));
    if (bits || !options->quant_bits) options->quant_bits = bits ? ROUND_UP(bits, 4) : 16;
    options->random_weights = true;
    json_object_put(config);
    free(file);
    return ok;
}

static struct model *load_shape(const char *name, const char *path, struct model_options *options, struct error *err) {
    bool ok = options->random_weights || weights_on_disk(name, path) || stand_in(path, options, err);
    return ok ? model_load(path, options, err) : NULL;
}

struct shape {
    int attention_layers, deltanet_layers;
    const struct attention_op *attention; /* one of each, or NULL */
    const struct deltanet_op *deltanet;
};

static struct shape shape_of(const struct program *p) {
    struct shape shape = {0};
    for (const struct op *op = p->ops; op < p->ops + p->n_ops; op++) {
        shape.attention_layers += op->kind == OP_ATTENTION;
        shape.deltanet_layers += op->kind == OP_DELTANET;
        if (op->kind == OP_ATTENTION) shape.attention = &op->attention;
        if (op->kind == OP_DELTANET) shape.deltanet = &op->deltanet;
    }
    return shape;
}

static void put_model(json *info, const struct model *model) {
    struct shape shape = shape_of(&model->program);
    put_text(info, "architecture", str_of(model->architecture));
    put_int(info, "parameters", model->parameters);
    put_int(info, "layers", shape.attention_layers + shape.deltanet_layers);
    put_int(info, "hidden_size", model->program.values[0].width);
    put_int(info, "vocabulary", model->vocabulary);
    put_int(info, "context", model->context);
    if (shape.attention) {
        json *attention = put(info, "attention", json_object_new_object());
        put_int(attention, "layers", shape.attention_layers);
        put_int(attention, "heads", shape.attention->heads);
        put_int(attention, "kv_heads", shape.attention->kv_heads);
        put_int(attention, "head_dim", shape.attention->head_dim);
    }
    if (shape.deltanet) {
        json *deltanet = put(info, "deltanet", json_object_new_object());
        put_int(deltanet, "layers", shape.deltanet_layers);
        put_int(deltanet, "key_heads", shape.deltanet->key_heads);
        put_int(deltanet, "value_heads", shape.deltanet->value_heads);
        put_int(deltanet, "key_dim", shape.deltanet->key_dim);
        put_int(deltanet, "value_dim", shape.deltanet->value_dim);
    }
    put_text(info, "weights", str_of(model->weights));
    put_int(info, "weight_bytes", (int64_t)program_weight_bytes(&model->program));
    put_int(info, "weight_bytes_per_token", (int64_t)program_bytes_per_token(&model->program));
}

/* How one sequence would fit. */
static bool add_device(json *devices, const char *name, const struct model *model, const struct runner_options *options,
                       struct error *err) {
    struct backend *backend = backend_open(name, options->threads, err);
    if (!backend) return false;
    struct engine_options engine = runner_engine_options(options, model);
    struct limits limits;
    struct error why;
    bool fits = engine_plan(backend, &model->program, &engine, &limits, &why);
    struct footprint size = backend->calls->footprint(backend, &model->program, &limits);

    json *device = json_object_new_object();
    put_text(device, "device", str_of(backend->name));
    put_text(device, "description", str_of(backend->description));
    put_int(device, "free_bytes", (int64_t)backend->calls->free_memory(backend));
    put_int(device, "kv_bytes_per_token", (int64_t)(size.page / PAGE_TOKENS));
    put_int(device, "state_bytes", (int64_t)size.state);
    put_int(device, "scratch_bytes", (int64_t)size.scratch);
    put_bool(device, "fits", fits);
    put_int(device, "context", fits ? limits.context : 0);
    if (!fits) put_text(device, "reason", str_of(why.text));
    json_object_array_add(devices, device);
    backend_close(backend);
    return true;
}

static bool add_devices(json *devices, const struct model *model, const struct runner_options *options,
                        struct error *err) {
    if (options->device && strcmp(options->device, "auto") != 0)
        return add_device(devices, options->device, model, options, err);
    const char *gpu = platform_gpu();
    for (int i = 0, found = gpu != NULL; found; i++) {
        char *name = format("%s:%d", gpu, i);
        found = add_device(devices, name, model, options, err);
        if (!found && !i) warn_user(err->text);
        free(name);
    }
    return add_device(devices, "cpu", model, options, err);
}

static long long number(const json *object, const char *key) {
    return json_object_get_int64(json_get(object, key));
}

static const char *text(const json *object, const char *key) {
    return json_str(json_get(object, key)).p;
}

static struct size_text size(const json *object, const char *key) {
    return size_text(number(object, key));
}

static void print_device(const json *d) {
    printf("\n%-14s %s; %s free\n", text(d, "device"), text(d, "description"), size(d, "free_bytes").text);
    printf("  takes        %s of KV a token, %s of state a sequence, %s of scratch\n",
           size(d, "kv_bytes_per_token").text, size(d, "state_bytes").text, size(d, "scratch_bytes").text);
    if (number(d, "fits")) printf("  fits         with a context of %lld tokens\n", number(d, "context"));
    else printf("  does not fit %s\n", text(d, "reason"));
}

static void print_info(const json *info) {
    const json *a = json_get(info, "attention"), *d = json_get(info, "deltanet"), *devices = json_get(info, "devices");
    printf("model          %s%s\n", text(info, "model"), number(info, "config_only") ? " (from its config alone)" : "");
    printf("architecture   %s, %.1f million parameters\n", text(info, "architecture"),
           (double)number(info, "parameters") / 1e6);
    printf("shape          %lld layers of width %lld, vocabulary %lld, context %lld\n", number(info, "layers"),
           number(info, "hidden_size"), number(info, "vocabulary"), number(info, "context"));
    if (a)
        printf("attention      %lld layers, %lld query and %lld KV heads of %lld\n", number(a, "layers"),
               number(a, "heads"), number(a, "kv_heads"), number(a, "head_dim"));
    if (d)
        printf("DeltaNet       %lld layers, %lld key heads of %lld and %lld value heads of %lld\n", number(d, "layers"),
               number(d, "key_heads"), number(d, "key_dim"), number(d, "value_heads"), number(d, "value_dim"));
    printf("weights        %s; %s, of which a token reads %s\n", text(info, "weights"), size(info, "weight_bytes").text,
           size(info, "weight_bytes_per_token").text);
    for (int i = 0; i < json_count(devices); i++) print_device(json_at(devices, i));
}

bool command_info(struct call *call, struct error *err) {
    struct runner_options load = {0};
    bool as_json = false;
    const struct option options[] = {
        {"--json", NULL, "print one JSON object", option_flag, &as_json},
        LOAD_OPTIONS(load),
        MEMORY_OPTION(load),
    };
    options_parse(call, options, COUNT(options));
    char *path = resolve_with_progress(call->args[0], (struct hub_options){.need = HUB_SETTINGS}, err);
    struct model *model = path ? load_shape(call->args[0], path, &load.model, err) : NULL;
    struct model_options as_run = runner_model_options(&load); /* the fit counts the MTP head, and the shape does not */
    struct model *whole = model ? model_load(path, &as_run, err) : NULL;
    free(path);
    if (!whole) {
        model_free(model);
        return false;
    }

    json *info = json_object_new_object();
    put_text(info, "model", str_of(call->args[0]));
    put_bool(info, "config_only", load.model.random_weights);
    put_model(info, model);
    bool ok = add_devices(put(info, "devices", json_object_new_array()), whole, &load, err);
    if (ok && as_json) output_json(json_object_get(info));
    else if (ok) print_info(info);
    json_object_put(info);
    model_free(whole);
    model_free(model);
    return ok;
}
