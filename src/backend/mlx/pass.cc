/* The ops of program.h as MLX's ops: matmuls, MoE, DeltaNet, hyper-connections, PLE and MTP. attention.cc has
 * attention, dflash.cc the ops of DFlash, and encoder.cc those of encoders. */
#include "backend/mlx/pass.h"

/* A command buffer holds all its temporaries until it is done. If buffers may be longer than Metal's usual limit, as
 * CUDA's graphs are, a pass of more rows than these is evaluated block by block. */
constexpr int USUAL_BUFFER_SIZE = 50, ROWS_IN_ONE_GRAPH = 64;

void Store::add_states(Spans spans, Arrays &to) {
    const auto add = [&](array &x) { to.push_back(x); };
    for (const span &s : spans) {
        for_each_array(sequences[s.slot].state, add);
        for (int i = 0; i < s.n_snapshot_points; i++) for_each_array(snapshots[s.snapshot_points[i].snapshot], add);
    }
}

const std::vector<int> &Sequence::tokens() {
    if (!latest) return known;
    const int *first = on_host<int>(*latest);
    known.insert(known.end(), first, first + latest->size());
    latest.reset();
    return known;
}

Pass::Pass(Plan &p, Store &kept, const step_pass &work, array rows, double *seconds)
    : plan(p), store(kept), planned(work), spans(work.spans, work.n_spans), tokens(std::move(rows)),
      op_seconds(seconds), values(plan.source.n_ops) {}

array Pass::normed(const array &x, const float *norm) {
    return norm ? mx::fast::rms_norm(x, plan.constant(norm, {x.shape(-1)}), plan.source.epsilon) : x;
}

/* Applies RMSNorm to each hyper-connection stream on its own, and returns [rows, hc_streams, width]. */
array Pass::hc_normed(const array &x, const float *norm) {
    const array hc_streams = mx::reshape(x, {x.shape(0), plan.source.hc_streams, -1});
    return mx::fast::rms_norm(hc_streams, {}, plan.source.epsilon) *
           plan.constant(norm, {hc_streams.shape(1), hc_streams.shape(2)});
}

array Pass::swiglu(const array &both) {
    return plan.mode.apply(silu_times, mx::split(both, 2, -1));
}

array Pass::added(const array &y, int residual) {
    const array &stream = (*this)[residual];
    if (stream.shape(1) == y.shape(1)) return stream + y;
    return stream + mx::reshape(*gains * mx::expand_dims(y, 1), stream.shape());
}

/* Calls advance(recurrent, rows, n_draft) for each span, stopping at its snapshot points to take snapshots. */
template <class F>
array Pass::in_sequence(const Node &node, const array &rows, F advance) {
    Arrays results;
    int row = 0;
    for (const span &s : spans) {
        RecurrentState &recurrent = store.sequences[s.slot].state[node.recurrent];
        for (int i = 0, pos = s.pos; pos < s.pos + s.n_rows; i++) {
            const int n = (i < s.n_snapshot_points ? s.snapshot_points[i].pos : s.pos + s.n_rows) - pos;
            results.push_back(advance(recurrent, cut(rows, 0, row, n), s.n_draft));
            if (i < s.n_snapshot_points) store.snapshots[s.snapshot_points[i].snapshot][node.recurrent] = recurrent;
            pos += n;
            row += n;
        }
    }
    return mx::concatenate(results, 0);
}

/* Returns the embeddings of the pass's tokens: [rows, hidden_size]. */
array Pass::embed() {
    return plan.nodes[plan.source.stages[STAGE_EMBED].first].weights[0].look_up(tokens, plan.mode.type);
}

/* Returns the embeddings with the spans' input rows in their places. */
array Pass::with_inputs(array embeddings) const {
    const int width = embeddings.shape(1);
    int start = 0;
    for (const span &s : spans) {
        for (const input_rows &in : std::span(s.inputs, s.n_inputs))
            embeddings = mx::slice_update(embeddings, array(in.rows, {in.n, width}, embeddings.dtype()),
                                          mx::Shape{start + in.first, 0}, {start + in.first + in.n, width});
        start += s.n_rows;
    }
    return embeddings;
}

