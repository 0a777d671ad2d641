#include "backend/check/recipe.h"

#include <math.h>

#include "base/random.h"

#define OUTLIER 0x1p18f
#define BLOCK_RMS 0.6f /* roughly, of what a block adds to the stream */

struct builder {
    struct recipe recipe;
    struct program program;
    int stream;
    int blocks;   /* added to it so far */
    float anchor; /* 0, or the size of its channel 0, which then dwarfs the rest */
    uint64_t draws;
};

/* Uniform, with mean 0 and deviation 1. */
static float draw(struct builder *b) {
    return (2 * random_uniform(1, b->draws++) - 1) * sqrtf(3);
}

static float *vector(struct builder *b, int n, float mean, float deviation) {
    float *values = program_allocate(&b->program, n, sizeof *values);
    for (int i = 0; i < n; i++) values[i] = mean + deviation * draw(b);
    return values;
}

static float *norm(struct builder *b, int n, float gain) {
    return vector(b, n, 0.96f * gain, 0.28f * gain); /* the rms is `gain` */
}

/* An anchor takes over the rms, which the weights make up for. */
static const float *stream_norm(struct builder *b, float gain) {
    int n = b->recipe.hidden;
    if (b->anchor == 0) return norm(b, n, gain);
    float size = b->blocks ? sqrtf((float)(n * b->blocks)) * BLOCK_RMS : 1; /* of the other channels together */
    float *weights = norm(b, n, gain * b->anchor / size);
    weights[0] = gain / sqrtf((float)n);
    return weights;
}

/* At an odd address, as in a file. */
static void *unaligned(struct builder *b, size_t bytes) {
    return (char *)program_allocate(&b->program, bytes + 1, 1) + 1;
}

static void put(enum dtype type, void *halves, size_t index, float value) {
    uint16_t half = dtype_narrow(type, value);
    memcpy((char *)halves + 2 * index, &half, 2);
}

/* Unlike those of random matrices, these biases do not follow from the scales. */
static void store_codes(struct builder *b, struct matrix *m) {
    size_t n = (size_t)m->rows * m->cols, bytes = n * m->stored.bits / 8, groups = n / m->stored.group;
    m->at = (struct plain_rows){unaligned(b, bytes), unaligned(b, 2 * groups), unaligned(b, 2 * groups)};
    for (size_t i = 0; i < bytes; i++) ((uint8_t *)m->at.data)[i] = (uint8_t)random_bits(m->seed, i);
    for (size_t i = 0; i < groups; i++) {
        float edge = draw(b) * sqrtf(3.0f / (float)m->cols);
        put(m->stored.floats, m->at.scales, i, -2 * edge / (float)((1 << m->stored.bits) - 1));
        put(m->stored.floats, m->at.biases, i, edge * (1 + 0.2f * draw(b)));
    }
}

/* Whole groups are loud, since a shared scale cannot hold an outlier and its small neighbors too. */
static float gain_at(int channel, float loud) {
    return channel % 128 < 64 ? loud : 1;
}

static void store_floats(struct builder *b, struct matrix *m, float loud_rows, float loud_cols) {
    m->at.data = unaligned(b, 2 * (size_t)m->rows * m->cols);
    for (int row = 0; row < m->rows; row++)
        for (int col = 0; col < m->cols; col++)
            put(m->stored.floats, m->at.data, (size_t)row * m->cols + col,
                draw(b) / sqrtf((float)m->cols) * gain_at(row, loud_rows) * gain_at(col, loud_cols));
}

/* Keeps the size of what it multiplies, but for the gains of its loud rows and columns, which need stored floats. */
static struct matrix *loud_matrix(struct builder *b, int rows, int cols, float loud_rows, float loud_cols) {
    struct matrix *m = program_allocate(&b->program, 1, sizeof *m);
    enum weights weights = b->recipe.weights;
    *m = (struct matrix){.rows = rows,
                         .cols = cols,
                         .layout = b->recipe.layout,
                         .source = weights == WEIGHTS_RANDOM ? MATRIX_RANDOM : MATRIX_MEMORY,
                         .stored = weights == WEIGHTS_STORED_AS_BF16 ? layout_default(16) : b->recipe.layout,
                         .seed = random_bits(2, b->draws++)};
    if (weights == WEIGHTS_RANDOM) return m;
    if (m->stored.group) store_codes(b, m);
    else store_floats(b, m, loud_rows, loud_cols);
    return m;
}

static struct matrix *matrix(struct builder *b, int rows) {
    return loud_matrix(b, rows, b->recipe.hidden, 1, 1);
}

static float loudness(const struct builder *b, enum outliers where) {
    return b->recipe.outliers == where ? OUTLIER : 1;
}

