/* Gives one op of a plan its operands and launches its kernels, for decode or for prefill. executor.cu launches embed,
 * select and sample itself. */
#pragma once

#include "backend/cuda/ops/dflash.cuh"
#include "backend/cuda/plan.cuh"

/* Says why an op runs. The MTP drafter runs after the trunk only to fill its KV cache, or on its own to draft. */
enum class Purpose { TRUNK, MTP_KV, MTP, DFLASH };

/* The most rows that a decode pass may have, in all and in one span that is no DFlash block. */
struct Bucket {
    int rows, span_rows;
};

void launch_decode(const Gpu &gpu, const Plan &plan, int index, Purpose purpose, Bucket bucket);

/* Launches a drafter's LM head, which is that stage, for only the first `n_tokens` of its outputs. */
void launch_draft_lm_head(const Gpu &gpu, const Plan &plan, stage_kind stage, int most_rows, int n_tokens);

/* Launches DFlash's selector, with its results going to `projected`. */
void launch_selector(const Gpu &gpu, const Plan &plan, int most_rows, Rows<float> projected);

/* A prefill pass, with the batch's span for each of its own. */
struct Prefill {
    Pass pass;
    const span *chunks;

    int n_out() const {
        int n = 0;
        for (int i = 0; i < pass.n_spans; i++) n += chunks[i].n_out;
        return n;
    }
};

void launch_prefill(const Gpu &gpu, const Plan &plan, int index, const Prefill &prefill);

/* Launches any op of an encoder but embed. Select puts the texts' output rows one after another. */
void launch_encoder(const Gpu &gpu, const Plan &plan, int index, const Prefill &texts);

/* Returns a prefill feature as a GEMM's inputs. Only SwiGLU's are not plain rows. */
inline PackedRows packed_feature(const Gpu &gpu, const Plan &plan, int value, int n_rows) {
    const Operand rows = plan.feature(plan.prefill, value);
    if (cuda_is_packed(&plan.source, value)) return {(uint4 *)rows.first, n_rows, plan.quantized};
    return pack_rows(gpu, rows, plan.source.values[value].width, plan.packed_rows(n_rows));
}

/* Launches any op of a vision tower, for the image of the span. */
void launch_vision(const Gpu &gpu, const Plan &plan, int index, const span &s);

/* Follows the launches of each part of the tower. After the last, it waits and copies back the span's `hidden`. */
void receive_vision(const Gpu &gpu, const Plan &plan, const span &s, op_range part);

/* The functions below gather an op's operands, in the same way for decode and for prefill. */

template <class T>
Attention<T> attention_of(const Plan &plan, const Values<T> &values, const Node &node) {
    attention_op op = node.attention;
    if (node.kind == OP_APPEND_KV) op.heads = 0, op.q = op.k;
    return {{op, plan.source.epsilon, plan.pass, plan.slots.pages, node.page_offset, plan.queries, plan.index,
             plan.bounds.kv == KV_Q8},
            plan.projection(values, op.q),
            plan.projection(values, op.k),
            plan.projection(values, op.v),
            op.indexer.heads ? plan.projection(values, op.indexer.qk) : Rows<T>{},
            plan.feature(values, node.out)};
}

template <class T>
void launch_aux_hidden(const Gpu &gpu, const Plan &plan, const Values<T> &values, const Node &node, Rows<float> stream,
                       int rows) {
    aux_hidden(gpu, stream, rows, plan.source.hc_streams, plan.source.hidden_size, plan.feature(values, node.out),
               node.aux_hidden.offset);
}

template <class T>
Deltanet<T> deltanet_of(const Plan &plan, const Values<T> &values, const Node &node) {
    const deltanet_op &op = node.deltanet;
    const auto rows = [&](view v) { return plan.projection(values, v); };
    return {op,         node.state, plan.source.epsilon, rows(op.qkv),
            rows(op.z), rows(op.a), rows(op.b),          plan.feature(values, node.out)};
}

template <class T>
HyperConnection hyper_connection_of(const Plan &plan, const Values<T> &values, const Node &node) {
    return {node.weights,        node.up,    plan.nodes[node.hyper_connection.in].out_norm,
            plan.source.epsilon, plan.gains, plan.feature(values, node.out)};
}

template <class T>
Ple<T> ple_of(const Plan &plan, const Values<T> &values, const Node &node, const DecodeStream &stream) {
    return {node.ple,
            node.state,
            plan.gains.hc_streams,
            plan.gains.width,
            plan.source.epsilon,
            plan.pass,
            plan.projection(values, node.ple.key),
            plan.projection(values, node.ple.value),
            stream,
            node.out_norm,
            plan.factors};
}

template <class T>
MtpInput mtp_input_of(const Plan &plan, const Values<T> &values, const Node &node, Rows<float> stream) {
    MtpInput mtp_input = {node.mtp_input,    node.state, plan.embedding(), plan.source.epsilon, plan.pass,
                          plan.slots.tokens, stream};
    std::copy_n(values.mtp_operands, MAX_HC_STREAMS, mtp_input.out);
    return mtp_input;
}

inline Moe moe_of(const Plan &plan, const Node &node, Operand in) {
    const moe_op &op = node.moe;
    return {op.n_experts,       op.n_active, op.n_active + (op.shared_gate ? 1 : 0), op.softmax_over_all, plan.sums, in,
            plan.expert_hidden, plan.gains};
}
