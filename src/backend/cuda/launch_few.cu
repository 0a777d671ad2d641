#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops/product.cuh"

/* After the last product comes the next step's first. */
static Tiles next_weights(const Plan &plan, int index, Purpose purpose) {
    const int end = purpose == Purpose::DRAFT ? plan.source.n_ops : std::max(plan.source.n_trunk, plan.catch_up_end);
    do index = index + 1 < end ? index + 1 : 1;
    while (!plan.nodes[index].weights.data);
    return plan.nodes[index].weights;
}

/* With its input, and nowhere to put the results yet. */
static Product product_of(const Plan &plan, int index, int in, bool normed, int most_rows) {
    /* After a prompt, the kernel just ahead writes the pass, so what follows select cannot read it early. */
    const int *n_rows = plan.source.values[index].selected ? nullptr : &plan.pass->n_rows;
    Product p = {plan.nodes[index].weights, normed ? plan.few_stream.weighted : plan.feature(plan.few, in), n_rows,
                 most_rows};
    if (normed) p.squares = plan.few_stream.squares, p.epsilon = plan.source.epsilon;
    return p;
}

static Product linear_of(const Plan &plan, int index, Purpose purpose, int most_rows) {
    const Node &node = plan.nodes[index];
    const linear_op &op = node.linear;
    Product p = product_of(plan, index, op.in, op.norm, most_rows);
    if (op.swiglu) p.swiglu = plan.feature(plan.few, node.out);
    else if (op.residual != NO_VALUE) p.stream = plan.few_stream, p.gains = plan.gains, p.norm = node.out_norm;
    else p.projection = plan.projection(plan.few, {node.out, 0}), p.bias = op.bias;
    p.next = next_weights(plan, index, purpose);
    return p;
}

static void launch_experts(const Gpu &gpu, const Plan &plan, int index, Purpose purpose, int most_rows) {
    const Node &node = plan.nodes[index];
    const experts_op &op = node.experts;
    Product router = product_of(plan, index, op.in, op.norm, most_rows);
    router.projection = plan.sums;
    router.small = router.weights.rows() <= gpu.processors;
    router.next = node.stacks[0].gate_up; /* the shared expert is the only one known so early */
    router.next.data += (op.n_experts - node.stacks[0].first_expert) * router.next.bytes();
    multiply_few(gpu, router);
    experts_generated(gpu,
                      {experts_of(plan, node, router.in), plan.pass, most_rows, plan.few_stream, op.norm != nullptr,
                       plan.source.epsilon, node.out_norm, next_weights(plan, index, purpose)},
                      node.stacks);
}

static void launch_join(const Gpu &gpu, const Plan &plan, const Node &node, Purpose purpose, int most_rows) {
    join_generated(gpu, join_of(plan, plan.few, node, plan.few_stream.values), most_rows, purpose == Purpose::DRAFT);
    for (int lane = 0; lane < plan.source.lanes; lane++) {
        Product p = {node.weights, plan.few.joined[lane], &plan.pass->n_rows, most_rows};
        p.stream = plan.few_stream, p.gains = plan.only_lane[lane], p.norm = node.out_norm;
        multiply_few(gpu, p);
    }
}

void launch_few(const Gpu &gpu, const Plan &plan, int index, Purpose purpose, int most_rows) {
    const Node &node = plan.nodes[index];
    switch (node.kind) {
    case OP_LINEAR: multiply_few(gpu, linear_of(plan, index, purpose, most_rows)); break;
    case OP_EXPERTS: launch_experts(gpu, plan, index, purpose, most_rows); break;
    case OP_ATTENTION:
        attention_append(gpu, attention_of(plan, plan.few, node), most_rows);
        if (purpose != Purpose::CATCH_UP)
            attend_generated(gpu, attention_of(plan, plan.few, node), most_rows, plan.partials);
        break;
    case OP_DELTANET: deltanet_generated(gpu, deltanet_of(plan, plan.few, node), plan.pass, most_rows); break;
    case OP_MIX: mix_generated(gpu, mix_of(plan, plan.few, node), plan.few_stream, most_rows, plan.factors); break;
    case OP_NGRAM:
        copy_rows(gpu, Operand::plain(plan.ngram_rows), most_rows, plan.ngram_rows.stride,
                  plan.feature(plan.few, index));
        break;
    case OP_RECALL: recall_generated(gpu, recall_of(plan, plan.few, node, plan.few_stream), most_rows); break;
    case OP_JOIN: launch_join(gpu, plan, node, purpose, most_rows); break;
    case OP_EMBED:
    case OP_SELECT:
    case OP_SAMPLE: break;
    }
}

void launch_draft_head(const Gpu &gpu, const Plan &plan, int most_rows, int n_tokens) {
    Product p = linear_of(plan, plan.source.n_ops - 2, Purpose::DRAFT, most_rows);
    p.weights.outputs = n_tokens;
    multiply_few(gpu, p);
}
