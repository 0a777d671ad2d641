/* The CPU's simple ops: embed, ple_lookup, linear and select. */
#include "backend/cpu/matmul.h"

static void embed_load(const struct cpu *c, struct node *node, struct arena *weights) {
    node->panels[0] = matmul_repack(c, weights, &node->op->embed.table, 1);
}

const float *cpu_given_row(const struct cpu *c, int batch_row) {
    struct row r = c->rows[batch_row];
    size_t width = (size_t)c->program->hidden_size;
    for (int i = 0, row = r.position - r.span->pos; i < r.span->n_inputs; i++) {
        struct input_rows in = r.span->inputs[i];
        if (row >= in.first && row < in.first + in.n) return in.rows + (row - in.first) * width;
    }
    return NULL;
}

static void embed_rows(void *context, int first, int end, int thread) {
    const struct op_context *ctx = context;
    const struct cpu *c = ctx->cpu;
    int width = ctx->node->panels[0].cols;
    for (int i = first; i < end; i++) {
        float *out = cpu_row(c, ctx->node->op->out, i);
        const float *given = cpu_given_row(c, i);
        if (given) memcpy(out, given, sizeof *out * width);
        else cpu_embed_row(c, i, out);
        for (int hc_stream = 1; hc_stream < c->program->hc_streams; hc_stream++)
            memcpy(out + hc_stream * width, out, sizeof *out * width);
    }
}

static void embed_run(struct op_context *ctx) {
    team_run(ctx->cpu->team, ctx->cpu->n_rows, embed_rows, ctx);
}

static void ple_rows(void *context, int first, int end, int thread) {
    const struct op_context *ctx = context;
    const struct cpu *c = ctx->cpu;
    const struct op *op = ctx->node->op;
    for (int i = first; i < end; i++)
        ple_lookup(&op->ple_lookup, cpu_tokens(c, c->rows[i].span->slot), c->rows[i].position, cpu_row(c, op->out, i));
}

static void ple_lookup_run(struct op_context *ctx) {
    team_run(ctx->cpu->team, ctx->cpu->n_rows, ple_rows, ctx);
}

enum { SELECT_ROWS = 64 }; /* in a task, so that the few rows of a decode step need no other thread */

static void select_rows(void *context, int first, int end, int thread) {
    const struct op_context *ctx = context;
    const struct cpu *c = ctx->cpu;
    const struct op *op = ctx->node->op;
    size_t bytes = sizeof(float) * c->program->values[op->out].width;
    for (int i = first * SELECT_ROWS; i < MIN(end * SELECT_ROWS, c->n_out); i++) {
        int row = op->select.merges ? i * op->select.merges : c->out_rows[i];
        memcpy(cpu_row(c, op->out, i), cpu_row(c, op->select.in, row), bytes);
    }
}

static void select_run(struct op_context *ctx) {
    team_run(ctx->cpu->team, DIV_UP(ctx->cpu->n_out, SELECT_ROWS), select_rows, ctx);
}

static struct input lay_out_input(const struct cpu *c, const struct op *op, struct arena *a) {
    const struct linear_op *l = &op->linear;
    return input_lay_out_swiglu(c, a, l->parts[0], l->parts[l->swiglu], cpu_most_rows(c, op->out));
}

static struct needs linear_needs(const struct cpu *c, const struct op *op) {
    struct arena shared = {0};
    struct input in = lay_out_input(c, op, &shared);
    return (struct needs){.shared = shared.used, .per_thread = matmul_thread_bytes(in.cols)};
}

/* Returns the earlier op that has already repacked this linear's weights (a tied or shared LM head), or -1. */
static int weights_owner(const struct program *p, const struct op *op) {
    if (program_is_draft_lm_head(p, op->out)) return p->stages[STAGE_LM_HEAD].first;
    return op->out == program_tied_lm_head(p) ? p->stages[STAGE_EMBED].first : -1;
}

static void linear_load(const struct cpu *c, struct node *node, struct arena *weights) {
    const struct linear_op *l = &node->op->linear;
    int from = weights_owner(c->program, node->op);
    if (from >= 0) node->panels[0] = c->nodes[from].panels[0];
    else node->panels[0] = matmul_repack(c, weights, l->parts + l->swiglu, l->n_parts - l->swiglu);
    if (l->swiglu) node->panels[1] = matmul_repack(c, weights, l->parts, 1);
    node->prefetch = matmul_prefetch(c, &node->panels[0], &node->panels[1]);
}

/* With few rows, memory is the limit, and would stand idle whenever the team waits: for a loop's last task, or for an
 * op that reads little. So from now on, waiting threads prefetch the weights of the next linear op. */
static void prefetch_next_linear(const struct cpu *c, const struct node *node) {
    const struct node *next = node + 1, *end = c->nodes + c->program->n_ops;
    while (next < end && next->op->kind != OP_LINEAR) next++;
    team_set_idle_work(c->team, next < end && c->n_rows <= c->kernels->task_rows ? &next->prefetch.work : NULL);
}

static void linear_run(struct op_context *ctx) {
    const struct cpu *c = ctx->cpu;
    const struct op *op = ctx->node->op;
    struct matmul p = {lay_out_input(c, op, ARENA_AT(c->shared)),
                       cpu_count_rows(c, op->out),
                       .weights = ctx->node->panels[0],
                       .gates = ctx->node->panels[1],
                       .bias = op->linear.bias,
                       .adds = op->linear.residual != NO_VALUE, /* a sum has its residual's buffer */
                       .out = cpu_row(c, op->out, 0),
                       .stride = c->program->values[op->out].width};
    if (program_is_draft_lm_head(c->program, op->out)) p.weights.rows = c->n_tokens;
    matmul_prepare(c, &p, cpu_row(c, op->linear.in, 0), op->linear.norm);
    prefetch_next_linear(c, ctx->node);
    matmul_run(c, &p, 1);
}

const struct op_calls cpu_embed = {.load = embed_load, .run = embed_run};
const struct op_calls cpu_ple_lookup = {.run = ple_lookup_run};
const struct op_calls cpu_linear = {linear_needs, linear_load, linear_run};
const struct op_calls cpu_select = {.run = select_run};
