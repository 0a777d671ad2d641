/* The ops of program.h, written to be read. */
#include <stdlib.h>
#include <string.h>

#include "backend/ref/ref.h"

static float dot(const float *a, const float *b, int n) {
    double sums[8] = {0}; /* several, or waiting for each addition makes real models too slow to check */
    int i = 0;
    for (; i + 8 <= n; i += 8)
        for (int j = 0; j < 8; j++) sums[j] += (double)a[i + j] * b[i + j];
    for (; i < n; i++) sums[0] += (double)a[i] * b[i];
    for (int j = 1; j < 8; j++) sums[0] += sums[j];
    return (float)sums[0];
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static float silu(float x) {
    return x * sigmoid(x);
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static void scale(float *x, int n, float factor) {
    for (int i = 0; i < n; i++) x[i] *= factor;
}

/* Without a weight, a plain copy. */
static void normalize(float *out, const float *x, const float *weight, int n, float epsilon) {
    float factor = 1 / sqrtf(dot(x, x, n) / (float)n + epsilon);
    for (int i = 0; i < n; i++) out[i] = weight ? x[i] * factor * weight[i] : x[i];
}

static float *row_of(const struct ref_run *run, int value, int row) {
    const struct value *v = &run->program->values[value];
    return run->buffers[v->buffer] + (size_t)row * v->width;
}

static const float *viewed(const struct ref_run *run, struct view view, int row) {
    return row_of(run, view.value, row) + view.offset;
}

static void linear(const struct ref_run *run, const struct linear_op *op, int out) {
    int rows = run->program->values[out].selected ? run->span->n_out : run->span->n_rows;
    int cols = op->parts[0]->cols, outputs = linear_rows(op), width = run->program->values[out].width;
    if (!rows) return;
    float *x = allocate((size_t)rows * cols, sizeof *x), *y = allocate((size_t)rows * outputs, sizeof *y);
    float *weights = allocate(cols, sizeof *weights);
    for (int row = 0; row < rows; row++)
        normalize(x + (size_t)row * cols, row_of(run, op->in, row), op->norm, cols, run->program->epsilon);
    for (int part = 0, n = 0; part < op->n_parts; part++) {
        for (int i = 0; i < op->parts[part]->rows; i++, n++) {
            matrix_row(op->parts[part], i, weights);
            for (int row = 0; row < rows; row++)
                y[(size_t)row * outputs + n] =
                    dot(weights, x + (size_t)row * cols, cols) + (op->bias ? op->bias[n] : 0);
        }
    }
    for (int row = 0; row < rows; row++) {
        const float *product = y + (size_t)row * outputs;
        float *result = row_of(run, out, row);
        for (int n = 0; n < width; n++) {
            if (op->swiglu) result[n] = silu(product[n]) * product[width + n];
            else if (op->residual != NO_VALUE) result[n] = product[n] + row_of(run, op->residual, row)[n];
            else result[n] = product[n];
        }
    }
    free(weights);
    free(y);
    free(x);
}

static void rope(const struct attention_op *op, float *x, int position) {
    for (int i = 0; i < op->rope_pairs; i++) {
        float angle = (float)position * op->frequencies[i], a = x[i], b = x[i + op->rope_pairs];
        x[i] = a * cosf(angle) - b * sinf(angle);
        x[i + op->rope_pairs] = b * cosf(angle) + a * sinf(angle);
    }
}

/* A page is [PAGE_TOKENS, kv_heads, key then value]. */
static float *cached(const struct ref_run *run, const struct attention_op *op, int position, int kv_head) {
    float *page = run->kv + run->page_floats * run->span->pages[position / PAGE_TOKENS];
    return page + ((size_t)(position % PAGE_TOKENS) * op->kv_heads + kv_head) * 2 * op->head_dim;
}

static void attend(const struct ref_run *run, const struct attention_op *op, const float *q, int kv_head, int position,
                   float *out) {
    int d = op->head_dim;
    float *weights = allocate(position + 1, sizeof *weights), best = -INFINITY;
    for (int t = 0; t <= position; t++) {
        weights[t] = dot(q, cached(run, op, t, kv_head), d) / sqrtf((float)d);
        best = fmaxf(best, weights[t]);
    }
    double sum = 0, *mix = allocate(d, sizeof *mix);
    for (int t = 0; t <= position; t++) {
        const float *v = cached(run, op, t, kv_head) + d;
        double weight = expf(weights[t] - best);
        sum += weight;
        for (int i = 0; i < d; i++) mix[i] += weight * v[i];
    }
    for (int i = 0; i < d; i++) out[i] = (float)(mix[i] / sum);
    free(mix);
    free(weights);
}

static void attention(const struct ref_run *run, const struct attention_op *op, int out) {
    int d = op->head_dim;
    float *q = allocate(d, sizeof *q), epsilon = run->program->epsilon;
    for (int row = 0; row < run->span->n_rows; row++) {
        int position = run->span->pos + row;
        for (int head = 0; head < op->kv_heads; head++) {
            float *k = cached(run, op, position, head);
            normalize(k, viewed(run, op->k, row) + head * d, op->k_norm, d, epsilon);
            rope(op, k, position);
            memcpy(k + d, viewed(run, op->v, row) + head * d, d * sizeof *k);
        }
        for (int head = 0; head < op->heads; head++) {
            const float *query = viewed(run, op->q, row) + head * (d << op->gated);
            float *result = row_of(run, out, row) + head * d;
            normalize(q, query, op->q_norm, d, epsilon);
            rope(op, q, position);
            attend(run, op, q, head / (op->heads / op->kv_heads), position, result);
            for (int i = 0; op->gated && i < d; i++) result[i] *= sigmoid(query[d + i]);
        }
    }
    free(q);
}

/* `history` is [channels, CONV_TAPS]: each channel's latest inputs, oldest first. */
static void convolve(const struct deltanet_op *op, float *history, const float *input, float *out) {
    for (int c = 0; c < deltanet_channels(op); c++) {
        float *inputs = history + c * CONV_TAPS;
        memmove(inputs, inputs + 1, (CONV_TAPS - 1) * sizeof *inputs);
        inputs[CONV_TAPS - 1] = input[c];
        out[c] = silu(dot(op->conv + c * CONV_TAPS, inputs, CONV_TAPS));
    }
}

/* `state` is [value_heads, value_dim, key_dim], then the convolution's history. */
static void deltanet_row(const struct ref_run *run, const struct deltanet_op *op, int row, float *state, float *out) {
    int dk = op->key_dim, dv = op->value_dim;
    float *q = allocate(deltanet_channels(op), sizeof *q), *k = q + op->key_heads * dk, *v = k + op->key_heads * dk;
    convolve(op, state + (size_t)op->value_heads * dv * dk, viewed(run, op->qkv, row), q);
    for (int at = 0; at < op->key_heads * dk; at += dk) {
        scale(q + at, dk, 1 / sqrtf(dot(q + at, q + at, dk) + 1e-6f) / sqrtf((float)dk));
        scale(k + at, dk, 1 / sqrtf(dot(k + at, k + at, dk) + 1e-6f));
    }
    for (int head = 0; head < op->value_heads; head++) {
        int key_at = head / (op->value_heads / op->key_heads) * dk;
        float decay = expf(op->decay[head] * softplus(viewed(run, op->a, row)[head] + op->dt_bias[head]));
        float beta = sigmoid(viewed(run, op->b, row)[head]), *o = out + head * dv;
        for (int j = 0; j < dv; j++) {
            float *s = state + ((size_t)head * dv + j) * dk;
            scale(s, dk, decay);
            float delta = beta * (v[head * dv + j] - dot(s, k + key_at, dk));
            for (int i = 0; i < dk; i++) s[i] += k[key_at + i] * delta;
            o[j] = dot(s, q + key_at, dk);
        }
        normalize(o, o, op->norm, dv, run->program->epsilon);
        for (int j = 0; j < dv; j++) o[j] *= silu(viewed(run, op->z, row)[head * dv + j]);
    }
    free(q);
}

static void deltanet(const struct ref_run *run, const struct op *op) {
    const struct span *s = run->span;
    size_t bytes = sizeof(float) * ref_state_floats(op);
    float *state = run->state;
    if (s->pos) memmove(state, state + run->state_floats * run->version, bytes);
    else memset(state, 0, bytes);
    for (int row = 0; row < s->n_rows; row++) {
        if (row >= s->n_rows - s->n_draft) state = memcpy(state + run->state_floats, state, bytes);
        deltanet_row(run, &op->deltanet, row, state, row_of(run, op->out, row));
    }
}

static void sample(const struct ref_run *run, const struct sample_op *op) {
    const struct span *s = run->span;
    for (int row = 0; row < s->n_out; row++) {
        const float *logits = row_of(run, op->logits, row);
        const uint32_t *mask = s->masks ? s->masks + (size_t)row * DIV_UP(op->n_tokens, 32) : NULL;
        int position = s->pos + s->n_rows - s->n_out + row;
        s->sampled[row] = ref_sample(logits, op->n_tokens, s->sampling, mask, run->tokens, position);
        if (s->logits) memcpy(s->logits + (size_t)row * op->n_tokens, logits, sizeof *logits * op->n_tokens);
    }
}

size_t ref_page_floats(const struct op *op) {
    return op->kind == OP_ATTENTION ? (size_t)PAGE_TOKENS * op->attention.kv_heads * 2 * op->attention.head_dim : 0;
}

size_t ref_state_floats(const struct op *op) {
    if (op->kind != OP_DELTANET) return 0;
    const struct deltanet_op *d = &op->deltanet;
    return (size_t)d->value_heads * d->value_dim * d->key_dim + (size_t)deltanet_channels(d) * CONV_TAPS;
}

void ref_run_op(struct ref_run *run, const struct op *op) {
    const struct span *s = run->span;
    switch (op->kind) {
    case OP_EMBED:
        for (int row = 0; row < s->n_rows; row++)
            matrix_row(op->embed.table, run->tokens[s->pos + row], row_of(run, op->out, row));
        break;
    case OP_LINEAR: linear(run, &op->linear, op->out); break;
    case OP_ATTENTION:
        attention(run, &op->attention, op->out);
        run->kv += ref_page_floats(op);
        break;
    case OP_DELTANET:
        deltanet(run, op);
        run->state += ref_state_floats(op);
        break;
    case OP_SELECT:
        memcpy(row_of(run, op->out, 0), row_of(run, op->select.in, s->n_rows - s->n_out),
               sizeof(float) * s->n_out * run->program->values[op->out].width);
        break;
    case OP_SAMPLE: sample(run, &op->sample); break;
    default: assert(false);
    }
}
