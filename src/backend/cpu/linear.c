/* Embed, linear and select. A linear is two jobs: rows of input are normalized and quantized once, and then the threads
 * divide the outputs, never the columns, so that no sum depends on how many threads there are. */
#include "backend/cpu/cpu.h"

enum { ROW_RUN = 96 }; /* rows of input that pass a panel together */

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
    panels_fill(&p, parts, c->threads);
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

/* Rows of floats are a cache line longer than they need be, so that those of one tile fall in different cache sets. */
static size_t input_bytes(const struct matrix *m) {
    if (m->layout.group) return sizeof(struct block) * (m->cols / BLOCK);
    return sizeof(float) * m->cols + CACHE_LINE;
}

static struct needs linear_needs(const struct cpu *c, const struct op *op) {
    const struct linear_op *l = &op->linear;
    size_t rows = c->program->values[op->out].selected ? c->limits.out_rows : c->limits.rows;
    size_t weights = l->swiglu ? 2 * stored_bytes(c, l->parts, 1) : stored_bytes(c, l->parts, l->n_parts);
    return (struct needs){.weights = is_tied(c, op) ? 0 : weights,
                          .shared = ROUND_UP(rows * input_bytes(l->parts[0]), CACHE_LINE),
                          .own = ROUND_UP(sizeof(float) * l->parts[0]->cols, CACHE_LINE)};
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
        void *out = c->shared + row * input_bytes(m);
        float *x = cpu_row(c, op->in, row), *normalized = m->layout.group ? (float *)cpu_own(c, thread) : out;
        if (op->norm || !m->layout.group) cpu_normalize(c, normalized, x, op->norm, m->cols);
        if (m->layout.group) c->kernels->quantize(out, op->norm ? normalized : x, m->cols, m->layout.group);
    }
}

/* sums is [rows, height]. */
static void multiply(const struct job *job, const struct panels *p, int panel, int first_row, int rows, float *sums) {
    const struct kernels *k = job->cpu->kernels;
    size_t stride = input_bytes(job->node->op->linear.parts[0]);
    const void *x = job->cpu->shared + first_row * stride, *weights = p->data + panel * p->step;
    memset(sums, 0, sizeof *sums * rows * p->height);
    if (p->layout.group) k->multiply_codes(p->layout, weights, p->cols, x, rows, sums);
    else k->multiply_floats(p->layout.floats, weights, p->cols, x, stride / sizeof(float), rows, sums, p->height);
}

static void compute_panel(const struct job *job, int panel, int first_row, int rows) {
    const struct cpu *c = job->cpu;
    const struct linear_op *op = &job->node->op->linear;
    const struct panels *p = job->node->panels;
    _Alignas(CACHE_LINE) float sums[2][ROW_RUN * MAX_PANEL];
    for (int i = 0; i <= op->swiglu; i++) multiply(job, &p[i], panel, first_row, rows, sums[i]);

    int at = panel * p->height, n = MIN(p->height, p->rows - at);
    float *out = cpu_row(c, job->node->op->out, first_row) + at;
    for (int row = 0; row < rows; row++, out += p->rows) {
        const float *y = sums[0] + row * p->height;
        const float *added = op->residual != NO_VALUE ? out : op->bias ? op->bias + at : NULL; /* sums are in place */
        if (op->swiglu) c->kernels->swiglu(out, sums[1] + row * p->height, y, n);
        else if (!added) memcpy(out, y, sizeof *y * n);
        for (int i = 0; added && i < n; i++) out[i] = y[i] + added[i];
    }
}

static void compute_panels(void *context, int first, int end, int thread) {
    int rows = count_rows(context), run = ROUND_UP(DIV_UP(rows, DIV_UP(rows, ROW_RUN)), 24);
    for (int row = 0; row < rows; row += run)
        for (int panel = first; panel < end; panel++) compute_panel(context, panel, row, MIN(run, rows - row));
}

static void linear_run(struct job *job) {
    const struct panels *p = job->node->panels;
    team_run(job->cpu->team, count_rows(job), prepare_rows, job);
    team_run(job->cpu->team, DIV_UP(p->rows, p->height), compute_panels, job);
}

const struct op_calls cpu_embed = {embed_needs, embed_load, embed_run};
const struct op_calls cpu_linear = {linear_needs, linear_load, linear_run};
const struct op_calls cpu_select = {.run = select_run};
