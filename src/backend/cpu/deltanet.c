/* Gated DeltaNet in its step form, for prompts too. A task is one key head of one span, with its value heads.
 *
 * A row's update to the state is not made until the next row reads the state, so that the two share one pass. The
 * update of a span's last certain row therefore waits in a log, and those of its draft rows wait behind it. The next
 * span's position says how many of them to make, which is all that rollback takes. */
#include "backend/cpu/cpu.h"

enum { ROW_RUN = 32 }; /* rows that pass a strip of state while it is in the first-level cache */
_Static_assert((int)ROW_RUN > BACKEND_MAX_DRAFT, "a span with drafts is one run");

struct deltanet {
    const struct cpu *cpu;
    const struct node *node;
    const struct deltanet_op *op;
    int group;    /* value heads to a key head */
    int width;    /* value_dim, filled up to whole strips */
    int channels; /* a key head's: its query, its key and its values */
    int ring;     /* rows of convolution input that are kept */
    size_t head_bytes;
};

/* Some rows' updates. */
struct updates {
    float *keys;    /* [rows, key_dim] */
    float *decays;  /* [rows, group] */
    float *changes; /* [rows, group, width] */
};

/* A key head's share of a slot. */
struct head {
    int *log_start;     /* the position of the first row in the log */
    struct updates log; /* [1 + limits.draft] */
    float *inputs;      /* [ring, channels], by position modulo ring */
    float *strips;      /* [group, width / STRIP, key_dim, STRIP] */
};

/* A run of rows on its way through one key head. */
struct own {
    struct updates updates; /* changes hold the values until the recurrence reaches them */
    float *queries;         /* [rows, key_dim] */
    float *overlaps;        /* [rows]: key . query */
    float *betas;           /* [rows, group] */
    float *outs;            /* [rows, group, width] */
    float *trial;           /* a strip, for the state as draft rows see it */
};

static struct updates lay_out_updates(const struct deltanet *d, struct arena *a, size_t rows) {
    struct updates u = {.keys = arena_take(a, rows * d->op->key_dim, sizeof(float))};
    u.decays = arena_take(a, rows * d->group, sizeof(float));
    u.changes = arena_take(a, rows * d->group * d->width, sizeof(float));
    return u;
}

static struct head lay_out_head(const struct deltanet *d, struct arena *a) {
    struct head h = {.log_start = arena_take(a, 1, sizeof(int))};
    h.log = lay_out_updates(d, a, 1 + d->cpu->limits.draft);
    h.inputs = arena_take(a, (size_t)d->ring * d->channels, sizeof(float));
    h.strips = arena_take(a, (size_t)d->group * d->width * d->op->key_dim, sizeof(float));
    return h;
}

static struct own lay_out_own(const struct deltanet *d, struct arena *a) {
    struct own own = {.updates = lay_out_updates(d, a, ROW_RUN)};
    own.queries = arena_take(a, ROW_RUN * d->op->key_dim, sizeof(float));
    own.overlaps = arena_take(a, ROW_RUN, sizeof(float));
    own.betas = arena_take(a, ROW_RUN * d->group, sizeof(float));
    own.outs = arena_take(a, ROW_RUN * d->group * d->width, sizeof(float));
    own.trial = arena_take(a, STRIP * d->op->key_dim, sizeof(float));
    return own;
}

static struct deltanet describe(const struct cpu *c, const struct deltanet_op *op) {
    struct deltanet d = {c, .op = op, .group = op->value_heads / op->key_heads,
                         .width = ROUND_UP(op->value_dim, STRIP)};
    d.channels = 2 * op->key_dim + d.group * op->value_dim;
    d.ring = CONV_TAPS + c->limits.draft;
    struct arena head = {0};
    lay_out_head(&d, &head);
    d.head_bytes = head.used;
    return d;
}

