#include "backend/cuda/plan.cuh"

static void require_supported(const op &o) {
    const attention_op &a = o.attention;
    if (o.kind == OP_ATTENTION && a.head_dim != 64 && a.head_dim != 128 && a.head_dim != 256)
        throw Failure("attention heads must be 64, 128 or 256 wide, not " + std::to_string(a.head_dim) +
                      "; use --device cpu");
    if (o.kind == OP_ATTENTION && a.heads / a.kv_heads > MAX_QUERY_GROUP)
        throw Failure("at most 16 query heads may share a KV head; use --device cpu");
    if (o.kind == OP_DELTANET && (o.deltanet.key_dim != HEAD || o.deltanet.value_dim != HEAD))
        throw Failure("DeltaNet's heads must be 128 wide; use --device cpu");
}

Plan::Plan(const program &source, const limits &bounds) : source(source), bounds(bounds), slots{} {
    Arena weights, scratch;
    lay_out_weights(weights, nullptr);
    lay_out_scratch(scratch);
    size.weights = weights.used;
    size.scratch = scratch.used;
}

/* With a GPU, it also uploads the vectors. The arena pads each with zeros to whole tiles. */
void Plan::lay_out_weights(Arena &arena, const Gpu *gpu) {
    const auto move = [&](const float *&vector, size_t n) {
        float *copy = vector ? arena.take<float>(n) : nullptr;
        if (copy) gpu->send(copy, vector, n * sizeof(float));
        vector = copy;
    };
    const auto place = [&](const matrix *m, int outputs) {
        Tiles tiles = {nullptr, m->layout, outputs, m->cols};
        tiles.data = arena.take<char>(tiles.bytes());
        return tiles;
    };
    const int tied_head = program_tied_head(&source);
    nodes.clear();
    size.page = size.state = 0;
    for (int i = 0; i < source.n_ops; i++) {
        Node node = {source.ops[i]};
        if (node.kind != OP_SAMPLE && source.values[i].kind == VALUE_STREAM) {
            node.out_norm = program_norm_of(&source, i);
            move(node.out_norm, source.values[i].width);
        }
        switch (node.kind) {
        case OP_EMBED: node.weights = place(node.embed.table, node.embed.table->rows); break;
        case OP_LINEAR:
            node.weights = i == tied_head ? nodes[0].weights : place(node.linear.parts[0], linear_rows(&node.linear));
            move(node.linear.bias, node.weights.outputs);
            break;
        case OP_ATTENTION:
            move(node.attention.q_norm, node.attention.head_dim);
            move(node.attention.k_norm, node.attention.head_dim);
            move(node.attention.frequencies, node.attention.rope_pairs);
            node.offset = size.page;
            size.page += attention_page_bytes(node.attention);
            break;
        case OP_DELTANET:
            move(node.deltanet.conv, deltanet_channels(&node.deltanet) * CONV_TAPS);
            move(node.deltanet.decay, node.deltanet.value_heads);
            move(node.deltanet.dt_bias, node.deltanet.value_heads);
            move(node.deltanet.norm, node.deltanet.value_dim);
            node.offset = size.state;
            size.state += ROUND_UP(state_of(node).bytes(), 256);
            break;
        case OP_SELECT: /* among generated rows select does nothing, so its input is prepared for its reader */
            select = i;
            assert(!nodes[node.select.in].out_norm);
            nodes[node.select.in].out_norm = node.out_norm;
            break;
        case OP_SAMPLE: break;
        }
        nodes.push_back(node);
    }
}

namespace {
/* The most that any one op needs. */
struct Needs {
    size_t expanded = 0;
    int inputs = 0, gate_up = 0, queries = 0, partials = 0, partial_sums = 0, channels = 0, value_heads = 0;

    void add(const Node &node, bool in_prompt) {
        const auto raise = [](auto &most, size_t n) { most = std::max<size_t>(most, n); };
        if (node.kind == OP_LINEAR && in_prompt) {
            raise(expanded, (size_t)node.weights.rows() * node.weights.columns() * TILE_OUTPUTS * TILE_INPUTS);
            raise(inputs, node.weights.inputs);
            raise(gate_up, node.linear.swiglu ? node.weights.outputs : 0);
        } else if (node.kind == OP_ATTENTION) {
            const attention_op &a = node.attention;
            raise(queries, a.heads * a.head_dim);
            raise(partials, a.heads * attention_splits(a));
            raise(partial_sums, a.heads * attention_splits(a) * a.head_dim);
        } else if (node.kind == OP_DELTANET) {
            raise(channels, deltanet_channels(&node.deltanet));
            raise(value_heads, node.deltanet.value_heads);
        }
    }
};
} // namespace

