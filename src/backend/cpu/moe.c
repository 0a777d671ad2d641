/* Mixture of experts (MoE) on the CPU, as a grouped matmul. Each choice of an expert by a row gets a place, and places
 * are sorted by expert, so that an expert's rows are one matmul and its weights are read once. A row adds up its
 * results in order of rank. */
#include "backend/cpu/matmul.h"
#include "base/parallel.h"

enum { COMBINED_COLS = 256 };      /* of a row, in a task that adds up its experts' results */
enum { GATE, UP, DOWN, MATRICES }; /* of an expert */
enum { SHARED = 0, ROUTED = MATRICES, ROUTER = 2 * MATRICES }; /* in a node's panels; ROUTED has the first expert's */

struct choice {
    int expert, place;
    float weight;
};

/* Rows on their way through experts of one shape. */
struct mlp_rows {
    struct input in;
    float *features; /* [rows, the experts' width] */
    struct input middle;
    float *results; /* [rows, cols] */
};

struct moe {
    const struct cpu *cpu;
    const struct node *node;
    const struct moe_op *op;
    struct input router_in;
    float *logits;                  /* [rows, n_experts + 1]; the last is the shared expert's gate */
    struct choice *choices;         /* [rows, n_active], the best first */
    struct mlp_rows shared, routed; /* by row, and by place */
    int *starts;                    /* [n_experts + 1]: each expert's first place */
    struct matmul *matmuls;         /* [n_experts + 1] */
};

static struct mlp_rows lay_out_mlp_rows(const struct cpu *c, struct arena *a, struct expert e, size_t rows) {
    struct mlp_rows s = {.in = input_lay_out_swiglu(c, a, e.gate, e.up, rows)};
    s.features = arena_take(a, rows * e.gate->rows, sizeof(float));
    s.middle = input_lay_out(c, a, e.down, rows);
    s.results = arena_take(a, rows * e.down->rows, sizeof(float));
    return s;
}

static struct moe lay_out(const struct cpu *c, const struct moe_op *op, struct arena *a) {
    size_t rows = c->limits.rows;
    struct moe e = {c, .op = op, .router_in = input_lay_out(c, a, op->router, rows)};
    e.logits = arena_take(a, rows * (op->n_experts + 1), sizeof(float));
    e.choices = arena_take(a, rows * op->n_active, sizeof *e.choices);
    if (op->shared_gate) e.shared = lay_out_mlp_rows(c, a, op->shared, rows);
    else e.shared.results = arena_take(a, rows * op->router->cols, sizeof(float)); /* where a row's sum is formed */
    e.routed = lay_out_mlp_rows(c, a, *op->routed, rows * op->n_active);
    e.starts = arena_take(a, op->n_experts + 1, sizeof *e.starts);
    e.matmuls = arena_take(a, op->n_experts + 1, sizeof *e.matmuls);
    return e;
}

static struct needs needs(const struct cpu *c, const struct op *op) {
    struct arena shared = {0};
    struct moe e = lay_out(c, &op->moe, &shared);
    int cols = MAX(e.router_in.cols, MAX(e.shared.middle.cols, e.routed.middle.cols));
    return (struct needs){.shared = shared.used, .per_thread = matmul_thread_bytes(cols)};
}

static const struct matrix *matrix_of(struct expert e, int which) {
    return which == GATE ? e.gate : which == UP ? e.up : e.down;
}

/* Returns one matrix of a routed expert. The experts' matrices of one kind follow one another in memory. */
static struct panels routed_panels(const struct node *node, int expert, int which) {
    struct panels p = node->panels[ROUTED + which];
    p.data += expert * panels_bytes(&p);
    return p;
}

static void fill_expert(void *context, int expert) {
    const struct node *node = context;
    for (int i = 0; i < MATRICES; i++) {
        struct panels p = routed_panels(node, expert, i);
        const struct matrix *m = matrix_of(node->op->moe.routed[expert], i);
        panels_fill(&p, &m, 1);
    }
}