static struct needs needs(const struct cpu *c, const struct op *op) {
    struct deltanet d = describe(c, &op->deltanet);
    struct arena own = {0};
    lay_out_own(&d, &own);
    return (struct needs){.weights = ROUND_UP(sizeof(float) * CONV_TAPS * deltanet_channels(d.op), CACHE_LINE),
                          .state = d.head_bytes * d.op->key_heads,
                          .own = own.used};
}

/* The convolution's weights, as [CONV_TAPS, channels]. */
static void load(const struct cpu *c, struct node *node) {
    int channels = deltanet_channels(&node->op->deltanet);
    float *taps = (float *)node->weights;
    for (int i = 0; i < channels * CONV_TAPS; i++)
        taps[i % CONV_TAPS * channels + i / CONV_TAPS] = node->op->deltanet.conv[i];
}

/* `n` channels, which start at `from` in the op's input and at `at` in the head's. */
static void convolve(const struct deltanet *d, const struct head *h, int row, int from, int at, int n, float *out) {
    const struct cpu *c = d->cpu;
    const float *inputs[CONV_TAPS], *input = cpu_view(c, d->op->qkv, row) + from;
    int place = c->rows[row].position % d->ring;
    memcpy(h->inputs + place * d->channels + at, input, sizeof *input * n);
    for (int t = CONV_TAPS - 1; t >= 0; t--, place = (place ? place : d->ring) - 1)
        inputs[t] = h->inputs + place * d->channels + at;
    cpu_prefetch(cpu_view(c, d->op->qkv, MIN(row + 2, c->n_rows - 1)) + from, n);
    c->kernels->convolve(out, inputs, (const float *)d->node->weights + from, deltanet_channels(d->op), n);
}

