/* The part of a Plan that goes op by op: it checks the shapes, uploads the weights, and lays out KV pages and recurrent
 * state. footprint.c adds up the same sizes. */
#include "backend/cuda/plan.cuh"

#include <map>

#include "backend/cuda/ops/upload.cuh"

extern "C" {
#include "backend/streaming.h"
#include "base/platform.h"
}

static_assert(CUDA_QUERY_GROUP == MAX_QUERY_GROUP && CUDA_INDEX_HEADS == MAX_INDEX_HEADS &&
              CUDA_INDEX_DIM == INDEX_DIM);
static_assert(CUDA_DELTANET_DIM == DELTANET_DIM && CUDA_EXPERTS == MOST_EXPERTS);
static_assert(CUDA_TILE_OUTPUTS == TILE_OUTPUTS && CUDA_TILE_INPUTS == TILE_INPUTS);
static_assert(CUDA_DECODE_ROWS == DECODE_ROWS && CUDA_MAX_DECODE_ROWS == MAX_DECODE_ROWS);

/* Whether an expert's gate and up differ in layout, and so cannot alternate in one matrix. */
static bool is_mixed(const expert &e) {
    return !layout_equal(e.gate->layout, e.up->layout);
}

void require_supported(const program &p) {
    error why;
    if (!cuda_supports(&p, &why)) throw Failure(why.text);
}

/* Places weights in an arena. With an uploader it also sends them; without one it only measures. */
struct Loader {
    const matrix *table; /* null, or the matrix that goes in `offloaded` */
    Arena arena, offloaded;
    Arena host; /* of streamed matrices and cached experts */
    const Gpu *gpu;
    Uploader *uploader;
    const ExpertCache *expert_cache;        /* or null */
    bool streamed;                          /* the op being placed has its matrices in `host` */
    std::map<const matrix *, Tiles> placed; /* a tied head and the drafter use the trunk's matrices */
    std::map<superblock_type, std::pair<const char *, int>> codebooks; /* each one's address and bytes */

    /* Moves a vector to the device, and points `vector` there. The arena pads it with zeros to whole tiles. */
    void move(const float *&vector, size_t n) {
        float *copy = vector ? arena.take<float>(n) : nullptr;
        if (copy) gpu->send(copy, vector, n * sizeof(float));
        vector = copy;
    }

    /* Returns all but the data. */
    Tiles describe(const Parts &parts) {
        Tiles tiles = tiles_for(parts);
        std::tie(tiles.codebook, tiles.codebook_bytes) = place_codebook(parts.list[0]->layout.superblock);
        return tiles;
    }

    Tiles place(const Parts &parts) {
        const matrix *first = parts.list[0];
        const bool alone = parts.list.size() + parts.ups.size() == 1;
        if (alone && placed.count(first)) return placed[first];
        Tiles tiles = describe(parts);
        const bool on_host = streamed || first == table;
        tiles.data = (streamed ? host : on_host ? offloaded : arena).take<char>(tiles.bytes());
        if (uploader) on_host ? uploader->upload_to_host(tiles, parts) : uploader->upload(tiles, parts);
        return alone ? placed[first] = tiles : tiles;
    }

    std::pair<const char *, int> place_codebook(superblock_type type) {
        if (codebooks.count(type)) return codebooks[type];
        const std::vector<char> bytes = device_codebook(type);
        char *copy = bytes.empty() ? nullptr : arena.take<char>(bytes.size());
        if (copy) gpu->send(copy, bytes.data(), bytes.size());
        return codebooks[type] = {copy, bytes.size()};
    }

    void place(const linear_op &op, Node &node) {
        if (!op.swiglu) node.weights = place(Parts{{op.parts, op.parts + op.n_parts}});
        else if (layout_equal(op.parts[0]->layout, op.parts[1]->layout))
            node.weights = place({{op.parts[0]}, {op.parts[1]}});
        else node.weights = place(Parts{{op.parts[0]}}), node.up = place(Parts{{op.parts[1]}});
    }

    /* Where the next matrix of a cached layer's first expert goes, and how far it is from one expert to the next. */
    struct HostExperts {
        char *next;
        size_t stride;
    };