static void load(const struct cpu *c, struct node *node, struct arena *weights) {
    const struct moe_op *op = &node->op->moe;
    node->panels[ROUTER] =
        matmul_repack(c, weights, (const struct matrix *[]){op->router, op->shared_gate}, op->shared_gate ? 2 : 1);
    for (int i = 0; i < MATRICES; i++) {
        const struct matrix *shared = matrix_of(op->shared, i), *routed = matrix_of(*op->routed, i);
        if (shared) node->panels[SHARED + i] = matmul_repack(c, weights, &shared, 1);
        struct panels *first = &node->panels[ROUTED + i];
        *first = panels_shape(&routed, 1, c->kernels->panel);
        first->data = arena_take(weights, op->n_experts, panels_bytes(first));
    }
    if (weights->base && !c->repacked) parallel_for(c->threads, op->n_experts, fill_expert, node);
}

static float *logits_of(const struct moe *e, int row) {
    return e->logits + (size_t)row * (e->op->n_experts + 1);
}

static struct choice *choices_of(const struct moe *e, int row) {
    return e->choices + (size_t)row * e->op->n_active;
}

static float sum_of_exponentials(const float *logits, int n, float best) {
    float total = 0;
    for (int i = 0; i < n; i++) total += expf(logits[i] - best);
    return total;
}

/* Top-k routing, by an insertion sort of the best so far, which most experts leave after one comparison. */
static void route_rows(void *context, int first, int end, int thread) {
    const struct moe *e = context;
    int k = e->op->n_active;
    for (int row = first; row < end; row++) {
        const float *logits = logits_of(e, row);
        struct choice *best = choices_of(e, row);
        for (int expert = 0; expert < e->op->n_experts; expert++) {
            int at = MIN(expert, k);
            for (; at && logits[expert] > logits[best[at - 1].expert]; at--)
                if (at < k) best[at] = best[at - 1];
            if (at < k) best[at].expert = expert;
        }
        float total = 0;
        for (int i = 0; i < k; i++) total += best[i].weight = expf(logits[best[i].expert] - logits[best[0].expert]);
        if (e->op->softmax_over_all) total = sum_of_exponentials(logits, e->op->n_experts, logits[best[0].expert]);
        for (int i = 0; i < k; i++) best[i].weight /= total;
    }
}

/* Gives each choice its place, by a counting sort on its expert. */
static void assign_places(const struct moe *e) {
    int n = e->cpu->n_rows * e->op->n_active;
    memset(e->starts, 0, sizeof *e->starts * (e->op->n_experts + 1));
    for (int i = 0; i < n; i++) e->starts[e->choices[i].expert]++;
    for (int i = 0; i < e->op->n_experts; i++) e->starts[i + 1] += e->starts[i];
    for (int i = n - 1; i >= 0; i--) e->choices[i].place = --e->starts[e->choices[i].expert];
}

/* Makes the experts' inputs. Task 2 r is row r's for the shared expert, and task 2 r + 1 those for its routed ones. */
static void dispatch_rows(void *context, int first, int end, int thread) {
    const struct moe *e = context;
    for (int task = first; task < end; task++) {
        if (task % 2 == 0 && !e->op->shared_gate) continue;
        int row = task / 2, copies = task % 2 ? e->op->n_active : 1;
        const struct choice *chosen = choices_of(e, row);
        struct input in = task % 2 ? input_from(e->routed.in, chosen->place) : input_from(e->shared.in, row);
        input_set(e->cpu, in, cpu_row(e->cpu, e->op->in, row), e->op->norm, thread);
        for (int i = 1; i < copies; i++) input_copy(input_from(e->routed.in, chosen[i].place), in);
    }
}

/* Returns the matmul that takes rows [first, end) of `s` through an expert's DOWN, or through its UP with its GATE. */
static struct matmul mlp_matmul(const struct mlp_rows *s, int which, int first, int end, struct panels weights) {
    struct matmul p = {input_from(which == DOWN ? s->middle : s->in, first), end - first, weights};
    p.stride = weights.rows;
    p.out = (which == DOWN ? s->results : s->features) + first * p.stride;
    return p;
}

