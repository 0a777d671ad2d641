/* Attention as two float products. Keys are stored as f16 panels whose rows are positions, and values as panels whose
 * columns are, so a tile of queries (some rows' heads that share a KV head) reads each of them once.
 *
 * The context is cut into segments at fixed positions. Each gives a softmax of its own, and these are merged in order.
 * Whether one thread does a tile's segments or many share them, the arithmetic is therefore the same. */
#include "backend/cpu/cpu.h"

enum {
    SEGMENT = 4 * PAGE_TOKENS,
    TILE_QUERIES = 2 * WHOLE_TILES,
    WAVE_TASKS = 16, /* for each thread: segments whose results are held until they are merged */
};

/* One KV head's share of a page. Each key and value has a scale that brings it into the range of f16. */
struct cached {
    float key_scales[PAGE_TOKENS], value_scales[PAGE_TOKENS];
    uint16_t
        halves[]; /* keys [PAGE_TOKENS / panel, head_dim, panel], then values [width / panel, PAGE_TOKENS, panel] */
};

/* A query's softmax over some positions, before the division by `total`. */
struct partial {
    float top, total; /* the best score, and the sum of exp(score - top) */
    float mix[];      /* [width]: the values, weighted likewise */
};

/* Rows of one span, for one KV head. */
struct tile {
    int first_row, rows, kv_head;
};

struct attention {
    const struct cpu *cpu;
    const struct node *node;
    const struct attention_op *op;
    int group, tile_rows; /* query heads to a KV head; the most rows in a tile */
    int width;            /* head_dim, filled up to whole panels */
    size_t cached_bytes, partial_bytes;

    float *queries;     /* [kv_heads, the batch's rows, group, head_dim] */
    struct tile *tiles; /* those that one thread does alone */

    /* Rows whose segments the threads share, a wave of them at a time. */
    struct tile split;
    int wave, first_segment, n_segments;
    char *partials; /* [1 + wave, kv_heads, the tile's queries]: the result so far, then each segment's */
};

struct own {
    float *scores;         /* [a tile's queries, SEGMENT] */
    char *total, *segment; /* partials, [a tile's queries] */
    float *key, *turns;    /* [head_dim] each; turns holds the cosines and then the sines */
};

static struct attention describe(const struct cpu *c, const struct attention_op *op, struct arena *shared) {
    struct attention a = {c, .op = op, .group = op->heads / op->kv_heads};
    a.tile_rows = MAX(1, TILE_QUERIES / a.group);
    a.width = ROUND_UP(op->head_dim, c->kernels->panel);
    a.cached_bytes = sizeof(struct cached) + sizeof(uint16_t) * PAGE_TOKENS * (op->head_dim + a.width);
    a.partial_bytes = sizeof(struct partial) + sizeof(float) * a.width;
    a.wave = DIV_UP(WAVE_TASKS * c->threads, op->kv_heads);
    a.queries = arena_take(shared, (size_t)c->limits.rows * op->heads * op->head_dim, sizeof(float));
    a.tiles = arena_take(shared, (size_t)c->limits.rows * op->kv_heads, sizeof *a.tiles);
    a.partials = arena_take(shared, (size_t)(1 + a.wave) * op->heads * a.tile_rows, a.partial_bytes);
    return a;
}

static struct own lay_out_own(const struct attention *a, struct arena *arena) {
    size_t queries = (size_t)a->tile_rows * a->group;
    struct own own = {.scores = arena_take(arena, queries * SEGMENT, sizeof(float))};
    own.total = arena_take(arena, queries, a->partial_bytes);
    own.segment = arena_take(arena, queries, a->partial_bytes);
    own.key = arena_take(arena, a->op->head_dim, sizeof(float));
    own.turns = arena_take(arena, a->op->head_dim, sizeof(float));
    return own;
}

static struct own own_of(const struct attention *a, int thread) {
    return lay_out_own(a, ARENA_AT(cpu_own(a->cpu, thread)));
}

