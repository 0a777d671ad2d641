/* Launches an encoder's ops: GEMMs with their epilogues, LayerNorm, and non-causal FlashAttention for each text. */
#include "backend/cuda/launch.cuh"

/* The sums stay f32 until after GELU, so that a result is rounded once. */
static void launch_encoder_linear(const Gpu &gpu, const Plan &plan, const Node &node, int n_rows) {
    const linear_op &op = node.linear;
    const PackedRows in = packed_feature(gpu, plan, op.in, n_rows);
    if (op.residual != NO_VALUE)
        return gemm(gpu, node.weights, in, GemmOutput::added_to(plan.encoder_stream(node.out), op.bias));
    const Operand out = plan.prefill_operand(node.out);
    if (!op.gelu) return gemm(gpu, node.weights, in, GemmOutput::of(Rows<bf16>{out.first, out.row_stride}, op.bias));
    gemm(gpu, node.weights, in, GemmOutput::of(plan.sums, op.bias));
    apply_gelu(gpu, op.gelu, plan.sums, n_rows, node.weights.outputs, out);
}

static void launch_encoder_attention(const Gpu &gpu, const Plan &plan, const Node &node, const Span &text) {
    const attention_op &op = node.attention;
    const auto rows = [&](view v) { return plan.projection(plan.prefill, v).from_row(text.first_row); };
    encoder_attention(gpu, {op, text, rows(op.q), rows(op.k), rows(op.v),
                            plan.feature(plan.prefill, node.out).from_row(text.first_row)});
}

static void select_outputs(const Gpu &gpu, const Plan &plan, const Node &node, const Prefill &texts) {
    const Rows<float> in = plan.encoder_stream(node.select.in), out = plan.encoder_stream(node.out);
    for (int i = 0, row = 0; i < texts.pass.n_spans; row += texts.chunks[i++].n_out) {
        const Span &text = texts.pass.spans[i];
        const int n_out = texts.chunks[i].n_out;
        if (n_out) gpu.copy(out[row], in[text.first_row + text.n_rows - n_out], sizeof(float) * n_out * in.stride);
    }
}

void launch_encoder(const Gpu &gpu, const Plan &plan, int index, const Prefill &texts) {
    const Node &node = plan.nodes[index];
    const value &out = plan.source.values[index];
    const int n_rows = out.selected ? texts.n_out() : texts.pass.n_rows;
    if (node.kind == OP_LINEAR && node.linear.swiglu) {
        launch_prefill(gpu, plan, index, texts);
    } else if (node.kind == OP_LINEAR) {
        launch_encoder_linear(gpu, plan, node, n_rows);
    } else if (node.kind == OP_LAYER_NORM) {
        const layer_norm_op &op = node.layer_norm;
        layer_norm(gpu,
                   {op.weight, op.bias, out.width, plan.source.epsilon, plan.encoder_stream(op.in),
                    plan.encoder_stream(index), plan.feature(plan.prefill, index)},
                   n_rows);
    } else if (node.kind == OP_ENCODER_ATTENTION) {
        for (int i = 0; i < texts.pass.n_spans; i++) launch_encoder_attention(gpu, plan, node, texts.pass.spans[i]);
    } else {
        assert(node.kind == OP_SELECT);
        select_outputs(gpu, plan, node, texts);
    }
}
