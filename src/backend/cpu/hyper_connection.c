/* The hyper-connection op on the CPU, which blends the residual streams into a block's input: two matmuls, with a
 * parallel loop over the rows before, between and after them. */
#include "backend/cpu/matmul.h"

struct hyper_connection {
    const struct cpu *cpu;
    const struct op *op;
    int width;              /* of one stream */
    float *normal;          /* [rows, hc_streams * width] */
    struct matmul down, up; /* down gives the low rank, and then each stream's injection logit */
};

static struct matmul lay_out_matmul(const struct cpu *c, struct arena *a, const struct matrix *m, size_t rows,
                                    size_t outputs) {
    struct matmul p = {.in = input_lay_out(c, a, m, rows), .stride = outputs};
    p.out = arena_take(a, rows * outputs, sizeof(float));
    return p;
}

static struct hyper_connection lay_out(const struct cpu *c, const struct op *op, struct arena *a) {
    size_t rows = cpu_most_rows(c, op->out), all = op->hyper_connection.down->cols;
    struct hyper_connection m = {c, op, c->program->values[op->out].width, arena_take(a, rows * all, sizeof(float))};
    m.down =
        lay_out_matmul(c, a, op->hyper_connection.down, rows, op->hyper_connection.down->rows + c->program->hc_streams);
    m.up = lay_out_matmul(c, a, op->hyper_connection.up, rows, all);
    return m;
}

static struct needs needs(const struct cpu *c, const struct op *op) {
    struct arena shared = {0};
    struct hyper_connection m = lay_out(c, op, &shared);
    return (struct needs){.shared = shared.used, .per_thread = matmul_thread_bytes(MAX(m.down.in.cols, m.up.in.cols))};
}

static void load(const struct cpu *c, struct node *node, struct arena *weights) {
    const struct hyper_connection_op *op = &node->op->hyper_connection;
    node->panels[0] = matmul_repack(c, weights, (const struct matrix *[]){op->down, op->inject}, op->inject ? 2 : 1);
    node->panels[1] = matmul_repack(c, weights, &op->up, 1);
}

static void normalize_rows(void *context, int first, int end, int thread) {
    const struct hyper_connection *m = context;
    const struct hyper_connection_op *op = &m->op->hyper_connection;
    for (int row = first; row < end; row++) {
        float *normal = m->normal + row * m->up.stride;
        for (int at = 0; at < op->down->cols; at += m->width)
            cpu_normalize(m->cpu, normal + at, cpu_row(m->cpu, op->in, row) + at, op->norm + at, m->width);
        input_set(m->cpu, input_from(m->down.in, row), normal, NULL, thread);
    }
}

static void activate_rows(void *context, int first, int end, int thread) {
    const struct hyper_connection *m = context;
    const struct cpu *c = m->cpu;
    int rank = m->up.in.cols, hc_streams = c->program->hc_streams;
    for (int row = first; row < end; row++) {
        float *x = m->down.out + row * m->down.stride;
        for (int i = 0; i < m->down.weights.rows; i++) x[i] /= (float)hc_streams;
        for (int i = rank; i < m->down.weights.rows; i++) c->gains[row * hc_streams + i - rank] = 2 * sigmoid(x[i]);
        c->kernels->gate(x, x, x, rank);
        input_set(c, input_from(m->up.in, row), x, NULL, thread);
    }
}

static void blend_rows(void *context, int first, int end, int thread) {
    const struct hyper_connection *m = context;
    int all = (int)m->up.stride;
    float share = 1 / (float)m->cpu->program->hc_streams;
    for (int row = first; row < end; row++) {
        float *gated = m->normal + row * m->up.stride, *out = cpu_row(m->cpu, m->op->out, row);
        m->cpu->kernels->gate(gated, gated, m->up.out + row * m->up.stride, all);
        memset(out, 0, sizeof *out * m->width);
        for (int at = 0; at < all; at += m->width)
            for (int i = 0; i < m->width; i++) out[i] += share * gated[at + i];
    }
}

static void run(struct op_context *ctx) {
    const struct cpu *c = ctx->cpu;
    struct hyper_connection m = lay_out(c, ctx->node->op, ARENA_AT(c->shared));
    int rows = m.down.rows = m.up.rows = cpu_count_rows(c, m.op->out);
    m.down.weights = ctx->node->panels[0];
    m.up.weights = ctx->node->panels[1];
    team_run(c->team, rows, normalize_rows, &m);
    matmul_run(c, &m.down, 1);
    team_run(c->team, rows, activate_rows, &m);
    matmul_run(c, &m.up, 1);
    team_run(c->team, rows, blend_rows, &m);
}

const struct op_calls cpu_hyper_connection = {needs, load, run};
