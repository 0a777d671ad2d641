/* The encoders under test, and the batches of whole texts or images that they run. */
#include <math.h>

#include "backend/check/random_weights.h"
#include "backend/check/workloads.h"

enum { MAX_TEXT = 520, GRID_SIDE = 7 };

struct encoder_builder {
    const struct test_model *model;
    struct program program;
    struct random_weights random;
};

static int add(struct encoder_builder *b, struct op op) {
    return program_add(&b->program, op);
}

static int add_layer_norm(struct encoder_builder *b, int x) {
    struct layer_norm_op op = {x, random_weights_norm(&b->random, b->model->hidden, 1)};
    op.bias = random_weights_vector(&b->random, b->model->hidden, 0, 0.2f);
    return add(b, (struct op){OP_LAYER_NORM, "layer_norm", .layer_norm = op});
}

/* Gives `op` its parts, each of `rows` outputs. The bias has a mean, which a later LayerNorm must remove. */
static int add_linear(struct encoder_builder *b, struct linear_op op, int n_parts, int rows, float gain) {
    int cols = b->program.values[op.in].width;
    for (; op.n_parts < n_parts; op.n_parts++)
        op.parts[op.n_parts] = random_weights_stored(&b->random, rows, cols, b->model->layout, gain);
    if (b->model->bias && !op.swiglu) op.bias = random_weights_vector(&b->random, n_parts * rows, 0.2f, 0.3f);
    return add(b, (struct op){OP_LINEAR, "linear", .linear = op});
}

static int add_attention(struct encoder_builder *b, int x) {
    const struct test_model *m = b->model;
    int width = m->attention.heads * m->attention.head_dim, pairs = m->attention.rope_pairs;
    int qkv = add_linear(b, (struct linear_op){x, .residual = NO_VALUE}, 3, width, sqrtf(SCORE_DEVIATION));
    float *frequencies = program_allocate(&b->program, pairs, sizeof *frequencies);
    for (int i = 0; i < pairs; i++) frequencies[i] = powf(1e3f, -(float)i / (float)pairs);
    struct attention_op op = {.q = {qkv, 0},
                              .k = {qkv, width},
                              .v = {qkv, 2 * width},
                              .heads = m->attention.heads,
                              .kv_heads = m->attention.heads,
                              .head_dim = m->attention.head_dim,
                              .axial_rope = m->encoder.patch_side,
                              .rope_pairs = pairs,
                              .frequencies = frequencies,
                              .mrope_pairs = {pairs / 3, pairs / 4}};
    return add(b, (struct op){OP_ENCODER_ATTENTION, "attention", .attention = op});
}

static int add_block(struct encoder_builder *b, int x, char block) {
    const struct test_model *m = b->model;
    int in = m->encoder.pre_norm ? add_layer_norm(b, x) : x;
    struct linear_op up = {in, .residual = NO_VALUE, .swiglu = !m->encoder.gelu, .gelu = m->encoder.gelu};
    int features = block == 'A' ? add_attention(b, in) : add_linear(b, up, 1 + up.swiglu, m->features, 1);
    x = add_linear(b, (struct linear_op){features, .residual = x}, 1, m->hidden, 1);
    return m->encoder.pre_norm ? x : add_layer_norm(b, x);
}

static void build_tower(struct encoder_builder *b) {
    const struct test_model *m = b->model;
    struct embed_op grid = {
        random_weights_stored(&b->random, GRID_SIDE * GRID_SIDE, m->hidden, m->layout, sqrtf((float)m->hidden)),
        .grid_side = GRID_SIDE};
    int x = add(b, (struct op){OP_EMBED, "positions", .embed = grid});
    struct patches_op patches = {m->encoder.patch_side, {0.4f, 0.5f, 0.6f}, {0.35f, 0.3f, 0.25f}};
    int pixels = add(b, (struct op){OP_PATCHES, "patches", .patches = patches});
    x = add_linear(b, (struct linear_op){pixels, .residual = x}, 1, m->hidden, 1);
    program_begin_stage(&b->program, STAGE_LAYERS);
    for (const char *block = m->blocks; *block; block++) x = add_block(b, x, *block);
    x = add_layer_norm(b, x);
    program_begin_stage(&b->program, STAGE_FINAL_NORM);
    x = add(b, (struct op){OP_SELECT, "merge", .select = {x, TOWER_MERGES}});
    add_linear(b, (struct linear_op){x, .residual = NO_VALUE}, 1, m->features, 1);
}

