/* Embed, linear and select. A linear is two jobs: rows of input are normalized and quantized once, and then the threads
 * divide the outputs, never the columns, so that no sum depends on how many threads there are. */
#include "backend/cpu/cpu.h"

/* A task is a patch of the result: one bundle's outputs, for as many rows as keep their inputs in the second-level
 * cache. */
enum { PATCH_ROWS = 4 * WHOLE_TILES, ROWS_AHEAD = 8 };

void cpu_normalize(const struct cpu *c, float *out, const float *x, const float *weight, int n) {
    if (!weight) return (void)memcpy(out, x, sizeof *x * n);
    float factor = 1 / sqrtf(c->kernels->dot(x, x, n) / (float)n + c->program->epsilon);
    for (int i = 0; i < n; i++) out[i] = x[i] * factor * weight[i];
}

static size_t stored_bytes(const struct cpu *c, const struct matrix *const *parts, int n_parts) {
    struct panels shape = panels_shape(parts, n_parts, c->kernels->panel);
    return ROUND_UP(panels_bytes(&shape), CACHE_LINE);
}

static struct panels store(const struct cpu *c, const struct matrix *const *parts, int n_parts, char *at) {
    struct panels p = panels_shape(parts, n_parts, c->kernels->panel);
    p.data = at;
    if (!c->repacked) panels_fill(&p, parts, c->threads);
    return p;
}

static struct needs embed_needs(const struct cpu *c, const struct op *op) {
    return (struct needs){.weights = stored_bytes(c, &op->embed.table, 1)};
}

static void embed_load(const struct cpu *c, struct node *node) {
    node->panels[0] = store(c, &node->op->embed.table, 1, node->weights);
}

static void embed_rows(void *context, int first, int end, int thread) {
    const struct job *job = context;
    const struct cpu *c = job->cpu;
    for (int i = first; i < end; i++) {
        int token = cpu_tokens(c, c->rows[i].span->slot)[c->rows[i].position];
        panels_row(&job->node->panels[0], token, cpu_row(c, job->node->op->out, i));
    }
}

static void embed_run(struct job *job) {
    team_run(job->cpu->team, job->cpu->n_rows, embed_rows, job);
}

static void select_run(struct job *job) {
    const struct cpu *c = job->cpu;
    const struct op *op = job->node->op;
    size_t bytes = sizeof(float) * c->program->values[op->out].width;
    for (int i = 0; i < c->n_out; i++) memcpy(cpu_row(c, op->out, i), cpu_row(c, op->select.in, c->out_rows[i]), bytes);
}

static bool is_tied(const struct cpu *c, const struct op *op) {
    return op->out == program_tied_head(c->program);
}

/* A linear's input as its kernel takes it: floats, or else quantized. */
struct input {
    float *floats;
    size_t stride; /* a cache line more than a row, so that the rows of a tile fall in different cache sets */
    struct quantized quantized;
};

static struct input lay_out_input(const struct cpu *c, const struct op *op, struct arena *a) {
    const struct matrix *m = op->linear.parts[0];
    size_t rows = c->program->values[op->out].selected ? c->limits.out_rows : c->limits.rows;
    struct input in = {.stride = m->cols + CACHE_LINE / sizeof(float)};
    if (m->layout.group) {
        in.quantized.blocks = arena_take(a, rows * (m->cols / BLOCK), sizeof(struct block));
        in.quantized.outliers = arena_take(a, rows, sizeof(struct outliers));
    } else {
        in.floats = arena_take(a, rows * in.stride, sizeof(float));
    }
    return in;
}

static struct input input_from(const struct job *job, int row) {
    struct input in = lay_out_input(job->cpu, job->node->op, ARENA_AT(job->cpu->shared));
    if (in.floats) return (struct input){in.floats + row * in.stride, .stride = in.stride};
    in.quantized.blocks += (size_t)row * (job->node->panels->cols / BLOCK);
    in.quantized.outliers += row;
    return in;
}

static struct needs linear_needs(const struct cpu *c, const struct op *op) {
    const struct linear_op *l = &op->linear;
    size_t weights = l->swiglu ? 2 * stored_bytes(c, l->parts, 1) : stored_bytes(c, l->parts, l->n_parts);
    struct arena shared = {0}, own = {0};
    lay_out_input(c, op, &shared);
    arena_take(&own, MAX(l->parts[0]->cols, 2 * PATCH_ROWS * STREAMS * MAX_HEIGHT),
               sizeof(float)); /* a row, later a patch */
    return (struct needs){.weights = is_tied(c, op) ? 0 : weights, .shared = shared.used, .own = own.used};
}