static int add_linear(struct builder *b, const char *name, struct linear_op linear) {
    while (linear.n_parts < LINEAR_MAX_PARTS && linear.parts[linear.n_parts]) linear.n_parts++;
    return program_add(&b->program, (struct op){.kind = OP_LINEAR, .name = name, .linear = linear});
}

/* Multiplies the stream by `n` matrices: in one linear, or with those from `split` on in a second. */
static void project(struct builder *b, float gain, const struct matrix *const *parts, int n, int split,
                    struct view *views) {
    const float *weights = stream_norm(b, gain);
    for (int first = 0, end = b->recipe.split ? split : n; first < n; first = end, end = n) {
        struct linear_op linear = {.in = b->stream, .norm = weights, .residual = NO_VALUE};
        int rows = 0;
        for (int i = first; i < end; rows += parts[i++]->rows) {
            linear.parts[i - first] = parts[i];
            views[i] = (struct view){b->program.n_ops, rows};
        }
        if (b->recipe.bias) linear.bias = vector(b, rows, 0, 0.5f);
        add_linear(b, "project", linear);
    }
}

static void add_to_stream(struct builder *b, int feature, float loud) {
    struct matrix *m = loud_matrix(b, b->recipe.hidden, b->program.values[feature].width, 1, 1 / loud);
    b->stream = add_linear(b, "output", (struct linear_op){.in = feature, .parts = {m}, .residual = b->stream});
    b->blocks++;
}

static void add_feed_forward(struct builder *b) {
    float loud = loudness(b, OUTLIERS_FEATURES);
    struct linear_op linear = {.in = b->stream, .norm = stream_norm(b, 1), .residual = NO_VALUE, .swiglu = true};
    linear.parts[0] = matrix(b, b->recipe.features);
    linear.parts[1] = loud_matrix(b, b->recipe.features, b->recipe.hidden, loud, 1);
    add_to_stream(b, add_linear(b, "swiglu", linear), loud);
}

static void add_attention(struct builder *b) {
    const struct recipe *r = &b->recipe;
    struct attention_op op = {.heads = r->attention.heads,
                              .kv_heads = r->attention.kv_heads,
                              .head_dim = r->attention.head_dim,
                              .gated = r->attention.gated,
                              .rope_pairs = r->attention.rope_pairs};
    float gain = sqrtf(SCORE_DEVIATION), loud = loudness(b, OUTLIERS_V);
    if (r->attention.norms) {
        op.q_norm = norm(b, op.head_dim, gain);
        op.k_norm = norm(b, op.head_dim, gain);
    }
    float *frequencies = program_allocate(&b->program, op.rope_pairs, sizeof *frequencies);
    for (int i = 0; i < op.rope_pairs; i++) frequencies[i] = powf(1e4f, -(float)i / (float)op.rope_pairs);
    op.frequencies = frequencies;

    const struct matrix *parts[3];
    struct view views[3];
    parts[0] = matrix(b, op.heads * op.head_dim << op.gated);
    parts[1] = matrix(b, op.kv_heads * op.head_dim);
    parts[2] = loud_matrix(b, op.kv_heads * op.head_dim, r->hidden, loud, 1);
    project(b, gain, parts, 3, 2, views);
    op.q = views[0], op.k = views[1], op.v = views[2];
    int mixed = program_add(&b->program, (struct op){.kind = OP_ATTENTION, .name = "attention", .attention = op});
    add_to_stream(b, mixed, loud);
}

/* Slow heads remember hundreds of rows. Fast ones overflow an exp() of the summed decay, or of softplus's argument. */
static void set_decay(struct builder *b, struct deltanet_op *op) {
    static const float rates[][3] = {
        [DECAY_MIXED] = {-0.02f, -0.3f, -2}, [DECAY_SLOW] = {-0.001f, -0.004f, -1e-5f}, [DECAY_FAST] = {-16, -4, -60}};
    float *decay = program_allocate(&b->program, op->value_heads, sizeof *decay);
    float *dt_bias = vector(b, op->value_heads, 0, 1);
    for (int head = 0; head < op->value_heads; head++) decay[head] = rates[b->recipe.deltanet.decay][head % 3];
    if (b->recipe.deltanet.decay == DECAY_FAST) dt_bias[0] = 100;
    op->decay = decay;
    op->dt_bias = dt_bias;
}