static struct needs needs(const struct cpu *c, const struct op *op) {
    struct arena shared = {0}, own = {0};
    struct attention a = describe(c, &op->attention, &shared);
    lay_out_own(&a, &own);
    return (struct needs){.page = a.cached_bytes * a.op->kv_heads, .shared = shared.used, .own = own.used};
}

static struct cached *cached_at(const struct attention *a, const struct span *s, int position, int kv_head) {
    char *page = a->cpu->pages.at + a->cpu->needs.page * s->pages[position / PAGE_TOKENS];
    return (struct cached *)(page + a->node->page_at + a->cached_bytes * kv_head);
}

static uint16_t *values_of(const struct attention *a, struct cached *kv) {
    return kv->halves + PAGE_TOKENS * a->op->head_dim;
}

static float *queries_of(const struct attention *a, int kv_head, int row) {
    return a->queries + ((size_t)kv_head * a->cpu->n_rows + row) * a->group * a->op->head_dim;
}

static struct partial *partial_at(const struct attention *a, char *partials, int query) {
    return (struct partial *)(partials + a->partial_bytes * query);
}

static void rotate(float *x, const float *turns, int pairs) {
    for (int i = 0; i < pairs; i++) {
        float first = x[i], second = x[pairs + i];
        x[i] = first * turns[i] - second * turns[pairs + i];
        x[pairs + i] = second * turns[i] + first * turns[pairs + i];
    }
}

/* Writes x as f16, in runs of `run` halves that start `stride` apart. Returns the power of two that it was divided by
 * to bring its largest element just below 2^15. */
static float narrow(uint16_t *out, int run, int stride, const float *x, int n) {
    int32_t top = 15 << 23;
    for (int i = 0; i < n; i++) top = MAX(top, (int32_t)(bits_of_float(x[i]) & 0x7f800000));
    float scale = float_of_bits(top - (14 << 23)), inverse = 1 / scale;
    for (int at = 0; at < n; at += run, out += stride)
        for (int i = 0; i < MIN(run, n - at); i++) out[i] = f16_narrow(x[at + i] * inverse);
    return scale;
}

/* Makes the rows' queries, and adds their keys and values to the pages. */
static void prepare_rows(void *context, int first, int end, int thread) {
    const struct attention *a = context;
    const struct attention_op *op = a->op;
    const struct cpu *c = a->cpu;
    struct own own = own_of(a, thread);
    int d = op->head_dim, panel = c->kernels->panel;
    for (int row = first; row < end; row++) {
        int position = c->rows[row].position, at = position % PAGE_TOKENS;
        for (int i = 0; i < op->rope_pairs; i++) {
            float angle = (float)position * op->frequencies[i], cosine = cosf(angle), sine = sinf(angle);
            own.turns[i] = cosine;
            own.turns[op->rope_pairs + i] = sine;
        }
        for (int head = 0; head < op->heads; head++) {
            float *q = queries_of(a, head / a->group, row) + head % a->group * d;
            cpu_normalize(c, q, cpu_view(c, op->q, row) + head * (d << op->gated), op->q_norm, d);
            rotate(q, own.turns, op->rope_pairs);
        }
        for (int head = 0; head < op->kv_heads; head++) {
            struct cached *kv = cached_at(a, c->rows[row].span, position, head);
            cpu_normalize(c, own.key, cpu_view(c, op->k, row) + head * d, op->k_norm, d);
            rotate(own.key, own.turns, op->rope_pairs);
            float scale = narrow(kv->halves + (at - at % panel) * d + at % panel, 1, panel, own.key, d);
            kv->key_scales[at] = scale / sqrtf((float)d);
            kv->value_scales[at] = narrow(values_of(a, kv) + at * panel, panel, PAGE_TOKENS * panel,
                                          cpu_view(c, op->v, row) + head * d, d);
        }
    }
}

