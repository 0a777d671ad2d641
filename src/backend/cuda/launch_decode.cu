/* Launches each op's decode kernels: GEMVs with fused RMSNorm, residual and SwiGLU, linked by PDL. */
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops/gemv.cuh"
#include "backend/cuda/ops/small_gemv.cuh"

/* Returns the weights that the next GEMV reads, to be prefetched into L2. After the last comes the next step's
 * first. Streamed weights are not prefetched, since they may not have arrived. */
static Tiles next_weights(const Plan &plan, int index, Purpose purpose) {
    const int step_end = std::max(plan.stage(STAGE_SAMPLE).end, plan.stage(STAGE_MTP_KV).end);
    const int end = purpose == Purpose::MTP      ? plan.stage(STAGE_MTP_SAMPLE).end
                    : purpose == Purpose::DFLASH ? plan.source.n_ops
                                                 : step_end;
    do index = index + 1 < end ? index + 1 : plan.stage(STAGE_EMBED).first + 1; /* the embedding is not read whole */
    while (!plan.nodes[index].weights.data);
    return plan.nodes[index].streamed ? Tiles{} : plan.nodes[index].weights;
}

static Operand input_of(const Plan &plan, int in, bool normed) {
    return normed ? plan.decode_stream.weighted : plan.feature(plan.decode, in);
}

static Residual residual_of(const Plan &plan, const Node &node) {
    const Gains one_stream = {{}, 1, plan.source.hidden_size};
    return {plan.decode_stream, plan.in_dflash(node.out) ? one_stream : plan.gains, node.out_norm};
}

static bool is_projection(const Node &node) {
    return node.kind == OP_LINEAR && !node.linear.swiglu && node.linear.residual == NO_VALUE && !node.linear.to_stream;
}

/* Projections of one input are separate ops where their formats differ, and share the launch of the first. This is an
 * op's place among those. */
static int part_index(const Plan &plan, int index) {
    if (index >= plan.source.n_ops || program_is_draft_lm_head(&plan.source, index)) return 0;
    const Node &node = plan.nodes[index], &before = plan.nodes[index - 1];
    const bool follows = is_projection(node) && is_projection(before) && node.linear.in == before.linear.in &&
                         node.linear.norm == before.linear.norm;
    return follows ? (part_index(plan, index - 1) + 1) % LINEAR_MAX_PARTS : 0;
}

static void add_parts(const Plan &plan, const Node &node, Gemv &p) {
    if (node.linear.swiglu)
        return p.add_swiglu(node.weights, node.up, plan.gemv_gates, plan.feature(plan.decode, node.out));
    GemvPart &part = p.parts[p.n_parts++] = {node.weights};
    if (is_projection(node))
        part.projection = plan.projection(plan.decode, {node.out, 0}), part.bias = node.linear.bias;
    else part.residual = residual_of(plan, node), part.replaces = node.linear.to_stream;
}

static Gemv gemv_of(const Plan &plan, int index, Purpose purpose, int most_rows) {
    const linear_op &op = plan.nodes[index].linear;
    /* After a prompt, the kernel just ahead writes the pass, so what follows select cannot read it early. */
    const int *n_rows = plan.source.values[index].selected ? nullptr : &plan.pass->n_rows;
    Gemv p = {.in = input_of(plan, op.in, op.norm), .n_rows = n_rows, .most_rows = most_rows};
    if (op.norm) p.squares = plan.decode_stream.squares, p.epsilon = plan.source.epsilon;
    do add_parts(plan, plan.nodes[index], p);
    while (part_index(plan, ++index));
    p.next = next_weights(plan, index - 1, purpose);
    return p;
}

static void launch_linear(const Gpu &gpu, const Plan &plan, int index, Purpose purpose, int most_rows) {
    if (part_index(plan, index)) return;
    const Gemv p = gemv_of(plan, index, purpose, most_rows);
    const GemvPart &first = p.parts[0];
    const op_kind next = plan.nodes[(index + 1) % plan.source.n_ops].kind;
    /* Ahead of MoE the small GEMV is no faster for one row at 4 bits, and 3% slower for many rows or at 8 bits. */
    if (!first.residual.stream.values.first || p.squares.first || first.replaces || next == OP_MOE ||
        !is_small_gemv(gpu, first.weights))
        return gemv(gpu, p);
    /* A hyper-connection that starts sooner only delays these weights. A dense 0.8B gains 5%. */
    small_gemv_add(gpu, {first.weights, p.in, most_rows, p.next}, first.residual, next != OP_HYPER_CONNECTION);
}