    /* The matrices that `first` picks from each expert, alternating with those that `second` picks, if it is given. */
    Tiles place(const std::vector<expert> &experts, const matrix *expert::*first, const matrix *expert::*second,
                HostExperts *on_host = nullptr) {
        if (experts.empty()) return {};
        Parts parts;
        for (const expert &e : experts) {
            parts.list.push_back(e.*first);
            if (second) parts.ups.push_back(e.*second);
        }
        Tiles tiles = on_host ? describe(parts) : place(parts);
        const int outputs = tiles.outputs / experts.size();
        if (on_host && uploader) {
            tiles.data = on_host->next;
            uploader->upload_to_host(tiles, parts, outputs / TILE_OUTPUTS, on_host->stride);
            on_host->next += tiles.bytes() / experts.size();
        }
        tiles.outputs = outputs;
        return tiles;
    }

    ExpertStack place(const moe_op &op, int index, bool with_routed, bool with_shared) {
        const bool cached = expert_cache && with_routed;
        HostExperts on_host = {};
        if (cached) on_host = {expert_cache->layer(index).host, expert_cache->layer(index).expert_bytes};
        const std::vector<expert> routed(op.routed, op.routed + with_routed * op.n_experts),
            shared(with_shared, op.shared);
        const auto both = [&](const matrix *expert::*first, const matrix *expert::*second = nullptr) {
            const Tiles a = place(routed, first, second, cached ? &on_host : nullptr), b = place(shared, first, second);
            return ExpertMatrices{with_routed ? a : b, with_shared ? b : a, op.n_experts};
        };
        const bool apart = (with_routed && is_mixed(*op.routed)) || (with_shared && is_mixed(op.shared));
        return {apart ? both(&expert::gate) : both(&expert::gate, &expert::up),
                apart ? both(&expert::up) : ExpertMatrices{},
                both(&expert::down),
                {with_routed ? 0 : op.n_active, op.n_active + with_shared},
                cached ? expert_cache->offsets() : nullptr};
    }

    std::vector<ExpertStack> place(const moe_op &op, int index) {
        if (!op.shared_gate || op.shared.up->rows == op.routed->up->rows)
            return {place(op, index, true, op.shared_gate)};
        return {place(op, index, false, true), place(op, index, true, false)};
    }

    void load(attention_op &op) {
        move(op.q_norm, op.head_dim), move(op.k_norm, op.head_dim), move(op.frequencies, op.rope_pairs);
        move(op.indexer.q_norm, op.indexer.dim), move(op.indexer.k_norm, op.indexer.dim);
    }

    /* Places a small table, which may be null, as plain f32 rows. */
    Rows<float> place_floats(const matrix *m) {
        if (!m) return {};
        const Rows<float> rows = arena.take_rows<float>(m->rows, m->cols);
        if (!gpu) return rows;
        std::vector<float> floats((size_t)m->rows * m->cols);
        for (int row = 0; row < m->rows; row++) matrix_row(m, row, &floats[(size_t)row * m->cols]);
        gpu->send_rows(rows, floats.data(), m->rows, m->cols);
        return rows;
    }

    void load(deltanet_op &op) {
        move(op.conv, deltanet_channels(&op) * CONV_TAPS), move(op.norm, op.value_dim);
        move(op.decay, op.value_heads), move(op.dt_bias, op.value_heads);
    }

    void load(ple_op &op, int width) {
        move(op.key_norm, width), move(op.query_norm, width), move(op.conv_norm, width),
            move(op.conv, width * CONV_TAPS);
    }

    void load(mtp_input_op &op, int width) {
        move(op.trunk_norm, width), move(op.draft_norm, width), move(op.hidden_norm, width);
        move(op.embedding_norm, op.fc->rows);
    }
};

/* Returns the RMSNorm weight of the op that reads a stream, or null. In decode select does nothing, so its input is
 * prepared for select's reader. */
static const float *norm_of_reader(const program &p, int stream) {
    for (const op *o = p.ops + stream + 1; o < p.ops + p.n_ops; o++) {
        if (o->kind == OP_HYPER_CONNECTION && o->hyper_connection.in == stream) return o->hyper_connection.norm;
        if (o->kind == OP_SELECT && o->select.in == stream) return norm_of_reader(p, o->out);
    }
    return program_norm_of(&p, stream);
}

