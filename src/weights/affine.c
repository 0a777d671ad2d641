#include "weights/affine.h"

#define REMEDY "use the 16-bit model, with --quant q4 or q8 if it must be smaller, or an MLX 4bit or 8bit build"

/* MLX writes both keys, and other tools only the second. */
static const json *settings_of(const json *config) {
    const json *settings = json_get(config, "quantization");
    return settings ? settings : json_get(config, "quantization_config");
}

static bool read_settings(const json *settings, struct affine *out, struct error *err) {
    const char *mode = "affine";
    *out = (struct affine){4, 64}; /* MLX's defaults */
    if (!json_read_string(settings, "mode", &mode, err) || !json_read_int(settings, "bits", 1, 32, &out->bits, err) ||
        !json_read_int(settings, "group_size", 1, 1 << 20, &out->group, err))
        return false;
    if (strcmp(mode, "affine") != 0) return fail(err, "quantization mode \"%.60s\" is not supported; " REMEDY, mode);
    if (out->bits != 4 && out->bits != 8) return fail(err, "%d-bit quantization is not supported; " REMEDY, out->bits);
    if (out->group != 32 && out->group != 64 && out->group != 128)
        return fail(err, "\"group_size\" %d is not supported, only 32, 64 and 128; " REMEDY, out->group);
    return true;
}

bool affine_check_config(const json *config, struct error *err) {
    const json *settings = settings_of(config), *method = json_get(settings, "quant_method");
    if (!settings) return true;
    if (method || !json_get(settings, "bits"))
        return fail(err, "quantization %.200s is not supported; " REMEDY, json_text(method ? method : settings));
    struct affine model;
    return read_settings(settings, &model, err);
}

bool affine_of_module(const json *config, const char *module, struct affine *out, struct error *err) {
    const json *model = settings_of(config), *own = json_get(model, module); /* settings, or true or false */
    if (json_object_is_type(own, json_type_object)) return read_settings(own, out, err);
    *out = (struct affine){0};
    return !model || (own && !json_object_get_boolean(own)) || read_settings(model, out, err);
}