static void multiply(const struct moe *e, int which) {
    struct matmul *p = e->matmuls;
    if (e->op->shared_gate) {
        *p = mlp_matmul(&e->shared, which, 0, e->cpu->n_rows, e->node->panels[SHARED + which]);
        if (which == UP) p->gates = e->node->panels[SHARED + GATE];
        p++;
    }
    for (int i = 0; i < e->op->n_experts; i++) {
        if (e->starts[i] == e->starts[i + 1]) continue;
        *p = mlp_matmul(&e->routed, which, e->starts[i], e->starts[i + 1], routed_panels(e->node, i, which));
        if (which == UP) p->gates = routed_panels(e->node, i, GATE);
        p++;
    }
    matmul_run(e->cpu, e->matmuls, (int)(p - e->matmuls));
}

static int count_shared_rows(const struct moe *e) {
    return e->op->shared_gate ? e->cpu->n_rows : 0;
}

/* Makes the inputs of the down projections. The tasks are the shared expert's rows, and then the places. */
static void prepare_features(void *context, int first, int end, int thread) {
    const struct moe *e = context;
    for (int task = first, rows = count_shared_rows(e); task < end; task++) {
        const struct mlp_rows *s = task < rows ? &e->shared : &e->routed;
        int row = task < rows ? task : task - rows;
        input_set(e->cpu, input_from(s->middle, row), s->features + (size_t)row * s->middle.cols, NULL, thread);
    }
}

/* Adds up the experts' results for `n` columns of a row, from `at` on. */
static void combine(const struct moe *e, int row, int at, int n) {
    size_t cols = e->router_in.cols;
    float *restrict y = e->shared.results + row * cols + at;
    if (e->op->shared_gate) {
        float gate = sigmoid(logits_of(e, row)[e->op->n_experts]);
        for (int i = 0; i < n; i++) y[i] *= gate;
    } else {
        memset(y, 0, sizeof *y * n);
    }
    for (const struct choice *c = choices_of(e, row); c < choices_of(e, row + 1); c++) {
        const float *result = e->routed.results + c->place * cols + at;
        for (int i = 0; i < n; i++) y[i] += c->weight * result[i];
    }
    cpu_add_to_stream(e->cpu, cpu_row(e->cpu, e->node->op->out, row), row, at, y, n);
}

static int pieces_in_row(const struct moe *e) {
    return DIV_UP(e->router_in.cols, COMBINED_COLS);
}

static void combine_pieces(void *context, int first, int end, int thread) {
    const struct moe *e = context;
    for (int task = first, pieces = pieces_in_row(e), n; task < end; task += n) {
        int at = task % pieces * COMBINED_COLS;
        n = MIN(end - task, pieces - task % pieces);
        combine(e, task / pieces, at, MIN(n * COMBINED_COLS, e->router_in.cols - at));
    }
}

static void run(struct op_context *ctx) {
    const struct cpu *c = ctx->cpu;
    const struct moe_op *op = &ctx->node->op->moe;
    struct moe e = lay_out(c, op, ARENA_AT(c->shared));
    e.node = ctx->node;
    struct matmul router = {e.router_in, c->n_rows, e.node->panels[ROUTER], .out = e.logits,
                            .stride = op->n_experts + 1};
    matmul_prepare(c, &router, cpu_row(c, op->in, 0), op->norm);
    matmul_run(c, &router, 1);
    team_run(c->team, c->n_rows, route_rows, &e);
    assign_places(&e);
    team_run(c->team, 2 * c->n_rows, dispatch_rows, &e);
    multiply(&e, UP);
    team_run(c->team, count_shared_rows(&e) + c->n_rows * op->n_active, prepare_features, &e);
    multiply(&e, DOWN);
    team_run(c->team, c->n_rows * pieces_in_row(&e), combine_pieces, &e);
}

const struct op_calls cpu_moe = {needs, load, run};
