/* Launches each op's prefill kernels: GEMMs, FlashAttention, chunked DeltaNet and grouped MoE GEMMs. */
#include "backend/cuda/launch.cuh"

namespace {
struct Launcher {
    const Gpu &gpu;
    const Blas &blas;
    const Plan &plan;
    const Node &node;
    const PrefillChunk &chunk;
    const int n_rows = chunk.span.n_rows;

    /* `store(end)` puts the history of the rows before `end` into the slot's ring. This has it do so for each snapshot
     * point, whose snapshot gets a copy, and for the end of the span. */
    template <class F>
    void keep_history(F store) const {
        for (int i = 0; i < chunk.n_snapshot_points; i++) {
            const snapshot_point point = chunk.snapshot_points[i];
            store(point.pos - chunk.span.pos);
            state_snapshot_history(gpu, node.state, chunk.span.slot, point.pos, plan.snapshot(point.snapshot));
        }
        store(n_rows);
    }

    /* A DFlash drafter has one stream, even after a trunk with several. */
    template <class T>
    Rows<T> as_stream(Rows<T> rows) const {
        return {rows.first, plan.in_dflash(node.out) ? plan.source.hidden_size : rows.stride};
    }

    Operand input(int value, bool normed) const {
        if (!normed) return plan.feature(plan.prefill, value);
        normalize(gpu, as_stream(plan.stream), n_rows, 1, node.weights.inputs, plan.nodes[value].out_norm,
                  plan.source.epsilon, as_stream(plan.normalized));
        return Operand::plain(as_stream(plan.normalized));
    }

    void add_gemm(Operand in, const Gains &gains) const {
        Gemm g = {node.weights, in, n_rows};
        if (gains.hc_streams == 1) g.stream = plan.stream;
        else g.projection = plan.moe.results;
        blas.multiply(gpu, g);
        if (gains.hc_streams > 1) add_results(gpu, plan.stream, n_rows, gains, g.projection, 1, nullptr);
    }

    void linear() const {
        const linear_op &op = node.linear;
        Gemm g = {node.weights, input(op.in, op.norm), n_rows, op.bias};
        if (op.residual != NO_VALUE) return add_gemm(g.in, plan.gains);
        if (op.swiglu) g.swiglu = plan.feature(plan.prefill, node.out), g.up = node.up;
        else if (op.to_stream) g.wide_projection = as_stream(plan.stream);
        else g.projection = plan.projection(plan.prefill, {node.out, 0});
        blas.multiply(gpu, g);
    }

    void moe() const {
        Gemm router = {node.weights, input(node.moe.in, node.moe.norm), n_rows};
        router.wide_projection = plan.sums;
        blas.multiply(gpu, router);
        const Moe x = moe_of(plan, node, router.in);
        if (plan.expert_cache) plan.expert_cache->before_prefill(gpu, node.out, x, plan.pass, n_rows);
        moe_prefill(gpu, x, node.stacks, n_rows, plan.stream, plan.moe);
    }

    void attention(bool kv_only) const {
        attention_append(gpu, attention_of(plan, plan.prefill, node), n_rows);
        if (!kv_only) attend_prefill(gpu, attention_of(plan, plan.prefill, node), chunk.span, plan.partials);
    }

    void deltanet() const {
        if (chunk.span.fold.n) deltanet_commit(gpu, node.state, chunk.span);
        DeltanetSnapshots snapshots = {chunk.n_snapshot_points};
        for (int i = 0; i < snapshots.n; i++) {
            snapshots.rows[i] = chunk.snapshot_points[i].pos - chunk.span.pos;
            snapshots.matrices[i] = node.state.matrices_in(plan.snapshot(chunk.snapshot_points[i].snapshot));
        }
        const DeltanetPrefill d = {deltanet_of(plan, plan.prefill, node), chunk.span};
        deltanet_prefill(gpu, d, plan.chunks, snapshots);
        keep_history([&](int end) { deltanet_store_history(gpu, d, end); });
    }

    void ple() const {
        const Ple<bf16> r = ple_of(plan, plan.prefill, node, {plan.stream});
        ple_prefill(gpu, r, n_rows);
        keep_history([&](int end) { ple_store_history(gpu, r, end); });
    }

    void mtp_input() const {
        const MtpInput j = mtp_input_of(plan, plan.prefill, node, plan.stream);
        mtp_input_prefill(gpu, j, n_rows);
        keep_history([&](int end) { mtp_input_store_hidden(gpu, j, end); });
        gpu.clear(plan.stream.first, sizeof(float) * n_rows * plan.stream.stride);
        for (int hc_stream = 0; hc_stream < plan.source.hc_streams; hc_stream++)
            add_gemm(j.out[hc_stream], plan.only_hc_stream[hc_stream]);
    }
};
} // namespace

void launch_prefill(const Gpu &gpu, const Blas &blas, const Plan &plan, int index, const PrefillChunk &chunk) {
    const Node &node = plan.nodes[index];
    const Launcher launcher = {gpu, blas, plan, node, chunk};
    switch (node.kind) {
    case OP_LINEAR: launcher.linear(); break;
    case OP_MOE: launcher.moe(); break;
    case OP_ATTENTION: launcher.attention(stage_contains(plan.stage(STAGE_MTP_KV), index)); break;
    case OP_DELTANET: launcher.deltanet(); break;
    case OP_HYPER_CONNECTION:
        hyper_connection_prefill(gpu, blas, hyper_connection_of(plan, plan.prefill, node), plan.stream, launcher.n_rows,
                                 {plan.normalized, plan.gemm.gate_up, plan.sums, plan.hc_hidden});
        break;
    case OP_PLE_LOOKUP:
        copy_rows(gpu, Operand::plain(plan.ple_rows), launcher.n_rows, plan.ple_rows.stride,
                  plan.feature(plan.prefill, index));
        break;
    case OP_PLE: launcher.ple(); break;
    case OP_MTP_INPUT: launcher.mtp_input(); break;
    case OP_AUX_HIDDEN: launch_aux_hidden(gpu, plan, plan.prefill, node, plan.stream, launcher.n_rows); break;
    case OP_APPEND_KV: launcher.attention(true); break;
    case OP_EMBED:
    case OP_SELECT:
    case OP_LAYER_NORM:
    case OP_ENCODER_ATTENTION:
    case OP_PATCHES:
    case OP_BLOCK_INPUT:
    case OP_DYNAMIC_CONV:
    case OP_TOP_K:
    case OP_SAMPLE: break;
    }
}