/* Turns the first `seen` of a query's `n` products with keys into the weights of the stored values, the rest into 0. */
static void weigh(const struct kernels *k, float *scores, int seen, int n, struct cached *const *pages,
                  struct partial *out) {
    for (int at = 0; at < seen; at += PAGE_TOKENS)
        for (int i = 0; i < MIN(PAGE_TOKENS, seen - at); i++) scores[at + i] *= pages[at / PAGE_TOKENS]->key_scales[i];
    out->top = k->largest(scores, seen);
    out->total = k->exponentials(scores, scores, out->top, 1, seen);
    for (int at = 0; at < seen; at += PAGE_TOKENS)
        for (int i = 0; i < MIN(PAGE_TOKENS, seen - at); i++)
            scores[at + i] *= pages[at / PAGE_TOKENS]->value_scales[i];
    memset(scores + seen, 0, sizeof *scores * (n - seen));
}

static void attend_segment(const struct attention *a, struct tile t, int segment, float *scores, char *partials) {
    const struct kernels *k = a->cpu->kernels;
    struct row row = a->cpu->rows[t.first_row];
    int start = segment * SEGMENT, n = MIN(SEGMENT, row.position + t.rows - start);
    int d = a->op->head_dim, queries = t.rows * a->group;
    assert(n > 0);
    struct cached *pages[SEGMENT / PAGE_TOKENS];
    for (int at = 0; at < n; at += PAGE_TOKENS) pages[at / PAGE_TOKENS] = cached_at(a, row.span, start + at, t.kv_head);
    memset(scores, 0, sizeof *scores * queries * SEGMENT);
    memset(partials, 0, a->partial_bytes * queries);

    for (int at = 0; at < n; at += PAGE_TOKENS) {
        struct bundle keys = {(char *)pages[at / PAGE_TOKENS]->halves, sizeof(uint16_t) * d * k->panel,
                              DIV_UP(MIN(PAGE_TOKENS, n - at), k->panel), d};
        k->multiply_floats(DTYPE_F16, keys, queries_of(a, t.kv_head, t.first_row), d, queries,
                           (struct sums){scores + at, SEGMENT});
    }
    for (int i = 0; i < queries; i++) {
        int seen = row.position + i / a->group + 1 - start;
        weigh(k, scores + i * SEGMENT, MAX(0, MIN(seen, n)), n, pages, partial_at(a, partials, i));
    }
    for (int at = 0; at < n; at += PAGE_TOKENS) {
        struct bundle values = {(char *)values_of(a, pages[at / PAGE_TOKENS]),
                                sizeof(uint16_t) * PAGE_TOKENS * k->panel, a->width / k->panel,
                                MIN(PAGE_TOKENS, n - at)};
        k->multiply_floats(DTYPE_F16, values, scores + at, SEGMENT, queries,
                           (struct sums){partial_at(a, partials, 0)->mix, a->partial_bytes / sizeof(float)});
    }
}

static void merge(const struct attention *a, struct tile t, int segment, char *totals, char *partials) {
    if (!segment) return (void)memcpy(totals, partials, a->partial_bytes * t.rows * a->group);
    int rows_before = MAX(0, segment * SEGMENT - a->cpu->rows[t.first_row].position);
    for (int query = rows_before * a->group; query < t.rows * a->group; query++) {
        struct partial *all = partial_at(a, totals, query), *more = partial_at(a, partials, query);
        float top = MAX(all->top, more->top), keep = expf(all->top - top), take = expf(more->top - top);
        all->top = top;
        all->total = all->total * keep + more->total * take;
        for (int i = 0; i < a->width; i++) all->mix[i] = all->mix[i] * keep + more->mix[i] * take;
    }
}