array Pass::linear(const linear_op &op, const Node &node, bool is_lm_head) {
    const array x = normed((*this)[op.in], op.norm);
    if (is_lm_head && lm_head_rows) return node.weights[0].first_rows(lm_head_rows).times(x);
    array y = node.weights[0].times(x);
    if (op.bias) y = y + plan.constant(op.bias, {y.shape(1)});
    if (op.swiglu) return swiglu(y);
    if (op.gelu) return activated(y, op.gelu);
    return op.residual != NO_VALUE ? added(y, op.residual) : y;
}

/* Takes x [rows, cols] through the experts `chosen` [rows, n], and returns [rows, n, cols]. */
array Pass::routed(const array &x, const array &chosen, const Node &node) {
    const int rows = x.shape(0), n = chosen.shape(1);
    const Weights &gate_up = node.weights[MOE_GATE_UP], &down = node.weights[MOE_DOWN];
    if (!gate_up.gains_from_sorting(rows * n)) {
        if (!expert_rows || expert_rows->of_features.shape() != chosen.shape()) {
            const array numbers = mx::reshape(mx::arange(rows * n, mx::uint32), {rows, n});
            expert_rows = {mx::floor_divide(numbers, array(n, mx::uint32)), numbers};
        }
        const array features = swiglu(gate_up.times(mx::expand_dims(x, 1), chosen, expert_rows->of_input));
        return mx::squeeze(down.times(features, chosen, expert_rows->of_features), 2);
    }
    const array uses = mx::flatten(chosen), order = mx::argsort(uses);
    const array in = mx::take(mx::expand_dims(x, 1), mx::floor_divide(order, array(n, mx::uint32)), 0);
    const array ids = mx::take(uses, order), out = down.times(swiglu(gate_up.times(in, ids, {})), ids, {});
    return mx::reshape(mx::take(out, mx::argsort(order), 0), {rows, n, -1});
}

/* Turns router logits into keys that sort the best first. A NaN gets x[1], minus infinity, so that it is chosen and
 * reaches the result. Left as it is, it would sort last and be lost. */
static Arrays routing_keys(const Arrays &x) {
    return {mx::where(mx::isnan(x[0]), x[1], -x[0])};
}

/* Adds x[2], the shared expert's result, gated by x[1], to the routed experts' x[0]. */
static Arrays with_shared(const Arrays &x) {
    return {x[0] + mx::sigmoid(x[1]) * x[2]};
}

static Arrays with_shared_and_residual(const Arrays &x) {
    return {x[3] + with_shared(x)[0]};
}

array Pass::moe(const moe_op &op, const Node &node) {
    const array x = normed((*this)[op.in], op.norm), logits = node.weights[MOE_ROUTER].times(x);
    const array keys = plan.mode.apply(routing_keys, {logits, like(logits, -INFINITY)});
    const array chosen = cut(mx::argsort(keys, 1), 1, 0, op.n_active); /* the sort is stable */
    const auto softmax = [](const array &scores) { return mx::softmax(scores, 1, /* in float32 */ true); };
    const array shares = op.softmax_over_all ? mx::take_along_axis(softmax(logits), chosen, 1)
                                             : softmax(mx::take_along_axis(logits, chosen, 1));
    const array y = mx::squeeze(mx::matmul(mx::expand_dims(shares, 1), routed(x, chosen, node)), 1);
    if (!op.shared_gate) return added(y, op.residual);
    const array shared = node.weights[SHARED_DOWN].times(swiglu(node.weights[SHARED_GATE_UP].times(x)));
    const array gate = node.weights[SHARED_GATE].times(x);
    if (plan.source.hc_streams > 1) return added(plan.mode.apply(with_shared, {y, gate, shared}), op.residual);
    return plan.mode.apply(with_shared_and_residual, {y, gate, shared, (*this)[op.residual]});
}

array Pass::deltanet(const deltanet_op &op, const Node &node) {
    const array input =
        DeltaNet::shares_projection(op)
            ? (*this)[op.qkv.value]
            : mx::concatenate({viewed(op.qkv, deltanet_channels(&op)), viewed(op.z, op.value_heads * op.value_dim),
                               viewed(op.a, op.value_heads), viewed(op.b, op.value_heads)},
                              1);
    return in_sequence(node, input, [&](RecurrentState &recurrent, const array &rows, int n_draft) {
        return node.deltanet->advance(recurrent, rows, n_draft);
    });
}

