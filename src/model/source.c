#include "model/source.h"

#include <math.h>
#include <stdlib.h>

#include "backend/program.h"
#include "base/random.h"

/* The last is also the one that errors name when none fits. */
static const struct {
    const char *trunk, *head;
    bool mlx;
} namings[] = {
    {"model.language_model.", "", false},               /* with a vision tower beside it */
    {"language_model.model.", "language_model.", true}, /* Qwen3.5 converted by MLX */
    {"model.", "", false},
};

static const struct tensor *find_in_trunk(const struct source *s, const char *name) {
    char *whole = format("%s%s", s->trunk, name);
    const struct tensor *t = checkpoint_find(s->checkpoint, whole);
    free(whole);
    return t;
}

/* MLX's converter turns the convolutions and shifts the norms together, so the one reveals the other whatever the
 * tensors have been renamed to. Only a model with no convolution is judged by its names. */
static void inspect_convolution(struct source *s, const struct config *c) {
    int layer = 0;
    while (layer < c->layers && !c->recurrent[layer]) layer++;
    char *name = format("layers.%d.linear_attn.conv1d.weight", layer);
    const struct tensor *conv = find_in_trunk(s, name);
    if (conv) s->from_mlx = conv->shape.sizes[2] == 1;
    free(name);
}

struct source source_of(struct checkpoint *checkpoint, const struct config *c, const struct model_options *options) {
    struct layout quant = layout_default(options->quant_bits ? options->quant_bits : checkpoint ? 16 : 4);
    if (!checkpoint) return (struct source){.quant = options->random_layout.bits ? options->random_layout : quant};
    struct source s;
    for (int i = 0; i < COUNT(namings); i++) {
        s = (struct source){checkpoint, quant, namings[i].trunk, namings[i].head, namings[i].mlx, 0};
        if (find_in_trunk(&s, "embed_tokens.weight")) break;
    }
    inspect_convolution(&s, c);
    return s;
}

static bool can_quantize(const struct source *s, int cols) {
    return s->quant.group && cols % s->quant.group == 0;
}

static uint64_t next_seed(struct source *s) {
    return random_bits(0, s->seeds++);
}

bool source_matrix(struct source *s, const char *module, int rows, int cols, struct matrix *out, struct error *err) {
    if (!s->checkpoint) {
        struct layout layout = can_quantize(s, cols) ? s->quant : layout_default(16);
        *out = (struct matrix){rows, cols, layout, MATRIX_RANDOM, .stored = layout, .seed = next_seed(s)};
        tally_add(&s->tally, out);
        return true;
    }
    char *whole = format("%s%s", strcmp(module, "lm_head") == 0 ? s->head : s->trunk, module);
    bool ok = checkpoint_take_matrix(s->checkpoint, whole, rows, cols, out, err);
    free(whole);
    if (ok && !out->stored.group && can_quantize(s, cols)) out->layout = s->quant;
    if (ok) tally_add(&s->tally, out);
    return ok;
}

/* Values that keep activations and states at their usual size. */
static float random_element(enum vector_kind kind, uint64_t seed, int i) {
    switch (kind) {
    case VECTOR_BIAS: return 0;
    case VECTOR_DECAY: return -0.1f;
    case VECTOR_CONVOLUTION: return random_uniform(seed, (uint64_t)i) - 0.5f;
    default: return 1;
    }
}

static float stored_element(const struct source *s, enum vector_kind kind, const struct tensor *t, int i) {
    float value = dtype_read((enum dtype)t->type, t->data, (size_t)i);
    if (kind == VECTOR_CENTERED_NORM && !s->from_mlx) return 1 + value;
    return kind == VECTOR_DECAY ? -expf(value) : value;
}

static struct shape stored_shape(const struct source *s, enum vector_kind kind, int n) {
    if (kind != VECTOR_CONVOLUTION) return (struct shape){1, {n}};
    int channels = n / CONV_TAPS;
    return s->from_mlx ? (struct shape){3, {channels, CONV_TAPS, 1}} : (struct shape){3, {channels, 1, CONV_TAPS}};
}

bool source_vector(struct source *s, enum vector_kind kind, const char *name, int n, float *out, struct error *err) {
    if (!s->checkpoint) {
        uint64_t seed = next_seed(s);
        for (int i = 0; i < n; i++) out[i] = random_element(kind, seed, i);
        return true;
    }
    char *whole = format("%s%s", s->trunk, name);
    const struct tensor *t = checkpoint_take_floats(s->checkpoint, whole, stored_shape(s, kind, n), err);
    free(whole);
    for (int i = 0; t && i < n; i++) out[i] = stored_element(s, kind, t, i);
    return t;
}

/* Old Llama checkpoints saved RoPE's frequencies, which transformers ignores too. */
static bool is_layer_weight(const struct source *s, const char *name) {
    return str_starts(str_of(name), str_of(s->trunk)) && str_starts(str_of(name + strlen(s->trunk)), STR("layers.")) &&
           !str_ends(str_of(name), STR(".rotary_emb.inv_freq"));
}

bool source_check_all_used(const struct source *s, struct error *err) {
    int at = 0;
    for (const struct tensor *t; s->checkpoint && (t = checkpoint_next_left(s->checkpoint, &at));)
        if (is_layer_weight(s, t->name))
            return fail(err, "%s: config.json has no place for tensor %.200s; use the one that came with these weights",
                        t->path, t->name);
    return true;
}
