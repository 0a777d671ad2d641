/* What a config.json says about quantization. Only MLX's affine mode runs, at 4 or 8 bits. */
#pragma once

#include "base/json.h"

struct affine {
    int bits, group; /* both 0 where nothing is quantized */
};

/* Refuses, by name, a config whose method, mode or width is any other. */
bool affine_check_config(const json *config, struct error *err);

/* The settings of one module, such as "model.layers.0.mlp.up_proj": its own, or else the model's. */
bool affine_of_module(const json *config, const char *module, struct affine *out, struct error *err);
