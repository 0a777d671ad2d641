#include "backend/program.h"

#include <stdlib.h>

void *program_allocate(struct program *p, size_t count, size_t size) {
    RESERVE(p->owned, p->owned_room, p->n_owned + 1);
    return p->owned[p->n_owned++] = allocate(count, size);
}

static struct value linear_output(const struct program *p, const struct linear_op *op) {
    struct value in = p->values[op->in], out = {VALUE_PROJECTION, linear_rows(op), in.selected, 0};
    assert(in.kind == (op->norm ? VALUE_STREAM : VALUE_FEATURE));
    assert(!program_norm_of(p, op->in) || program_norm_of(p, op->in) == op->norm);
    for (int i = 0; i < op->n_parts; i++)
        assert(op->parts[i]->cols == in.width && layout_equal(op->parts[i]->layout, op->parts[0]->layout));
    assert(op->swiglu + (op->residual != NO_VALUE) + (op->bias != NULL) <= 1);
    if (op->swiglu) {
        assert(op->n_parts == 2 && op->parts[0]->rows == op->parts[1]->rows);
        out.kind = VALUE_FEATURE;
        out.width /= 2;
    } else if (op->residual != NO_VALUE) {
        struct value sum = p->values[op->residual];
        assert(sum.kind == VALUE_STREAM && sum.width == out.width && sum.selected == in.selected);
        assert(op->residual != op->in);
        out.kind = VALUE_STREAM;
    }
    return out;
}

/* Whether a mixer can read these columns. It needs every row, so it cannot come after select. */
static bool holds(const struct program *p, struct view view, int width) {
    struct value v = p->values[view.value];
    return v.kind == VALUE_PROJECTION && !v.selected && view.offset + width <= v.width;
}

static struct value attention_output(const struct program *p, const struct attention_op *op) {
    int width = op->heads * op->head_dim, kv_width = op->kv_heads * op->head_dim;
    assert(holds(p, op->q, width << op->gated) && holds(p, op->k, kv_width) && holds(p, op->v, kv_width));
    assert(op->heads % op->kv_heads == 0 && 2 * op->rope_pairs <= op->head_dim);
    return (struct value){.kind = VALUE_FEATURE, .width = width};
}

static struct value deltanet_output(const struct program *p, const struct deltanet_op *op) {
    int width = op->value_heads * op->value_dim;
    assert(holds(p, op->qkv, deltanet_channels(op)) && holds(p, op->z, width));
    assert(holds(p, op->a, op->value_heads) && holds(p, op->b, op->value_heads));
    assert(op->value_heads % op->key_heads == 0);
    return (struct value){.kind = VALUE_FEATURE, .width = width};
}

static struct value output_of(const struct program *p, const struct op *op) {
    switch (op->kind) {
    case OP_EMBED: return (struct value){.kind = VALUE_STREAM, .width = op->embed.table->cols};
    case OP_LINEAR: return linear_output(p, &op->linear);
    case OP_ATTENTION: return attention_output(p, &op->attention);
    case OP_DELTANET: return deltanet_output(p, &op->deltanet);
    case OP_SELECT: return (struct value){VALUE_STREAM, p->values[op->select.in].width, true, 0};
    case OP_SAMPLE: break;
    }
    struct value logits = p->values[op->sample.logits];
    assert(logits.kind == VALUE_PROJECTION && logits.selected && op->sample.n_tokens <= logits.width);
    return (struct value){.selected = true, .buffer = -1};
}

int program_add(struct program *p, struct op op) {
    struct value out = output_of(p, &op);
    RESERVE(p->ops, p->ops_room, p->n_ops + 1);
    RESERVE(p->values, p->values_room, p->n_ops + 1);
    op.out = op.kind == OP_SAMPLE ? NO_VALUE : p->n_ops;
    p->values[p->n_ops] = out;
    p->ops[p->n_ops++] = op;
    return op.out;
}

static bool reads(const struct op *op, int value) {
    switch (op->kind) {
    case OP_EMBED: break;
    case OP_LINEAR: return op->linear.in == value || op->linear.residual == value;
    case OP_ATTENTION:
        return op->attention.q.value == value || op->attention.k.value == value || op->attention.v.value == value;
    case OP_DELTANET:
        return op->deltanet.qkv.value == value || op->deltanet.z.value == value || op->deltanet.a.value == value ||
               op->deltanet.b.value == value;
    case OP_SELECT: return op->select.in == value;
    case OP_SAMPLE: return op->sample.logits == value;
    }
    return false;
}

static int last_reader(const struct program *p, int value) {
    int last = p->n_ops - 1;
    while (last > value && !reads(&p->ops[last], value)) last--;
    return last;
}

void program_finish(struct program *p) {
    assert(p->ops[0].kind == OP_EMBED && p->ops[p->n_ops - 1].kind == OP_SAMPLE);
    p->buffers = allocate(p->n_ops, sizeof *p->buffers);
    int *busy_until = allocate(p->n_ops, sizeof *busy_until); /* by buffer: the last op that reads it */
    for (int i = 0; i < p->n_ops - 1; i++) {
        struct value *v = &p->values[i];
        int at = 0;
        if (p->ops[i].kind == OP_LINEAR && v->kind == VALUE_STREAM) {
            at = p->values[p->ops[i].linear.residual].buffer;
            assert(busy_until[at] == i);
        } else {
            while (at < p->n_buffers &&
                   (busy_until[at] >= i || p->buffers[at].kind != v->kind || p->buffers[at].selected != v->selected))
                at++;
        }
        v->buffer = at;
        p->buffers[at] = (struct buffer){v->kind, MAX(p->buffers[at].width, v->width), v->selected};
        p->n_buffers = MAX(p->n_buffers, at + 1);
        busy_until[at] = last_reader(p, i);
    }
    free(busy_until);
}

void program_free(struct program *p) {
    for (int i = 0; i < p->n_owned; i++) free(p->owned[i]);
    free(p->owned);
    free(p->ops);
    free(p->values);
    free(p->buffers);
    *p = (struct program){0};
}

const float *program_norm_of(const struct program *p, int stream) {
    for (int i = stream + 1; i < p->n_ops; i++)
        if (p->ops[i].kind == OP_LINEAR && p->ops[i].linear.in == stream) return p->ops[i].linear.norm;
    return NULL;
}

int program_tied_head(const struct program *p) {
    for (int i = 0; i < p->n_ops; i++) {
        const struct op *op = &p->ops[i];
        if (op->kind == OP_LINEAR && op->linear.n_parts == 1 && op->linear.parts[0] == p->ops[0].embed.table) return i;
    }
    return -1;
}

size_t linear_bytes(const struct linear_op *op) {
    return layout_bytes(op->parts[0]->layout, (size_t)linear_rows(op) * op->parts[0]->cols);
}

size_t program_bytes_per_token(const struct program *p) {
    size_t bytes = 0;
    for (int i = 0; i < p->n_ops; i++)
        if (p->ops[i].kind == OP_LINEAR) bytes += linear_bytes(&p->ops[i].linear);
    return bytes;
}

size_t program_weight_bytes(const struct program *p) {
    const struct matrix *table = p->ops[0].embed.table;
    size_t table_bytes = layout_bytes(table->layout, (size_t)table->rows * table->cols);
    return program_bytes_per_token(p) + (program_tied_head(p) < 0 ? table_bytes : 0);
}