static void add_deltanet(struct builder *b) {
    const struct recipe *r = &b->recipe;
    struct deltanet_op op = {.key_heads = r->deltanet.key_heads,
                             .value_heads = r->deltanet.value_heads,
                             .key_dim = r->deltanet.key_dim,
                             .value_dim = r->deltanet.value_dim};
    op.conv = vector(b, deltanet_channels(&op) * CONV_TAPS, 0, 0.5f);
    op.norm = norm(b, op.value_dim, 1.5f);
    set_decay(b, &op);

    const int rows[] = {deltanet_channels(&op), op.value_heads * op.value_dim, op.value_heads, op.value_heads};
    const struct matrix *parts[4];
    struct view views[4];
    for (int i = 0; i < 4; i++) parts[i] = matrix(b, rows[i]);
    project(b, 1, parts, 4, 2, views);
    op.qkv = views[0], op.z = views[1], op.b = views[2], op.a = views[3];
    add_to_stream(b, program_add(&b->program, (struct op){.kind = OP_DELTANET, .name = "deltanet", .deltanet = op}), 1);
}

/* A mixer's output is nearly zero in some rows, as where q is at right angles to k, and the last norm would magnify
 * their rounding errors without bound. So a program of mixers has an anchor too, which makes that norm a constant. */
static float anchor_of(const struct recipe *r) {
    if (r->outliers == OUTLIERS_STREAM) return OUTLIER;
    return strpbrk(r->blocks, "AD") && !strchr(r->blocks, 'F') ? 64 : 0;
}

static const struct matrix *anchored_table(struct builder *b, int rows) {
    struct matrix *m = program_allocate(&b->program, 1, sizeof *m);
    *m = (struct matrix){rows, b->recipe.hidden, layout_default(16), MATRIX_MEMORY, .stored = layout_default(16)};
    store_floats(b, m, 1, 1);
    for (int row = 0; row < rows; row++)
        put(DTYPE_BF16, m->at.data, (size_t)row * m->cols, row % 2 ? b->anchor : -b->anchor);
    return m;
}

static void add_embed(struct builder *b) {
    int rows = b->recipe.vocabulary + b->recipe.padding;
    const struct matrix *table = b->anchor != 0 ? anchored_table(b, rows) : matrix(b, rows);
    b->stream = program_add(&b->program, (struct op){.kind = OP_EMBED, .name = "embed", .embed = {table}});
}

static void add_select(struct builder *b) {
    b->stream = program_add(&b->program, (struct op){.kind = OP_SELECT, .name = "select", .select = {b->stream}});
}

static const float *head_bias(struct builder *b) {
    const struct recipe *r = &b->recipe;
    float *bias = vector(b, r->vocabulary + r->padding, 0, 1);
    for (int i = 0; r->ties && i < r->vocabulary; i++) bias[i] = i % 97 ? rintf(2 * (bias[i] + draw(b))) / 2 : NAN;
    for (int i = 0; i < r->padding; i++) bias[r->vocabulary + i] = 100;
    return bias;
}

static void add_head(struct builder *b) {
    const struct recipe *r = &b->recipe;
    const int odd_rows[LINEAR_MAX_PARTS - 1] = {37, 1, 19};
    struct linear_op head = {.in = b->stream, .norm = stream_norm(b, r->ties ? 0 : 1), .residual = NO_VALUE};
    int rows = r->vocabulary + r->padding, part = 0;
    for (; r->parts && part < COUNT(odd_rows); rows -= odd_rows[part++]) head.parts[part] = matrix(b, odd_rows[part]);
    head.parts[part] = r->tied ? b->program.ops[0].embed.table : matrix(b, rows);
    if (r->bias || r->padding || r->ties) head.bias = head_bias(b);
    struct sample_op sample = {add_linear(b, "head", head), r->vocabulary};
    program_add(&b->program, (struct op){.kind = OP_SAMPLE, .name = "sample", .sample = sample});
}

static struct recipe with_defaults(struct recipe r) {
    if (!r.hidden) r.hidden = 128;
    if (!r.features) r.features = 128;
    if (!r.vocabulary) r.vocabulary = 131;
    if (r.epsilon == 0) r.epsilon = 1e-5f;
    if (!r.layout.bits) r.layout = layout_default(16);
    if (r.outliers) r.weights = WEIGHTS_STORED_AS_BF16;
    return r;
}

struct program recipe_build(const struct recipe *recipe) {
    struct builder b = {.recipe = with_defaults(*recipe), .anchor = anchor_of(recipe)};
    b.program.epsilon = b.recipe.epsilon;
    add_embed(&b);
    for (const char *block = recipe->blocks; *block; block++) {
        if (*block == 'A') add_attention(&b);
        else if (*block == 'D') add_deltanet(&b);
        else if (*block == 'F') add_feed_forward(&b);
        else add_select(&b);
    }
    if (!b.program.values[b.stream].selected) add_select(&b);
    add_head(&b);
    program_finish(&b.program);
    return b.program;
}