static void finish(const struct attention *a, struct tile t, char *totals) {
    int d = a->op->head_dim;
    for (int query = 0; query < t.rows * a->group; query++) {
        int row = t.first_row + query / a->group, head = t.kv_head * a->group + query % a->group;
        const struct partial *all = partial_at(a, totals, query);
        float *out = cpu_row(a->cpu, a->node->op->out, row) + head * d, inverse = 1 / all->total;
        for (int i = 0; i < d; i++) out[i] = all->mix[i] * inverse;
        if (a->op->gated) a->cpu->kernels->gate(out, out, cpu_view(a->cpu, a->op->q, row) + (2 * head + 1) * d, d);
    }
}

static int count_segments(const struct attention *a, struct tile t) {
    return DIV_UP(a->cpu->rows[t.first_row].position + t.rows, SEGMENT);
}

static void attend_tiles(void *context, int first, int end, int thread) {
    const struct attention *a = context;
    struct own own = own_of(a, thread);
    for (const struct tile *t = a->tiles + first; t < a->tiles + end; t++) {
        for (int segment = 0; segment < count_segments(a, *t); segment++) {
            attend_segment(a, *t, segment, own.scores, own.segment);
            merge(a, *t, segment, own.total, own.segment);
        }
        finish(a, *t, own.total);
    }
}

static char *wave_partials(const struct attention *a, int index, int kv_head) {
    return a->partials + a->partial_bytes * (index * a->op->kv_heads + kv_head) * a->split.rows * a->group;
}

static void attend_wave(void *context, int first, int end, int thread) {
    const struct attention *a = context;
    float *scores = own_of(a, thread).scores;
    for (int task = first; task < end; task++) {
        struct tile t = {a->split.first_row, a->split.rows, task % a->op->kv_heads};
        int i = task / a->op->kv_heads;
        attend_segment(a, t, a->first_segment + i, scores, wave_partials(a, 1 + i, t.kv_head));
    }
}

static void merge_wave(void *context, int first, int end, int thread) {
    const struct attention *a = context;
    for (struct tile t = {a->split.first_row, a->split.rows, first}; t.kv_head < end; t.kv_head++) {
        char *totals = wave_partials(a, 0, t.kv_head);
        for (int i = 0; i < a->n_segments; i++)
            merge(a, t, a->first_segment + i, totals, wave_partials(a, 1 + i, t.kv_head));
        if (a->first_segment + a->n_segments == count_segments(a, t)) finish(a, t, totals);
    }
}

/* For every KV head. */
static void attend_split(struct attention *a, struct tile rows) {
    a->split = rows;
    for (a->first_segment = 0; a->first_segment < count_segments(a, rows); a->first_segment += a->wave) {
        a->n_segments = MIN(a->wave, count_segments(a, rows) - a->first_segment);
        team_run(a->cpu->team, a->n_segments * a->op->kv_heads, attend_wave, a);
        team_run(a->cpu->team, a->op->kv_heads, merge_wave, a);
    }
}

static void run(struct job *job) {
    const struct cpu *c = job->cpu;
    struct attention a = describe(c, &job->node->op->attention, ARENA_AT(c->shared));
    a.node = job->node;
    team_run(c->team, c->n_rows, prepare_rows, &a);
    int n_tiles = 0;
    for (int i = 0; i < c->batch->n_spans; i++) {
        const struct span *s = &c->batch->spans[i];
        bool few_tiles = DIV_UP(s->n_rows, a.tile_rows) * a.op->kv_heads < 4 * c->threads;
        for (int row = 0; row < s->n_rows; row += a.tile_rows) {
            struct tile t = {c->first_rows[i] + row, MIN(a.tile_rows, s->n_rows - row), 0};
            if (few_tiles && count_segments(&a, t) > 1) attend_split(&a, t);
            else
                for (; t.kv_head < a.op->kv_heads; t.kv_head++) a.tiles[n_tiles++] = t;
        }
    }
    team_run(c->team, n_tiles, attend_tiles, &a);
}

const struct op_calls cpu_attention = {.needs = needs, .run = run};
