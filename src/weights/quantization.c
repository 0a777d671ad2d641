#include "weights/quantization.h"

static bool read_mlx(const json *settings, int *bits, struct error *err) {
    const char *mode = "affine";
    int group = 64;
    if (!json_read_string(settings, "mode", &mode, err) || !json_read_int(settings, "bits", 1, 32, bits, err) ||
        !json_read_int(settings, "group_size", 1, 1 << 20, &group, err))
        return false;
    if (!strcmp(mode, "mxfp4") || !strcmp(mode, "nvfp4") || !strcmp(mode, "mxfp8")) return true;
    if (strcmp(mode, "affine") != 0)
        return fail(err, "quantization mode \"%.60s\" is not supported; " QUANTIZATION_REMEDY, mode);
    if (*bits < 2 || *bits == 7 || *bits > 8)
        return fail(err, "%d-bit quantization is not supported; " QUANTIZATION_REMEDY, *bits);
    return group == 32 || group == 64 || group == 128 ||
           fail(err, "\"group_size\" %d is not supported, only 32, 64 and 128; " QUANTIZATION_REMEDY, group);
}

/* The kinds that a key of the settings may name. */
static const struct {
    const char *key, *value;
    int bits;
} kinds[] = {
    {"quant_method", "fp8", 8},
    {"quant_algo", "FP8", 8}, /* ModelOpt */
    {"quant_algo", "FP8_PER_CHANNEL_PER_TOKEN", 8},
    {"quant_algo", "MXFP8", 8},
    {"quant_algo", "NVFP4", 4},
    {"quant_algo", "W4A16_NVFP4", 4},
    {"quant_algo", "MIXED_PRECISION", 4},
    {"format", "float-quantized", 8}, /* compressed-tensors */
    {"format", "nvfp4-pack-quantized", 4},
    {"format", "mxfp4-pack-quantized", 4},
    {"format", "mixed-precision", 4},
};

bool quantization_read(const json *config, int *bits, struct error *err) {
    const json *settings = json_get(config, "quantization"); /* MLX writes both keys, and other tools only the second */
    if (!settings) settings = json_get(config, "quantization_config");
    *bits = 0;
    if (!settings) return true;
    const json *method = json_get(settings, "quant_method");
    if (!method && json_get(settings, "bits")) return read_mlx(settings, bits, err);
    for (int i = 0; i < COUNT(kinds); i++)
        if (json_equals(json_get(settings, kinds[i].key), kinds[i].value)) *bits = kinds[i].bits;
    const json *kind = json_get(settings, json_equals(method, "compressed-tensors") ? "format" : "quant_algo");
    return *bits || fail(err, "quantization %.200s is not supported; " QUANTIZATION_REMEDY,
                         json_text(kind     ? kind
                                   : method ? method
                                            : settings));
}
