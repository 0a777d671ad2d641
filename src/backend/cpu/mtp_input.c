/* The MTP drafter's input op on the CPU, which projects a token's embedding together with the previous position's
 * hidden state h. A slot's history holds h for its latest positions: the trunk's, and while drafting the drafter's own,
 * which the trunk's then replace. */
#include "backend/cpu/history.h"
#include "backend/cpu/matmul.h"

struct mtp_input {
    const struct op_context *ctx;
    float *pairs; /* [rows, hc_streams, 2 * width]: the embedding, then that stream of h */
    float *h;     /* [threads, hc_streams * width] */
    struct input in;
};

static struct mtp_input lay_out(const struct cpu *c, const struct op *op, struct arena *a) {
    size_t rows = (size_t)c->limits.rows * c->program->hc_streams;
    struct mtp_input j = {.pairs = arena_take(a, rows * op->mtp_input.fc->cols, sizeof(float))};
    j.h = arena_take(a, (size_t)c->threads * c->program->values[op->out].width, sizeof(float));
    j.in = input_lay_out(c, a, op->mtp_input.fc, rows);
    return j;
}

static struct history lay_out_history(const struct cpu *c, const struct op *op, struct arena *a) {
    return history_lay_out(c, a, 1, c->program->values[op->out].width);
}

static struct history history_of(const struct op_context *ctx, int slot) {
    return lay_out_history(ctx->cpu, ctx->node->op, ARENA_AT(cpu_state(ctx, slot)));
}

static struct needs needs(const struct cpu *c, const struct op *op) {
    struct arena shared = {0}, state = {0}, snapshot = {0};
    lay_out(c, op, &shared);
    history_lay_out_snapshot(lay_out_history(c, op, &state), &snapshot);
    return (struct needs){.state = state.used,
                          .snapshot = snapshot.used,
                          .shared = shared.used,
                          .per_thread = matmul_thread_bytes(op->mtp_input.fc->cols)};
}

static void load(const struct cpu *c, struct node *node, struct arena *weights) {
    node->panels[0] = matmul_repack(c, weights, &node->op->mtp_input.fc, 1);
}

/* Writes the hidden state h of the position before the row's. */
static void previous_hidden(const struct op_context *ctx, int row, float *h, int n) {
    const struct cpu *c = ctx->cpu;
    const struct mtp_input_op *op = &ctx->node->op->mtp_input;
    struct row r = c->rows[row];
    if (r.position > r.span->pos) cpu_normalize(c, h, cpu_row(c, op->hidden, row - 1), op->trunk_norm, n);
    else if (r.position) memcpy(h, history_row(history_of(ctx, r.span->slot), r.position - 1), sizeof *h * n);
    else memset(h, 0, sizeof *h * n);
}

static void pair_rows(void *context, int first, int end, int thread) {
    const struct mtp_input *j = context;
    const struct cpu *c = j->ctx->cpu;
    const struct mtp_input_op *op = &j->ctx->node->op->mtp_input;
    size_t width = op->fc->rows, hc_streams = c->program->hc_streams;
    float *h = j->h + thread * hc_streams * width;
    for (int row = first; row < end; row++) {
        float *pairs = j->pairs + row * hc_streams * 2 * width;
        cpu_embed_row(c, row, pairs);
        cpu_normalize(c, pairs, pairs, op->embedding_norm, width);
        previous_hidden(j->ctx, row, h, hc_streams * width);
        cpu_normalize(c, h, h, op->hidden_norm, hc_streams * width);
        for (size_t hc_stream = 0; hc_stream < hc_streams; hc_stream++) {
            if (hc_stream) memcpy(pairs + 2 * hc_stream * width, pairs, sizeof *pairs * width);
            memcpy(pairs + (2 * hc_stream + 1) * width, h + hc_stream * width, sizeof *h * width);
        }
    }
}

static void run(struct op_context *ctx) {
    const struct cpu *c = ctx->cpu;
    const struct op *op = ctx->node->op;
    struct mtp_input j = lay_out(c, op, ARENA_AT(c->shared));
    j.ctx = ctx;
    team_run(c->team, c->n_rows, pair_rows, &j);
    struct matmul p = {j.in, c->n_rows * c->program->hc_streams, ctx->node->panels[0], .out = cpu_row(c, op->out, 0),
                       .stride = op->mtp_input.fc->rows};
    matmul_prepare(c, &p, j.pairs, NULL);
    matmul_run(c, &p, 1);
}

static void snapshot_take(const struct op_context *ctx, int slot, int pos, int snapshot) {
    history_snapshot(history_of(ctx, slot), pos, cpu_snapshot(ctx, snapshot));
}

static void restore(const struct op_context *ctx, int slot, int pos, int snapshot) {
    history_restore(history_of(ctx, slot), pos, cpu_snapshot(ctx, snapshot));
}

struct hidden_source {
    const struct op_context *ctx;
    int value;
    const float *norm;
};

static void store_hidden(void *context, int first, int end, int thread) {
    const struct hidden_source *r = context;
    const struct cpu *c = r->ctx->cpu;
    for (int i = first; i < end; i++) {
        const struct span *s = &c->spans[i];
        struct history h = history_of(r->ctx, s->slot);
        for (int row = 0, point = 0, pos = s->pos; row < s->n_rows; row++, pos++) {
            cpu_normalize(c, history_row(h, pos), cpu_row(c, r->value, c->first_rows[i] + row), r->norm, h.width);
            if (cpu_snapshot_due(s, point, row + 1))
                snapshot_take(r->ctx, s->slot, pos + 1, s->snapshot_points[point++].snapshot);
        }
    }
}

void cpu_store_trunk_hidden(struct op_context *ctx) {
    const struct mtp_input_op *op = &ctx->node->op->mtp_input;
    team_run(ctx->cpu->team, ctx->cpu->n_spans, store_hidden, &(struct hidden_source){ctx, op->hidden, op->trunk_norm});
}

void cpu_store_draft_hidden(struct op_context *ctx) {
    const struct mtp_input_op *op = &ctx->node->op->mtp_input;
    team_run(ctx->cpu->team, ctx->cpu->n_spans, store_hidden,
             &(struct hidden_source){ctx, ctx->cpu->program->stages[STAGE_MTP].out, op->draft_norm});
}

const struct op_calls cpu_mtp_input = {needs, load, run, snapshot_take, restore};
