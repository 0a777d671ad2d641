/* Chooses the streamed linears in bit-reversed order, any first part of which is spread evenly. */
#include "backend/streaming.h"

#include <stdlib.h>

bool streaming_joins(const struct program *p, int op) {
    const struct op *o = &p->ops[op];
    return op > p->stages[STAGE_LAYERS].first && op < p->stages[STAGE_LAYERS].end && o->kind == OP_LINEAR &&
           o[-1].kind == OP_LINEAR && o->linear.in == o[-1].linear.in;
}

/* Returns the number of linears with or without SwiGLU that join no other, and lists them if `ops` is not NULL. */
static int list_linears(const struct program *p, bool swiglu, int *ops) {
    int n = 0;
    for (int i = p->stages[STAGE_LAYERS].first; i < p->stages[STAGE_LAYERS].end; i++) {
        if (p->ops[i].kind != OP_LINEAR || p->ops[i].linear.swiglu != swiglu || streaming_joins(p, i)) continue;
        if (ops) ops[n] = i;
        n++;
    }
    return n;
}

int streaming_most(const struct program *p) {
    return list_linears(p, false, NULL) + list_linears(p, true, NULL);
}

static int reverse_bits(int x, int bits) {
    int reversed = 0;
    for (int i = 0; i < bits; i++) reversed = 2 * reversed + (x >> i & 1);
    return reversed;
}

bool *streaming_choose(const struct program *p, const struct limits *limits) {
    bool *streamed = allocate(p->n_ops, sizeof *streamed);
    int *ops = allocate(p->n_ops, sizeof *ops);
    for (int swiglu = 0, left = limits->streamed_ops; left && swiglu < 2; swiglu++) {
        int n = list_linears(p, swiglu, ops), bits = 0;
        while (1 << bits < n) bits++;
        for (int i = 0; left && i < 1 << bits; i++) {
            int nth = reverse_bits(i, bits);
            if (nth < n) streamed[ops[nth]] = true, left--;
        }
    }
    for (int i = 1; i < p->n_ops; i++) streamed[i] |= streamed[i - 1] && streaming_joins(p, i);
    free(ops);
    return streamed;
}