array Pass::hyper_connection(const hyper_connection_op &op, const Node &node) {
    const array hc_streams = hc_normed((*this)[op.in], op.norm), n = mx::flatten(hc_streams, 1, 2);
    const array count = like(n, plan.source.hc_streams);
    if (op.inject) gains = mx::expand_dims(like(n, 2) * mx::sigmoid(node.weights[HC_INJECT].times(n) / count), 2);
    const array narrow = plan.mode.apply(silu, {node.weights[HC_DOWN].times(n) / count});
    const array blend = plan.mode.apply(sigmoid_times, {node.weights[HC_UP].times(narrow), n});
    return mx::mean(mx::reshape(blend, hc_streams.shape()), 1);
}

array Pass::ple_embeddings(const ple_lookup_op &op, int width) {
    std::vector<float> rows(tokens.size() * width);
    float *row = rows.data();
    for (const span &s : spans)
        for (int pos = s.pos; pos < s.pos + s.n_rows; pos++, row += width)
            ple_lookup(&op, store.sequences[s.slot].tokens().data(), pos, row);
    return array(rows.begin(), {tokens.shape(0), width}, plan.mode.type);
}

array Pass::ple(const ple_op &op, const Node &node) {
    const array &stream = (*this)[op.residual];
    const int channels = stream.shape(1), width = channels / plan.source.hc_streams;
    const array key = mx::astype(hc_normed(viewed(op.key, channels), op.key_norm), mx::float32);
    const array agreement = mx::sum(key * hc_normed(stream, op.query_norm), 2, true) / sqrtf(width);
    const array gate = mx::sigmoid(mx::sign(agreement) * mx::sqrt(mx::maximum(mx::abs(agreement), array(1e-6f))));
    const array update = mx::astype(gate, plan.mode.type) * mx::expand_dims(viewed(op.value, width), 1);

    const array &taps = plan.constant(op.conv, {channels, CONV_TAPS, 1});
    const array y = mx::reshape(hc_normed(update, op.conv_norm), stream.shape());
    const array convolved = in_sequence(node, y, [&](RecurrentState &recurrent, const array &rows, int n_draft) {
        const array window = last_rows(recurrent.extend(rows, n_draft), PLE_HISTORY + rows.shape(0));
        return mx::squeeze(mx::conv1d(mx::expand_dims(window, 0), taps, 1, 0, PLE_NGRAM_TOKENS, channels), 0);
    });
    return stream + mx::reshape(update, stream.shape()) + plan.mode.apply(silu, {convolved});
}

array Pass::mtp_input(const mtp_input_op &op, const Node &node) {
    const auto one_earlier = [](RecurrentState &recurrent, const array &rows, int n_draft) {
        const array all = recurrent.extend(rows, n_draft);
        return cut(all, 0, all.shape(0) - rows.shape(0) - 1, rows.shape(0));
    };
    const array h =
        draft_hidden ? *draft_hidden : in_sequence(node, normed((*this)[op.hidden], op.trunk_norm), one_earlier);
    const array hc_streams = mx::reshape(normed(h, op.hidden_norm), {h.shape(0), plan.source.hc_streams, -1});
    const array embedding =
        mx::broadcast_to(mx::expand_dims(normed(embed(), op.embedding_norm), 1), hc_streams.shape());
    return mx::reshape(node.weights[0].times(mx::concatenate({embedding, hc_streams}, 2)), h.shape());
}

array Pass::select(const select_op &op) {
    if (op.merges) return mx::reshape((*this)[op.in], {-1, op.merges * (*this)[op.in].shape(1)});
    std::vector<int> rows;
    int end = 0;
    for (const span &s : spans) {
        end += s.n_rows;
        for (int row = end - s.n_out; row < end; row++) rows.push_back(row);
    }
    const int n = rows.size();
    if (rows.back() - rows.front() == n - 1) return cut((*this)[op.in], 0, rows.front(), n);
    return mx::take((*this)[op.in], array(rows.begin(), {n}), 0);
}