static void linear_load(const struct cpu *c, struct node *node) {
    const struct linear_op *l = &node->op->linear;
    if (is_tied(c, node->op)) node->panels[0] = c->nodes[0].panels[0];
    else node->panels[0] = store(c, l->parts, l->swiglu ? 1 : l->n_parts, node->weights);
    if (l->swiglu) node->panels[1] = store(c, l->parts + 1, 1, node->weights + stored_bytes(c, l->parts, 1));
}

static int count_rows(const struct job *job) {
    return job->cpu->program->values[job->node->op->out].selected ? job->cpu->n_out : job->cpu->n_rows;
}

static void prepare_rows(void *context, int first, int end, int thread) {
    const struct job *job = context;
    const struct cpu *c = job->cpu;
    const struct linear_op *op = &job->node->op->linear;
    const struct matrix *m = op->parts[0];
    for (int row = first; row < end; row++) {
        struct input to = input_from(job, row);
        float *x = to.floats ? to.floats : (float *)cpu_own(c, thread);
        cpu_normalize(c, x, cpu_row(c, op->in, row), op->norm, m->cols);
        if (!to.floats) c->kernels->quantize(to.quantized, x, m->cols, m->layout.group);
    }
}

struct patch {
    int first_row, rows, bundle;
};

static void multiply(const struct job *job, const struct panels *p, struct patch patch, struct sums sums) {
    const struct kernels *k = job->cpu->kernels;
    struct input x = input_from(job, patch.first_row);
    struct bundle w = panels_bundle(p, patch.bundle);
    memset(sums.at, 0, sizeof(float) * patch.rows * sums.stride);
    if (p->layout.group) k->multiply_codes(p->layout, w, x.quantized, patch.rows, sums);
    else k->multiply_floats(p->layout.floats, w, x.floats, x.stride, patch.rows, sums);
}

static void add(float *out, const float *a, const float *b, int n) {
    for (int i = 0; i < n; i++) out[i] = a[i] + b[i];
}

static void compute_patch(const struct job *job, struct patch patch, float *sums) {
    const struct linear_op *op = &job->node->op->linear;
    const struct panels *p = job->node->panels;
    int width = STREAMS * p->height, at = patch.bundle * width, n = MIN(width, p->rows - at);
    float *out = cpu_row(job->cpu, job->node->op->out, patch.first_row) + at, *ups = sums + patch.rows * width;
    multiply(job, &p[0], patch, (struct sums){sums, width});
    if (op->swiglu) multiply(job, &p[1], patch, (struct sums){ups, width});
    for (int row = 0; row < patch.rows; row++, out += p->rows, sums += width, ups += width) {
        if (row + ROWS_AHEAD < patch.rows) cpu_prefetch(out + (size_t)ROWS_AHEAD * p->rows, n);
        if (op->swiglu) job->cpu->kernels->swiglu(out, ups, sums, n);
        else if (op->residual != NO_VALUE) add(out, sums, out, n); /* a sum has its residual's buffer */
        else if (op->bias) add(out, sums, op->bias + at, n);
        else memcpy(out, sums, sizeof *sums * n);
    }
}

/* Evens out the patches' heights. */
static int patch_rows(int rows) {
    return ROUND_UP(DIV_UP(rows, DIV_UP(rows, PATCH_ROWS)), WHOLE_TILES);
}

static void compute_patches(void *context, int first, int end, int thread) {
    const struct job *job = context;
    int rows = count_rows(job), height = patch_rows(rows), bundles = job->node->panels->bundles;
    for (int task = first; task < end; task++) {
        int row = task / bundles * height;
        compute_patch(job, (struct patch){row, MIN(height, rows - row), task % bundles},
                      (float *)cpu_own(job->cpu, thread));
    }
}

static void linear_run(struct job *job) {
    int rows = count_rows(job);
    team_run(job->cpu->team, rows, prepare_rows, job);
    team_run(job->cpu->team, DIV_UP(rows, patch_rows(rows)) * job->node->panels->bundles, compute_patches, job);
}

const struct op_calls cpu_embed = {embed_needs, embed_load, embed_run};
const struct op_calls cpu_linear = {linear_needs, linear_load, linear_run};
const struct op_calls cpu_select = {.run = select_run};