static int width_as(value_kind kind, const buffer &b) {
    return b.kind == kind ? b.width : 0;
}

void Plan::lay_out_values(Arena &arena) {
    few = {};
    many = {};
    for (const buffer *b = source.buffers; b < source.buffers + source.n_buffers; b++) {
        const int rows = b->selected ? 0 : bounds.rows;
        few.projections.push_back(arena.take_rows<float>(FEW_ROWS, width_as(VALUE_PROJECTION, *b)));
        few.features.push_back(Operand::blocked(arena, width_as(VALUE_FEATURE, *b)));
        many.projections.push_back(arena.take_rows<bf16>(rows, width_as(VALUE_PROJECTION, *b)));
        many.features.push_back(Operand::plain(arena.take_rows<bf16>(rows, width_as(VALUE_FEATURE, *b))));
    }
}

void Plan::lay_out_scratch(Arena &arena) {
    Needs needs;
    for (int i = 0; i < source.n_ops; i++) needs.add(nodes[i], i < select);
    const int width = source.values[0].width, rows = bounds.rows;
    const sample_op &draw = *program_sampler(&source);

    lay_out_values(arena);
    pass = arena.take<Pass>(1);
    slots.tokens = arena.take_rows<int>(bounds.slots, bounds.context);
    slots.pages = arena.take_rows<char *>(bounds.slots, DIV_UP(bounds.context, PAGE_TOKENS));
    slots.last_sampled = arena.take<int>(bounds.slots);
    queries = arena.take_rows<bf16>(std::max(rows, FEW_ROWS), needs.queries);

    few_stream = {arena.take_rows<float>(FEW_ROWS, width), Operand::blocked(arena, width),
                  arena.take_rows<float>(FEW_ROWS, ROUND_UP(width, 64) / 16)};
    partials = {arena.take<float2>(FEW_ROWS * needs.partials), arena.take<float>(FEW_ROWS * needs.partial_sums)};
    sampler = {draw.n_tokens,
               pass,
               slots,
               few.projections[source.values[draw.logits].buffer],
               arena.take_rows<float>(FEW_ROWS, ROUND_UP(draw.n_tokens, SLICE_TOKENS)),
               arena.take_rows<SliceBest>(FEW_ROWS, DIV_UP(draw.n_tokens, SLICE_TOKENS))};
    masks = arena.take_rows<uint32_t>(FEW_ROWS, DIV_UP(draw.n_tokens, 32));
    biases = arena.take_rows<logit_bias>(FEW_ROWS, SAMPLING_MAX_BIASES);

    stream = arena.take_rows<float>(rows, width);
    normalized = arena.take_rows<bf16>(rows, width);
    gemm = {arena.take<bf16>(needs.expanded), arena.take_rows<bf16>(rows, needs.gate_up),
            Operand::blocked(arena, needs.inputs), arena.take<char>(GemmScratch::WORKSPACE_BYTES)};
    chunks = {arena.take_rows<bf16>(ROUND_UP(rows, CHUNK), needs.channels),
              arena.take<ChunkPlan>((size_t)DIV_UP(rows, CHUNK) * needs.value_heads)};
}

void Plan::upload_matrices(const Gpu &gpu) const {
    size_t largest = 0;
    for (const Node &node : nodes) largest = std::max(largest, node.weights.bytes());
    Uploader uploader(gpu, largest);
    uploader.upload(nodes[0].weights, &nodes[0].embed.table, false);
    for (const Node &node : nodes)
        if (node.kind == OP_LINEAR && node.weights.data != nodes[0].weights.data)
            uploader.upload(node.weights, node.linear.parts, node.linear.swiglu);
    gpu.finish();
}

void Plan::load(const Gpu &gpu) {
    for (const Node &node : nodes) require_supported(node);
    const auto zeroed = [&](DeviceMemory &memory, size_t bytes, const char *what) {
        memory = DeviceMemory(bytes, what);
        gpu.clear(memory.get(), bytes);
        return Arena{memory.get()};
    };
    Arena weights = zeroed(weight_memory, size.weights, "weights");
    Arena scratch = zeroed(scratch_memory, size.scratch, "scratch");
    slots.states = zeroed(state_memory, size.state * bounds.slots, "recurrent state").base;
    slots.state_bytes = size.state;
    lay_out_weights(weights, &gpu);
    lay_out_scratch(scratch);
    upload_matrices(gpu);
}
