/* Loads a program's weights into MLX's arrays, and estimates the memory that it needs. */
#include "backend/mlx/plan.h"

static std::vector<Parts> matmuls_of(const moe_op &op) {
    std::vector<const matrix *> gates, ups, downs;
    for (const expert *e = op.routed; e < op.routed + op.n_experts; e++)
        gates.push_back(e->gate), ups.push_back(e->up), downs.push_back(e->down);
    if (!op.shared_gate) return {Parts{{op.router}}, Parts{gates, ups}, Parts{downs}};
    return {Parts{{op.router}},
            Parts{gates, ups},
            Parts{downs},
            Parts{{op.shared_gate}},
            Parts{{op.shared.gate}, {op.shared.up}},
            Parts{{op.shared.down}}};
}

static std::vector<Parts> matmuls_of(const op &o) {
    if (o.kind == OP_MOE) return matmuls_of(o.moe);
    std::vector<Parts> matmuls;
    const auto add = [&](const matrix *m) {
        if (m) matmuls.push_back(Parts{{m}});
    };
    if (o.kind == OP_EMBED) add(o.embed.table), add(o.embed.positions), add(o.embed.types);
    if (o.kind == OP_MTP_INPUT) add(o.mtp_input.fc);
    if (o.kind == OP_HYPER_CONNECTION)
        add(o.hyper_connection.down), add(o.hyper_connection.up), add(o.hyper_connection.inject);
    if (o.kind == OP_LINEAR) matmuls.emplace_back();
    for (int i = 0; o.kind == OP_LINEAR && i < o.linear.n_parts; i++) matmuls[0].push_back({o.linear.parts[i]});
    return matmuls;
}

static std::optional<RecurrentState> blank_recurrent_state(const program &source, const op &o, mx::Dtype type) {
    if (o.kind == OP_DELTANET) return DeltaNet::blank(source, o.deltanet, type);
    const int history = o.kind == OP_PLE ? PLE_HISTORY : o.kind == OP_MTP_INPUT ? 1 : 0;
    if (!history) return {};
    return RecurrentState{history, mx::zeros({history, source.values[o.out].width}, type)};
}

/* Each append_kv op writes to the layer of the one attention that names it. */
Kv::Layers Plan::kv_layers(const program &source) {
    Kv::Layers layers;
    for (const op &o : std::span(source.ops, source.n_ops))
        if (o.kind == OP_ATTENTION) layers.push_back(&o.attention);
    return layers;
}

State Plan::blank_state(const program &source, mx::Dtype type) {
    State state;
    for (int i = 0; i < source.n_ops; i++)
        if (auto recurrent = blank_recurrent_state(source, source.ops[i], type)) state.push_back(*recurrent);
    return state;
}

/* Estimates an op's scratch, since MLX allocates as it goes: several arrays as large as the largest that the op
 * makes. */
static size_t working_bytes(const program &source, const op &o, const limits &bounds, mx::Dtype type) {
    if (o.kind == OP_SAMPLE || o.kind == OP_TOP_K)
        return 3 * bytes_of({bounds.out_rows, o.sample.n_tokens}, mx::float32);
    const value &out = source.values[o.out];
    size_t bytes = out.selected ? 0 : 8 * bytes_of({bounds.rows, out.width}, type);
    if (o.kind == OP_MOE) bytes *= o.moe.n_active;
    if (o.kind != OP_ATTENTION && o.kind != OP_ENCODER_ATTENTION) return bytes;
    return bytes + 2 * type.size() * MIN(MAX_SCORES, (int64_t)o.attention.heads * bounds.rows * bounds.context);
}

footprint Plan::measure(const program &source, const limits &bounds, const ComputeMode &mode) {
    const mx::Dtype type = mode.type;
    const Kv kv(kv_layers(source), mode, bounds);
    footprint size = {.page = kv.page_bytes()};
    std::map<Parts, size_t> matmuls;
    for (int i = 0; i < source.n_ops; i++) {
        for (const Parts &parts : matmuls_of(source.ops[i])) matmuls[parts] = Weights::bytes(parts, mode);
        size.scratch = MAX(size.scratch, working_bytes(source, source.ops[i], bounds, type));
    }
    for (const auto &[parts, bytes] : matmuls) size.weights += bytes;
    for (const RecurrentState &recurrent : blank_state(source, type)) {
        size.snapshot += recurrent.past.nbytes() + (recurrent.matrix ? recurrent.matrix->nbytes() : 0);
        size.state += recurrent.past.nbytes() / recurrent.history * bounds.draft;
    }
    size.state += size.snapshot;
    size.scratch += kv.copy_budget() + size.state * bounds.slots; /* a step makes a new state */
    size.scratch = MAX(size.scratch, kv.growth_bytes());          /* the pool grows between steps */
    return size;
}

Plan::Plan(const program &p, const ComputeMode &how, int threads, KernelTrials &trials) : source(p), mode(how) {
    std::map<Parts, Weights> loaded; /* the embedding and the LM heads may be one matrix */
    for (int i = 0, layers = 0, states = 0; i < source.n_ops; i++) {
        const op &o = source.ops[i];
        Node &node = nodes.emplace_back(Node{.layer = o.kind == OP_ATTENTION ? layers : -1, .recurrent = states});
        for (const Parts &parts : matmuls_of(o))
            node.weights.push_back(loaded.try_emplace(parts, parts, mode, threads, staging).first->second);
        if (o.kind == OP_DELTANET) node.deltanet.emplace(source, o.deltanet, mode, staging);
        if (node.deltanet && node.deltanet->has_kernel() && !trials.passes(*node.deltanet))
            node.deltanet->drop_kernel();
        if (o.kind == OP_ATTENTION) node.kernel_use = trials.use_for(o.attention), layers++;
        if (o.kind == OP_ATTENTION && o.attention.cache) {
            assert(nodes[o.attention.cache].layer < 0);
            nodes[o.attention.cache].layer = node.layer;
        }
        states += blank_recurrent_state(source, o, mode.type).has_value();
    }
    for (const auto &[parts, weights] : loaded) requantized_bytes += Weights::requantized_bytes(parts, mode);
    staging.release();
}

bool Plan::needs_sdpa(const span &s) const {
    span draft = s; /* the drafter takes its rows one by one */
    draft.n_rows = 1;
    for (int i = 0; i < source.n_ops; i++) {
        const op &o = source.ops[i];
        const bool drafts = stage_contains(source.stages[STAGE_MTP], i);
        if (o.kind != OP_ATTENTION || (drafts && !s.drafted) || span_is_block(&s) != (o.attention.cache != 0)) continue;
        if (!nodes[i].kernel_use.takes(o.attention, drafts ? draft : s, false)) return true;
    }
    return false;
}

const array &Plan::constant(const float *values, const mx::Shape &shape) {
    const std::pair key(values, shape.size());
    if (auto known = constants.find(key); known != constants.end()) return known->second;
    return constants.emplace(key, staging.floats(values, shape, mode.type)).first->second;
}

const array &Plan::periods(const attention_op &op) {
    if (auto known = rope_periods.find(&op); known != rope_periods.end()) return known->second;
    std::vector<float> values;
    for (int i = 0; i < op.rope_pairs; i++) values.push_back(1 / op.frequencies[i]);
    return rope_periods.emplace(&op, staging.floats(values.data(), {op.rope_pairs})).first->second;
}
