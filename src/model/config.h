/* A config.json, checked. Keys and defaults are those of transformers. A setting that would change the mathematics in
 * a way that the ops cannot express is refused by name, and every size is bounded, so no width overflows an int. */
#pragma once

#include "base/json.h"

enum { CONFIG_MAX_FILE = 4 << 20, CONFIG_MAX_LAYERS = 256, CONFIG_MAX_HEAD_DIM = 512 };

enum architecture { ARCH_QWEN3_5, ARCH_LLAMA, ARCH_QWEN2, ARCH_QWEN3 };

struct config {
    json *root;
    const json *text; /* the language model's settings: root's "text_config", or root itself */
    enum architecture architecture;
    const char *name; /* of the architecture; a literal */

    int vocabulary, hidden, mlp_width, layers, context;
    float epsilon;
    bool tied; /* the head is the embedding */

    int heads, kv_heads, head_dim, rope_pairs;
    float frequencies[CONFIG_MAX_HEAD_DIM / 2]; /* [rope_pairs] */

    bool recurrent[CONFIG_MAX_LAYERS]; /* by layer: DeltaNet stands in for attention */
    int key_heads, value_heads, key_dim, value_dim;
};

/* Free the config whether or not it loaded. */
bool config_load(struct config *c, const char *path, struct error *err);
void config_free(struct config *c);
