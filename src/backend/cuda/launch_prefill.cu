/* Launches each op's prefill kernels: GEMMs, FlashAttention, chunked DeltaNet and grouped MoE GEMMs. */
#include "backend/cuda/launch.cuh"

/* Returns whether an op is a linear that finds its inputs packed by the one before it. */
static bool shares_inputs(const Plan &plan, int index) {
    const Node &node = plan.nodes[index], &before = plan.nodes[index - 1];
    return node.kind == OP_LINEAR && before.kind == OP_LINEAR && node.linear.in == before.linear.in &&
           node.linear.norm == before.linear.norm && !cuda_is_packed(&plan.source, node.linear.in);
}

namespace {
/* GEMMs and row-wise kernels take all the rows of the pass. Those that mix rows are launched span by span. */
struct Launcher {
    const Gpu &gpu;
    const Plan &plan;
    const Node &node;
    const Prefill &prefill;
    const int n_rows = prefill.pass.n_rows;
    const PackedRows packed = plan.packed_rows(n_rows);

    template <class F>
    void for_each_chunk(F f) const {
        for (int i = 0; i < prefill.pass.n_spans; i++) f(prefill.pass.spans[i], prefill.chunks[i]);
    }

    /* `store(end)` puts the history of the span's rows before `end` into the slot's ring. This has it do so for each
     * snapshot point, whose snapshot gets a copy, and for the end of the span. */
    template <class F>
    void keep_history(const span &chunk, F store) const {
        for (int i = 0; i < chunk.n_snapshot_points; i++) {
            const snapshot_point point = chunk.snapshot_points[i];
            store(point.pos - chunk.pos);
            state_snapshot_history(gpu, node.state, chunk.slot, point.pos, plan.snapshot(point.snapshot));
        }
        store(chunk.n_rows);
    }

    /* A DFlash drafter has one stream, even after a trunk with several. */
    Rows<float> stream() const {
        return {plan.stream.first, plan.in_dflash(node.out) ? plan.source.hidden_size : plan.stream.stride};
    }

    PackedRows input(int value, bool normed) const {
        if (shares_inputs(plan, node.out)) return packed;
        if (!normed) return packed_feature(gpu, plan, value, n_rows);
        return pack_normalized(gpu, stream(), node.weights.inputs, plan.nodes[value].out_norm, plan.source.epsilon,
                               packed);
    }

    void add_gemm(PackedRows in, const Gains &gains) const {
        if (gains.hc_streams == 1) return gemm(gpu, node.weights, in, GemmOutput::added_to(plan.stream));
        gemm(gpu, node.weights, in, GemmOutput::of(plan.moe.results));
        add_results(gpu, plan.stream, n_rows, gains, plan.moe.results);
    }

    void swiglu(PackedRows in) const {
        const PackedRows out = packed_feature(gpu, plan, node.out, n_rows);
        gemm(gpu, node.weights, in, GemmOutput::packed(node.up.data ? GemmOutput::GATE : GemmOutput::SWIGLU, out));
        if (node.up.data) gemm(gpu, node.up, in, GemmOutput::packed(GemmOutput::UP, out));
    }

    void linear() const {
        const linear_op &op = node.linear;
        const PackedRows in = input(op.in, op.norm);
        if (op.residual != NO_VALUE) add_gemm(in, plan.gains);
        else if (op.swiglu) swiglu(in);
        else if (op.to_stream) gemm(gpu, node.weights, in, GemmOutput::of(stream()));
        else gemm(gpu, node.weights, in, GemmOutput::of(plan.projection(plan.prefill, {node.out, 0}), op.bias));
    }

    void moe() const {
        const PackedRows in = input(node.moe.in, node.moe.norm);
        gemm(gpu, node.weights, in, GemmOutput::of(plan.sums));
        const Moe x = moe_of(plan, node, {});
        if (plan.expert_cache) plan.expert_cache->before_prefill(gpu, node.out, x, plan.pass, n_rows);
        moe_prefill(gpu, x, node.stacks, in, plan.stream, plan.moe);
    }

    void attention(bool kv_only) const {
        const Attention<bf16> a = attention_of(plan, plan.prefill, node);
        attention_append(gpu, a, n_rows);
        if (!kv_only) for_each_chunk([&](const Span &s, const span &) { attend_prefill(gpu, a, s, plan.partials); });
    }

    void deltanet(const Span &s, const span &chunk) const {
        if (s.fold.n) deltanet_commit(gpu, node.state, s);
        DeltanetSnapshots snapshots = {chunk.n_snapshot_points};
        for (int i = 0; i < snapshots.n; i++) {
            snapshots.rows[i] = chunk.snapshot_points[i].pos - chunk.pos;
            snapshots.matrices[i] = node.state.matrices_in(plan.snapshot(chunk.snapshot_points[i].snapshot));
        }
        const DeltanetPrefill d = {deltanet_of(plan, plan.prefill, node), s};
        deltanet_prefill(gpu, d, plan.chunks, snapshots);
        keep_history(chunk, [&](int end) { deltanet_store_history(gpu, d, end); });
    }

    void ple() const {
        const Ple<bf16> r = ple_of(plan, plan.prefill, node, {plan.stream});
        ple_prefill(gpu, r, n_rows);
        for_each_chunk([&](const Span &s, const span &chunk) {
            keep_history(chunk, [&](int end) { ple_store_history(gpu, r, s, end); });
        });
    }

    void mtp_input() const {
        const MtpInput j = mtp_input_of(plan, plan.prefill, node, plan.stream);
        mtp_input_prefill(gpu, j, n_rows);
        for_each_chunk([&](const Span &s, const span &chunk) {
            keep_history(chunk, [&](int end) { mtp_input_store_hidden(gpu, j, s, end); });
        });
        gpu.clear(plan.stream.first, sizeof(float) * n_rows * plan.stream.stride);
        for (int hc_stream = 0; hc_stream < plan.source.hc_streams; hc_stream++)
            add_gemm(pack_rows(gpu, j.out[hc_stream], node.weights.inputs, packed), plan.only_hc_stream[hc_stream]);
    }
};
} // namespace

void launch_prefill(const Gpu &gpu, const Plan &plan, int index, const Prefill &prefill) {
    const Node &node = plan.nodes[index];
    const Launcher launcher = {gpu, plan, node, prefill};
    switch (node.kind) {
    case OP_LINEAR: launcher.linear(); break;
    case OP_MOE: launcher.moe(); break;
    case OP_ATTENTION: launcher.attention(stage_contains(plan.stage(STAGE_MTP_KV), index)); break;
    case OP_DELTANET:
        launcher.for_each_chunk([&](const Span &s, const span &chunk) { launcher.deltanet(s, chunk); });
        break;
    case OP_HYPER_CONNECTION:
        hyper_connection_prefill(gpu, hyper_connection_of(plan, plan.prefill, node), plan.stream, launcher.n_rows,
                                 {plan.normalized, plan.hc_gates, plan.sums, plan.hc_hidden, launcher.packed});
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
