/* Expected values that are stored as safetensors. */
#pragma once

#include "test.h"

#include "weights/safetensors.h"

static inline const struct tensor *tensor_named(const struct safetensors *file, const char *name) {
    for (int i = 0; i < file->n_tensors; i++)
        if (!strcmp(file->tensors[i].name, name)) return &file->tensors[i];
    fail_msg("%s has no tensor %s", file->path, name);
}

static inline float tensor_float(const struct tensor *t, size_t index) {
    return dtype_read((enum dtype)t->type, t->data, index);
}