static Node load_node(Loader &loader, const program &p, int index, int log_rows) {
    const int width = index >= p.stages[STAGE_DFLASH_KV].first ? p.hidden_size : program_stream_width(&p);
    Node node = {p.ops[index]};
    if (node.out != NO_VALUE && p.values[index].kind == VALUE_STREAM) {
        node.out_norm = norm_of_reader(p, index);
        loader.move(node.out_norm, width);
    }
    if (node.kind == OP_EMBED)
        node.added = {loader.place_floats(node.embed.positions), loader.place_floats(node.embed.types)};
    switch (node.kind) {
    case OP_EMBED:
        if (node.embed.grid_side) node.added.positions = loader.place_floats(node.embed.table);
        else node.weights = loader.place({{node.embed.table}});
        break;
    case OP_LINEAR:
        loader.place(node.linear, node);
        loader.move(node.linear.bias, node.weights.outputs);
        break;
    case OP_MOE:
        node.weights = loader.place(node.moe.shared_gate ? Parts{{node.moe.router, node.moe.shared_gate}}
                                                         : Parts{{node.moe.router}});
        node.stacks = loader.place(node.moe, index);
        break;
    case OP_ATTENTION: loader.load(node.attention); break;
    case OP_DELTANET:
        loader.load(node.deltanet);
        node.state = deltanet_state(node.deltanet, log_rows);
        break;
    case OP_HYPER_CONNECTION:
        node.weights = loader.place(node.hyper_connection.inject
                                        ? Parts{{node.hyper_connection.down, node.hyper_connection.inject}}
                                        : Parts{{node.hyper_connection.down}});
        node.up = loader.place(Parts{{node.hyper_connection.up}});
        break;
    case OP_PLE:
        loader.load(node.ple, width);
        node.state = ple_state(width, log_rows);
        break;
    case OP_MTP_INPUT:
        node.weights = loader.place(Parts{{node.mtp_input.fc}});
        loader.load(node.mtp_input, width);
        node.state = mtp_input_state(width, log_rows);
        break;
    case OP_LAYER_NORM: loader.move(node.layer_norm.weight, width), loader.move(node.layer_norm.bias, width); break;
    case OP_ENCODER_ATTENTION:
    case OP_APPEND_KV: loader.load(node.attention); break;
    case OP_BLOCK_INPUT: loader.move(node.block_input.mask, width); break;
    case OP_DYNAMIC_CONV:
        loader.move(node.dynamic_conv.norm, width), loader.move(node.dynamic_conv.base, node.dynamic_conv.taps * width);
        break;
    case OP_PLE_LOOKUP:
    case OP_PATCHES:
    case OP_AUX_HIDDEN:
    case OP_TOP_K:
    case OP_SELECT:
    case OP_SAMPLE: break;
    }
    return node;
}

/* Lays out the streamer's buffers, and points the streamed nodes into them. */
static std::unique_ptr<WeightStreamer> stream_nodes(std::vector<Node> &nodes,
                                                    const std::vector<WeightStreamer::Run> &runs, Arena &arena) {
    if (runs.empty()) return nullptr;
    auto streamer = std::make_unique<WeightStreamer>(runs, arena);
    for (Node &node : nodes)
        for (Tiles *m : {&node.weights, &node.up})
            if (node.streamed) m->data = streamer->on_device(node.out, m->data);
    return streamer;
}

