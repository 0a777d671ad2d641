/* The tensors in a model's folder, by name: those of the files that model.safetensors.index.json lists or, with no
 * index, of model*.safetensors. What it hands out points into the mapped files and lives until checkpoint_close(). */
#pragma once

#include "weights/safetensors.h"

/* `config` is the folder's config.json, for its quantization settings. The checkpoint keeps a reference to it. */
struct checkpoint *checkpoint_open(const char *folder, json *config, struct error *err);
void checkpoint_close(struct checkpoint *c); /* accepts NULL */

const struct tensor *checkpoint_find(const struct checkpoint *c, const char *name); /* or NULL */

/* These two take what the config implies, and fail if the files hold anything else. */
const struct tensor *checkpoint_take_floats(struct checkpoint *c, const char *name, struct shape shape,
                                            struct error *err);

/* MODULE.weight as floats, or as codes with MODULE.scales and MODULE.biases; set to run as stored. */
bool checkpoint_take_matrix(struct checkpoint *c, const char *module, int rows, int cols, struct matrix *out,
                            struct error *err);

/* Walks the tensors that were never taken, in order of name. Start with *at = 0; NULL ends it. */
const struct tensor *checkpoint_next_left(const struct checkpoint *c, int *at);
