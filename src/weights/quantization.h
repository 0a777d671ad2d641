/* What a config.json says about quantization. It serves to refuse a model before its download and to size one that is
 * not on disk; each matrix is read by what its own tensors show (formats.h). */
#pragma once

#include "base/json.h"

#define QUANTIZATION_REMEDY "use the 16-bit model, or an MLX, NVFP4, FP8 or GGUF build"

/* Gives the bits of most matrices, or 0 if nothing is quantized. Refuses, by name, a method that cannot be read. */
bool quantization_read(const json *config, int *bits, struct error *err);