static void build_text_encoder(struct encoder_builder *b) {
    const struct test_model *m = b->model;
    struct embed_op embed = {random_weights_matrix(&b->random, m->vocabulary, m->hidden, m->layout)};
    struct layout floats = {16, 0, DTYPE_F16};
    if (!m->attention.rope_pairs) embed.positions = random_weights_matrix(&b->random, MAX_TEXT, m->hidden, floats);
    if (!m->encoder.pre_norm) embed.types = random_weights_matrix(&b->random, 2, m->hidden, floats);
    int x = add_layer_norm(b, add(b, (struct op){OP_EMBED, "embed", .embed = embed}));
    program_begin_stage(&b->program, STAGE_LAYERS);
    for (const char *block = m->blocks; *block; block++) x = add_block(b, x, *block);
    program_begin_stage(&b->program, STAGE_FINAL_NORM);
    x = add(b, (struct op){OP_SELECT, "select", .select = {x}});
    if (m->encoder.pre_norm) add_layer_norm(b, x);
}

struct program test_encoder_build(const struct test_model *m) {
    struct encoder_builder b = {m, {.epsilon = m->epsilon, .encoder = true}};
    b.random = (struct random_weights){&b.program, m->weights, 0};
    (m->encoder.patch_side ? build_tower : build_text_encoder)(&b);
    program_finish(&b.program);
    return b.program;
}

/* Lengths on either side of the sizes of tiles. */
static const int lengths[] = {1, 33, 2, 97, 16, 64, 7, 129, 65};

static void run_texts_alone(struct driver *d) {
    for (int i = 0; i < COUNT(lengths); i++) prompt_step(d, i, lengths[i]);
}

/* The second batch is queued behind the first, and finds the scratch dirty. */
static void run_texts_packed(struct driver *d) {
    for (int i = 0; i < COUNT(lengths); i++) {
        drive_prompt(d, i, lengths[i], lengths[i]);
        if (i == 5) drive_queue(d);
    }
}

static void run_long_texts(struct driver *d) {
    drive_prompt(d, 0, 257, 257);
    drive_prompt(d, 1, 5, 1);
    drive_prompt(d, 2, MAX_TEXT, MAX_TEXT);
}

/* Counts of tokens, for images that are square, wide, and one token high. The driver runs every other one in parts. */
static void run_images(struct driver *d) {
    static const int tokens[] = {1, 6, 35, 13, 9};
    for (int i = 0; i < COUNT(tokens); i++) {
        drive_prompt(d, i, tokens[i] * TOWER_MERGES, tokens[i]);
        drive_step(d);
    }
}

/* It has several blocks of queries, and enough tiles of keys to go round the ring of Hopper's kernel. */
static void run_large_image(struct driver *d) {
    drive_prompt(d, 0, MAX_TEXT, MAX_TEXT / TOWER_MERGES);
}

const struct workload large_image = {
    run_large_image, 1, {.slots = 1, .context = MAX_TEXT, .rows = MAX_TEXT, .out_rows = MAX_TEXT / TOWER_MERGES}, 0};
const struct workload whole_images = {run_images, 5, {.slots = 5, .context = 140, .rows = 140, .out_rows = 35}, 0};
const struct workload texts_alone = {run_texts_alone, 9, {.slots = 9, .context = 129, .rows = 129, .out_rows = 129}, 0};
const struct workload texts_packed = {
    run_texts_packed, 9, {.slots = 9, .context = 129, .rows = 213, .out_rows = 213}, 0};
const struct workload long_texts = {
    run_long_texts, 3, {.slots = 3, .context = MAX_TEXT, .rows = 782, .out_rows = 778}, 0};
