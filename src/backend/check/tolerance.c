/* Follows the relative variance of each value's error through the program. Roundings are independent, so variances
 * add, and a product with a random matrix hands on that of its operands unchanged. */
#include "backend/check/tolerance.h"

#include <math.h>
#include <stdlib.h>

#include "backend/check/recipe.h"

/* The head mixes errors into a normal distribution, and one logit in 500 million lies beyond six deviations. */
#define DEVIATIONS 6

/* Rounding to a multiple of `step`. */
static double rounding(double step) {
    return step * step / 12;
}

static double bf16(bool rounds) {
    return rounds ? rounding(0x1p-7) : 0;
}

/* What any op may lose in f32: as much as a running sum of 8,192 terms, which also covers a polynomial exp(). */
static double f32(void) {
    return 8192 * rounding(0x1p-23);
}

/* The step is a group's largest value over 127. That is about 3 times the rms for 64 normal values. Features are
 * products with long tails, so in the worst row one of them makes up the whole rms. */
static double int8(enum value_kind input, int group) {
    return rounding((input == VALUE_STREAM ? 3 : sqrt(group)) / 127);
}

static double linear(const struct program *p, const struct op *op, struct arithmetic a, double input) {
    struct layout layout = op->linear.parts[0]->layout;
    double variance = input + bf16(a.bf16_operands);
    if (layout.group && a.int8_inputs) variance += int8(p->values[op->linear.in].kind, layout.group);
    if (!layout_equal(layout, layout_default(16))) variance += bf16(a.bf16_operands); /* the weights */
    if (op->linear.residual == NO_VALUE) variance += bf16(a.bf16_operands);           /* the projection */
    return op->linear.swiglu ? 2 * variance : variance;                               /* two factors */
}

/* An error in q or k is multiplied by the size of the scores, and becomes a relative error of the weights. A head's
 * outputs all share it, so with few heads it averages out less. Then come v, the weights' rounding, and the gate. */
static double attention(const struct attention_op *op, struct arithmetic a, double input) {
    double q = input + bf16(a.bf16_operands), kv = input + bf16(a.bf16_kv);
    double scores = SCORE_DEVIATION * SCORE_DEVIATION * (q + kv);
    return scores * (1 + 1.0 / op->heads) + kv + bf16(a.bf16_operands) + input;
}

/* Six factors: q, v, z, the two gates together, and k twice. The chunked form rounds as many operands. */
static double deltanet(struct arithmetic a, double input) {
    return 6 * (input + bf16(a.bf16_operands));
}

double tolerance_of(const struct program *p, struct arithmetic arithmetic) {
    double *variance = allocate(p->n_ops, sizeof *variance);
    for (int i = 0, blocks = 0; i < p->n_ops; i++) {
        const struct op *op = &p->ops[i];
        switch (op->kind) {
        case OP_EMBED: break;
        case OP_LINEAR: variance[i] = linear(p, op, arithmetic, variance[op->linear.in]) + f32(); break;
        case OP_ATTENTION:
            variance[i] = attention(&op->attention, arithmetic, variance[op->attention.q.value]) + f32();
            break;
        case OP_DELTANET: variance[i] = deltanet(arithmetic, variance[op->deltanet.qkv.value]) + f32(); break;
        case OP_SELECT: variance[i] = variance[op->select.in]; break;
        case OP_SAMPLE: variance[i] = variance[op->sample.logits]; break;
        default: assert(false);
        }
        if (op->kind != OP_LINEAR || op->linear.residual == NO_VALUE) continue;
        variance[i] = (variance[i] + blocks * variance[op->linear.residual]) / (blocks + 1); /* blocks are of a size */
        blocks++;
    }
    double tolerance = DEVIATIONS * sqrt(variance[p->n_ops - 1]);
    free(variance);
    return tolerance;
}