array Pass::output_of(int index) {
    const op &o = plan.source.ops[index];
    const Node &node = plan.nodes[index];
    switch (o.kind) {
    case OP_EMBED: {
        if (o.embed.grid_side) return interpolated(o.embed, node);
        const array rows = with_positions_and_types(with_inputs(embed()), o.embed, node);
        return mx::concatenate(Arrays(plan.source.hc_streams, rows), 1);
    }
    case OP_LINEAR: return linear(o.linear, node, program_is_draft_lm_head(&plan.source, index));
    case OP_MOE: return moe(o.moe, node);
    case OP_ATTENTION: return attention(index);
    case OP_DELTANET: return deltanet(o.deltanet, node);
    case OP_HYPER_CONNECTION: return hyper_connection(o.hyper_connection, node);
    case OP_PLE_LOOKUP: return ple_embeddings(o.ple_lookup, plan.source.values[index].width);
    case OP_PLE: return ple(o.ple, node);
    case OP_MTP_INPUT: return mtp_input(o.mtp_input, node);
    case OP_SELECT: return select(o.select);
    case OP_LAYER_NORM: return layer_norm(o.layer_norm);
    case OP_ENCODER_ATTENTION: return encoder_attention(o.attention);
    case OP_PATCHES: return patches(o.patches, plan.source.values[index].width);
    case OP_AUX_HIDDEN: return aux_hidden(o.aux_hidden, plan.source.values[index].width);
    case OP_BLOCK_INPUT: return block_input(o.block_input);
    case OP_DYNAMIC_CONV: return dynamic_conv(o.dynamic_conv);
    case OP_APPEND_KV:
    case OP_TOP_K:
    case OP_SAMPLE: break;
    }
    throw std::logic_error("the op has no value");
}

/* Starts evaluating the outputs and the recurrent state in the middle of a pass. Values up to `last_op` whose buffer
 * has passed to a later one are dead, and are released first. */
void Pass::start_up_to(int last_op, Arrays outputs) {
    const program &p = plan.source;
    std::vector<bool> taken(p.n_buffers);
    for (int i = last_op; i >= p.stages[STAGE_LAYERS].first; i--) {
        if (!values[i]) continue;
        if (taken[p.values[i].buffer]) values[i].reset();
        taken[p.values[i].buffer] = true;
    }
    store.add_states(spans, outputs);
    mx::async_eval(std::move(outputs));
}

/* Also waits for them, and for all earlier work. */
void Pass::finish_up_to(int last_op, Arrays outputs) {
    start_up_to(last_op, std::move(outputs));
    mx::synchronize();
}

/* Starts the layers up to an op that writes the stream, and waits for the block before, so that two at most hold
 * temporaries. */
void Pass::evaluate_block(int last_op) {
    start_up_to(last_op, {(*this)[last_op]});
    if (last_block) last_block->eval();
    last_block = (*this)[last_op];
}

void Pass::run_stage(stage s) {
    const stage layers = plan.source.stages[STAGE_LAYERS];
    const bool long_buffers = on_cuda() || mx::config::get(BUFFER_SIZE_LIMIT, 0) > USUAL_BUFFER_SIZE;
    const bool by_blocks = long_buffers && tokens.size() > ROWS_IN_ONE_GRAPH;
    for (int i = s.first; i < s.end; i++) {
        if (!part_contains(planned.part, i)) continue;
        const double start = op_seconds ? clock_seconds() : 0;
        if (plan.source.ops[i].kind == OP_APPEND_KV || (s.kv_only && i + 1 == s.end)) {
            append_kv(plan.source.ops[i].attention, plan.nodes[i]);
            continue;
        }
        values[i] = output_of(i);
        if (by_blocks && stage_contains(layers, i) && i + 1 < layers.end && plan.source.values[i].kind == VALUE_STREAM)
            evaluate_block(i);
        if (!op_seconds) continue;
        values[i]->eval();
        op_seconds[i] += clock_seconds() - start;
    }
}

void Pass::run() {
    for (int kind = 0; kind < N_STAGES; kind++)
        if (pass_runs(&planned, (stage_kind)kind) && kind != STAGE_SAMPLE && kind != STAGE_MTP_SAMPLE &&
            kind != STAGE_DFLASH_TOP_K)
            run_stage(plan.source.stages[kind]);
}