static void set_length(const struct kernels *k, float *x, int n, float length) {
    float factor = length / sqrtf(k->dot(x, x, n) + 1e-6f);
    for (int i = 0; i < n; i++) x[i] *= factor;
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

/* Everything about the batch's `row`, which is row `i` of the run, that does not depend on the state. */
static void prepare_row(const struct deltanet *d, const struct head *h, int key_head, int row, struct own *own, int i) {
    const struct deltanet_op *op = d->op;
    const struct cpu *c = d->cpu;
    int dk = op->key_dim, dv = op->value_dim;
    float *query = own->queries + i * dk, *key = own->updates.keys + i * dk;
    convolve(d, h, row, key_head * dk, 0, dk, query);
    convolve(d, h, row, (op->key_heads + key_head) * dk, dk, dk, key);
    set_length(c->kernels, query, dk, 1 / sqrtf((float)dk));
    set_length(c->kernels, key, dk, 1);
    own->overlaps[i] = c->kernels->dot(key, query, dk);
    for (int j = 0; j < d->group; j++) {
        int head = key_head * d->group + j, at = i * d->group + j;
        float *values = own->updates.changes + at * d->width;
        convolve(d, h, row, 2 * op->key_heads * dk + head * dv, 2 * dk + j * dv, dv, values);
        for (int pad = dv; pad < d->width; pad++) values[pad] = 0;
        own->updates.decays[at] = expf(op->decay[head] * softplus(cpu_view(c, op->a, row)[head] + op->dt_bias[head]));
        own->betas[at] = 1 / (1 + expf(-cpu_view(c, op->b, row)[head]));
        cpu_prefetch(cpu_view(c, op->z, row) + head * dv, dv);
    }
}

static struct state_update update_of(const struct deltanet *d, const struct updates *u, int row, int j, int col) {
    int at = row * d->group + j;
    return (struct state_update){u->decays[at], u->keys + row * d->op->key_dim, u->changes + at * d->width + col};
}

/* Takes the strip at `col` of value head `j` through the log's first `logged` updates, and then through the run. With S
 * as it was before a row, that row's change is beta * (v - decay * S'k) and its result decay * S'q + (k . q) * change.
 */
static void recur_strip(const struct deltanet *d, const struct head *h, int logged, const struct own *own, int rows,
                        bool drafts, int j, int col) {
    const struct kernels *k = d->cpu->kernels;
    int dk = d->op->key_dim;
    float *state = h->strips + (j * d->width + col) * dk, read[2][STRIP];
    for (int i = 0; i < logged; i++)
        k->recur(state, state, dk, update_of(d, &h->log, i, j, col), own->updates.keys, own->queries, read);
    for (int i = 0; i < rows; i++) {
        if (i) {
            float *to = drafts ? own->trial : state;
            k->recur(to, state, dk, update_of(d, &own->updates, i - 1, j, col), own->updates.keys + i * dk,
                     own->queries + i * dk, read);
            state = to;
        }
        int at = i * d->group + j;
        float *restrict change = own->updates.changes + at * d->width + col, *restrict out =
                                                                                 own->outs + at * d->width + col;
        float decay = own->updates.decays[at], beta = own->betas[at], overlap = own->overlaps[i];
        for (int n = 0; n < STRIP; n++) {
            change[n] = beta * (change[n] - decay * read[0][n]);
            out[n] = decay * read[1][n] + overlap * change[n];
        }
    }
}

static void write_log(const struct deltanet *d, const struct head *h, const struct updates *u, int first, int rows) {
    size_t dk = d->op->key_dim, group = d->group, columns = group * d->width;
    memcpy(h->log.keys, u->keys + first * dk, sizeof(float) * rows * dk);
    memcpy(h->log.decays, u->decays + first * group, sizeof(float) * rows * group);
    memcpy(h->log.changes, u->changes + first * columns, sizeof(float) * rows * columns);
}

static void run_rows(const struct deltanet *d, const struct head *h, int key_head, int first_row, int rows,
                     struct own *own) {
    const struct cpu *c = d->cpu;
    struct row first = c->rows[first_row];
    int logged = first.position - *h->log_start, drafts = first.span->n_draft, dv = d->op->value_dim;
    assert(logged >= 1 && logged <= 1 + c->limits.draft);
    for (int i = 0; i < rows; i++) prepare_row(d, h, key_head, first_row + i, own, i);
    for (int j = 0; j < d->group; j++)
        for (int col = 0; col < d->width; col += STRIP) recur_strip(d, h, logged, own, rows, drafts, j, col);
    write_log(d, h, &own->updates, rows - 1 - drafts, 1 + drafts);
    *h->log_start = first.position + rows - 1 - drafts;

    for (int at = 0; at < rows * d->group; at++) {
        int row = first_row + at / d->group, column = (key_head * d->group + at % d->group) * dv;
        float *result = own->outs + at * d->width;
        cpu_normalize(c, result, result, d->op->norm, dv);
        c->kernels->swiglu(cpu_row(c, d->node->op->out, row) + column, result, cpu_view(c, d->op->z, row) + column, dv);
    }
}

static void run_heads(void *context, int first, int end, int thread) {
    const struct deltanet *d = context;
    const struct cpu *c = d->cpu;
    struct own own = lay_out_own(d, ARENA_AT(cpu_own(c, thread)));
    for (int task = first; task < end; task++) {
        int span = task % c->batch->n_spans, key_head = task / c->batch->n_spans; /* long and short spans alternate */
        const struct span *s = &c->batch->spans[span];
        char *memory = c->states.at + c->needs.state * s->slot + d->node->state_at + d->head_bytes * key_head;
        struct head h = lay_out_head(d, ARENA_AT(memory));
        if (!s->pos) {
            memset(memory, 0, d->head_bytes);
            *h.log_start = -1; /* an update of zeros */
        }
        for (int row = 0; row < s->n_rows; row += ROW_RUN)
            run_rows(d, &h, key_head, c->first_rows[span] + row, MIN(ROW_RUN, s->n_rows - row), &own);
    }
}

static void run(struct job *job) {
    struct deltanet d = describe(job->cpu, &job->node->op->deltanet);
    d.node = job->node;
    team_run(d.cpu->team, d.cpu->batch->n_spans * d.op->key_heads, run_heads, &d);
}

const struct op_calls cpu_deltanet = {needs, load, run};