static void launch_moe(const Gpu &gpu, const Plan &plan, int index, Purpose purpose, int most_rows) {
    const Node &node = plan.nodes[index];
    const moe_op &op = node.moe;
    const Operand in = input_of(plan, op.in, op.norm);
    const Tiles shared =
        op.shared_gate ? node.stacks[0].gate.shared : Tiles{}; /* to prefetch: no other is known so early */
    small_gemv_project(gpu, {{node.weights, in, most_rows, shared},
                             1,
                             op.norm ? plan.decode_stream.squares : Rows<float>{},
                             plan.source.epsilon,
                             plan.sums,
                             plan.factors});
    if (plan.expert_cache) plan.expert_cache->before_decode(gpu, index, moe_of(plan, node, in), plan.pass);
    moe_decode(gpu,
               {moe_of(plan, node, in), plan.pass, most_rows, plan.factors, residual_of(plan, node),
                next_weights(plan, index, purpose)},
               node.stacks);
}

static void launch_mtp_input(const Gpu &gpu, const Plan &plan, const Node &node, Purpose purpose, int most_rows) {
    mtp_input_decode(gpu, mtp_input_of(plan, plan.decode, node, plan.decode_stream.values), most_rows,
                     purpose == Purpose::MTP);
    for (int hc_stream = 0; hc_stream < plan.source.hc_streams; hc_stream++) {
        const GemvPart fc = {.weights = node.weights,
                             .residual = {plan.decode_stream, plan.only_hc_stream[hc_stream], node.out_norm}};
        gemv(gpu, {{fc}, 1, plan.decode.mtp_operands[hc_stream], &plan.pass->n_rows, most_rows});
    }
}

static void launch_attention(const Gpu &gpu, const Plan &plan, const Node &node, Purpose purpose, Bucket bucket) {
    const Attention<float> a = attention_of(plan, plan.decode, node);
    attention_append(gpu, a, bucket.rows);
    if (node.kind == OP_APPEND_KV || purpose == Purpose::MTP_KV) return;
    if (purpose == Purpose::DFLASH) attend_blocks(gpu, a, bucket.rows, plan.source.dflash.block, plan.partials);
    else attend_decode(gpu, a, bucket.rows, bucket.span_rows, plan.partials);
}

static DynamicConv dynamic_conv_of(const Plan &plan, const Node &node) {
    const dynamic_conv_op &op = node.dynamic_conv;
    return {op,
            plan.pass,
            plan.source.hidden_size,
            plan.source.epsilon,
            op.norm ? plan.decode_stream.values : plan.projection(plan.decode, {op.in, 0}),
            plan.projection(plan.decode, op.deltas),
            plan.decode_stream,
            node.out_norm,
            plan.feature(plan.decode, node.out)};
}

void launch_decode(const Gpu &gpu, const Plan &plan, int index, Purpose purpose, Bucket bucket) {
    const Node &node = plan.nodes[index];
    const int most_rows = bucket.rows;
    switch (node.kind) {
    case OP_LINEAR: launch_linear(gpu, plan, index, purpose, most_rows); break;
    case OP_MOE: launch_moe(gpu, plan, index, purpose, most_rows); break;
    case OP_ATTENTION:
    case OP_APPEND_KV: launch_attention(gpu, plan, node, purpose, bucket); break;
    case OP_DELTANET:
        deltanet_decode(gpu, deltanet_of(plan, plan.decode, node), plan.pass, most_rows, bucket.span_rows);
        break;
    case OP_HYPER_CONNECTION:
        hyper_connection_decode(gpu, hyper_connection_of(plan, plan.decode, node), plan.decode_stream, most_rows,
                                plan.sums, plan.factors);
        break;
    case OP_PLE_LOOKUP:
        copy_rows(gpu, Operand::plain(plan.ple_rows), most_rows, plan.ple_rows.stride,
                  plan.feature(plan.decode, index));
        break;
    case OP_PLE: ple_decode(gpu, ple_of(plan, plan.decode, node, plan.decode_stream), most_rows); break;
    case OP_MTP_INPUT: launch_mtp_input(gpu, plan, node, purpose, most_rows); break;
    case OP_AUX_HIDDEN: launch_aux_hidden(gpu, plan, plan.decode, node, plan.decode_stream.values, most_rows); break;
    case OP_DYNAMIC_CONV: dynamic_conv(gpu, dynamic_conv_of(plan, node), most_rows); break;
    case OP_EMBED:
    case OP_SELECT:
    case OP_LAYER_NORM:
    case OP_ENCODER_ATTENTION:
    case OP_PATCHES:
    case OP_BLOCK_INPUT:
    case OP_TOP_K:
    case OP_SAMPLE: break;
    }
}

void launch_draft_lm_head(const Gpu &gpu, const Plan &plan, stage_kind stage, int most_rows, int n_tokens) {
    Gemv p = gemv_of(plan, plan.stage(stage).first, Purpose::MTP, most_rows);
    p.parts[0].weights.outputs = n_tokens;
    gemv(gpu, p);
}

void launch_selector(const Gpu &gpu, const Plan &plan, int most_rows, Rows<float> projected) {
    Gemv p = gemv_of(plan, plan.stage(STAGE_DFLASH_SELECTOR).first, Purpose::DFLASH, most_rows);
    p.parts[0].projection = projected;
    gemv(gpu, p);
}
