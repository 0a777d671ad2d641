/* Launches a vision tower's ops for one image. */
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops/vision.cuh"

extern "C" {
#include "backend/cuda/planning.h"
}

static_assert(CUDA_TOWER_WIDTH == VisionNorm::MAX_WIDTH);

/* With thousands of rows, a pass over them costs a good part of a GEMM, so the next one's packing applies GELU. */
static void launch_vision_linear(const Gpu &gpu, const Plan &plan, const Node &node, int n_rows) {
    const linear_op &op = node.linear;
    const Node &before = plan.nodes[op.in];
    const PackedRows in =
        pack_rows(gpu, plan.feature(plan.prefill, op.in), node.weights.inputs, plan.packed_rows(n_rows),
                  before.kind == OP_LINEAR ? before.linear.gelu : GELU_NONE);
    if (op.residual != NO_VALUE) return gemm(gpu, node.weights, in, GemmOutput::added_to(plan.stream, op.bias));
    if (node.out == plan.stage(STAGE_FINAL_NORM).out)
        return gemm(gpu, node.weights, in, GemmOutput::of(plan.sums, op.bias));
    const Operand out = plan.prefill_operand(node.out);
    gemm(gpu, node.weights, in, GemmOutput::of(Rows<bf16>{out.first, out.row_stride}, op.bias));
}

/* The last LayerNorm writes the result of the select that follows it. */
static void launch_vision_norm(const Gpu &gpu, const Plan &plan, const Node &node, int n_rows) {
    const program &p = plan.source;
    const bool merges = node.out == plan.stage(STAGE_LAYERS).out;
    const Operand out = plan.feature(plan.prefill, merges ? plan.stage(STAGE_FINAL_NORM).first : node.out);
    vision_norm(gpu,
                {plan.stream, node.layer_norm.weight, node.layer_norm.bias, p.hidden_size, p.epsilon,
                 merges ? program_merges(&p) : 1, out},
                n_rows);
}

static void launch_vision_attention(const Gpu &gpu, const Plan &plan, const Node &node, int n_rows) {
    const auto rows = [&](view v) { return plan.projection(plan.prefill, v); };
    const attention_op &op = node.attention;
    vision_attention(gpu,
                     {op, plan.rope, n_rows, rows(op.q), rows(op.k), rows(op.v), plan.feature(plan.prefill, node.out)});
}

void launch_vision(const Gpu &gpu, const Plan &plan, int index, const span &s) {
    const Node &node = plan.nodes[index];
    const value &out = plan.source.values[index];
    const Image image = {plan.pixels, plan.rope, s.image.rows, s.image.cols};
    switch (node.kind) {
    case OP_EMBED:
        gpu.send(plan.rope, s.rope.axes, s.n_rows * sizeof *s.rope.axes);
        embed_positions(gpu, image, node.added.positions, node.embed.grid_side, out.width, plan.stream);
        break;
    case OP_PATCHES:
        gpu.send(plan.pixels, s.image.pixels, (size_t)s.n_rows * out.width);
        cut_patches(gpu, image, node.patches, plan.feature(plan.prefill, index));
        break;
    case OP_LINEAR: launch_vision_linear(gpu, plan, node, out.selected ? s.n_out : s.n_rows); break;
    case OP_LAYER_NORM: launch_vision_norm(gpu, plan, node, s.n_rows); break;
    case OP_ENCODER_ATTENTION: launch_vision_attention(gpu, plan, node, s.n_rows); break;
    default: assert(node.kind == OP_SELECT && plan.nodes[node.select.in].kind == OP_LAYER_NORM);
    }
}

/* A screenshot's rows are some 40 MB that the host has just allocated. Each part clears its share of them while the GPU
 * works, so that the final copy meets no page faults. */
void receive_vision(const Gpu &gpu, const Plan &plan, const span &s, op_range part) {
    const int n_ops = plan.source.n_ops, end = part.end ? part.end : n_ops;
    const size_t width = program_output_width(&plan.source);
    std::fill(s.hidden + width * (s.n_out * part.first / n_ops), s.hidden + width * (s.n_out * end / n_ops), 0.0f);
    if (end == n_ops) gpu.receive_rows(s.hidden, plan.sums, s.n_out, width);
}