void Plan::lay_out_nodes(Loader &loader, char *states) {
    const size_t state_stride = size.state;
    size.page = size.state = size.snapshot = 0;
    nodes.resize(source.n_ops);
    ple_lookup = nullptr;
    if (expert_cache) expert_cache->lay_out(loader.arena, loader.host);
    loader.expert_cache = expert_cache.get();
    Loader elsewhere = {};
    const Owned<bool *, free> streamed(streaming_choose(&source, &bounds));
    std::vector<WeightStreamer::Run> runs;
    for (int i = 0; i < source.n_ops; i++) {
        const size_t host_before = loader.host.used;
        loader.streamed = streamed.get()[i];
        if (loader.streamed && !streaming_joins(&source, i)) runs.push_back({i, loader.host.take<char>(0)});
        Node &node = nodes[i] = load_node(holds(i) ? loader : elsewhere, source, i, log_rows());
        node.streamed = loader.streamed;
        if (node.streamed) runs.back().bytes += loader.host.used - host_before;
        if (node.kind == OP_PLE_LOOKUP) ple_lookup = &node;
        if (!holds(i)) {
            node.state = {};
            continue;
        }
        if (node.kind == OP_ATTENTION && node.attention.cache) {
            node.page_offset = nodes[node.attention.cache].page_offset;
        } else if (node.kind == OP_ATTENTION || node.kind == OP_APPEND_KV) {
            node.page_offset = size.page;
            size.page += attention_page_bytes(node.attention, bounds.kv);
        }
        node.state.first = states ? states + size.state : nullptr;
        node.state.stride = state_stride;
        node.state.snapshot_offset = size.snapshot;
        size.state += ROUND_UP(node.state.bytes(), 256);
        size.snapshot += node.state.snapshot_bytes();
    }
    if (const int input = shard_input(&source, layers); !holds(input)) {
        nodes[input].out_norm = norm_of_reader(source, input);
        loader.move(nodes[input].out_norm, program_stream_width(&source));
    }
    streamer = stream_nodes(nodes, runs, loader.arena);
    size.weights = loader.arena.used;
    host_weight_bytes = loader.host.used;
    size.host = host_weight_bytes + loader.offloaded.used + (bounds.offload ? size.snapshot * bounds.snapshots : 0);
}

Plan::Plan(const program &source, const limits &bounds, op_range layers, const Gpu *gpu)
    : source(source), bounds(bounds), layers(layers) {
    if (bounds.expert_slots) expert_cache = std::make_unique<ExpertCache>(source, bounds);
    Loader measure = {cuda_offloaded_table(&source, &bounds)};
    Arena scratch;
    lay_out_nodes(measure, nullptr);
    lay_out_scratch(scratch);
    size.scratch = scratch.used;
    if (gpu) load(*gpu);
}

/* This comes before any weight is read, so that a host that cannot pin so much is soon known. */
void Plan::take_host_memory(const Gpu &gpu) {
    const size_t free_bytes = platform_free_memory(), most = cuda_pinnable(free_bytes, limits_move_weights(&bounds));
    if (size.host > most)
        throw Failure("taking " + std::to_string(size.host >> 20) + " MiB would leave too little of the " +
                      std::to_string(free_bytes >> 20) + " MiB that the host has free");
    if (host_weight_bytes) {
        host_weights = HostMemory(gpu, host_weight_bytes, bounds.pageable, "weights");
        link = std::make_unique<HostLink>(gpu, bounds.pageable);
    }
    if (!bounds.offload) return;
    const size_t bytes = size.host - host_weight_bytes, snapshot_bytes = size.snapshot * bounds.snapshots;
    offloaded_memory = HostMemory(gpu, bytes, /* pageable */ false, "the embedding table and snapshots");
    snapshots = (char *)memset(offloaded_memory.get() + bytes - snapshot_bytes, 0, snapshot_bytes);
}

void Plan::load(const Gpu &gpu) {
    require_supported(source);
    const auto zeroed = [&](DeviceMemory &memory, size_t bytes, const char *what) {
        memory = DeviceMemory(bytes, what);
        gpu.clear(memory.get(), bytes);
        return memory.get();
    };
    Uploader uploader(gpu);
    if (size.host) take_host_memory(gpu);
    Loader loader = {cuda_offloaded_table(&source, &bounds),
                     {zeroed(weight_memory, size.weights, "weights")},
                     {offloaded_memory.get()},
                     {host_weights.get()},
                     &gpu,
                     &uploader};
    Arena scratch = {zeroed(scratch_memory, size.scratch, "scratch")};
    if (!bounds.offload) snapshots = zeroed(snapshot_memory, size.snapshot * bounds.snapshots, "snapshots");
    lay_out_nodes(loader, zeroed(state_memory, size.state * bounds.slots, "recurrent state"));
    lay_out_scratch(scratch);
    if (expert_cache) expert_cache->start(gpu, *link, slots);
    if (streamer) streamer->start(*link);
    for (int hc_stream = 0; source.hc_streams > 1 && hc_stream < source.hc_streams; hc_stream++) {
        const float one = 1;
        gpu.send(only_hc_stream[hc_stream].by_row.first + hc_stream, &one, sizeof one);
    }
    gpu.finish();
}
