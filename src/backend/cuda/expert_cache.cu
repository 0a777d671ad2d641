/* Lays out the expert cache, and streams experts for prefill. footprint.c adds up the same sizes. */
#include "backend/cuda/expert_cache.cuh"

#include "backend/cuda/ops/upload.cuh"

/* With this many rows for each expert on average, a chunk leaves few unused, and streams them all. That is 256 rows
 * for the 35B-A3B. */
constexpr int STREAMING_ROWS_AN_EXPERT = 8;

/* A gate and an up may fill whole tile rows only together. */
static size_t bytes_in_tiles(const expert &e) {
    const size_t gate_up = layout_equal(e.gate->layout, e.up->layout)
                               ? tiles_for({{e.gate}, {e.up}}).bytes()
                               : tiles_for({{e.gate}}).bytes() + tiles_for({{e.up}}).bytes();
    return ROUND_UP(gate_up + tiles_for({{e.down}}).bytes(), 256);
}

ExpertCache::ExpertCache(const program &p, const limits &bounds) : pageable(bounds.pageable), routing(p.routing) {
    for (int i = 0; i < p.n_ops; i++) {
        if (p.ops[i].kind != OP_MOE) continue;
        const moe_op &moe = p.ops[i].moe;
        ops.push_back(i);
        layers.push_back({.expert_bytes = bytes_in_tiles(*moe.routed),
                          .n_experts = moe.n_experts,
                          .n_slots = std::min(bounds.expert_slots, moe.n_experts)});
        n_streamed += stage_contains(p.stages[STAGE_LAYERS], i);
    }
}

/* Any spare buffer and the layers' slots follow one another, so that the buffers of prefill can lie across them. */
void ExpertCache::lay_out(Arena &device, Arena &host) {
    placement = device.take<Placement>(1);
    counts = device.take<link_traffic>(1);
    entries = device.take_rows<SlotEntry>(layers.size(), MOST_EXPERTS);
    size_t largest = 0, largest_streamed = 0;
    for (int i = 0; i < (int)layers.size(); i++) {
        largest = std::max(largest, layers[i].n_experts * layers[i].expert_bytes);
        if (i < n_streamed) largest_streamed = largest;
    }
    const size_t start = device.used;
    borrowed = device.take<char>(pageable ? largest : 0);
    for (size_t i = 0; i < layers.size(); i++) {
        ExpertLayer &layer = layers[i];
        layer.host = host.take<char>(layer.n_experts * layer.expert_bytes);
        layer.slots = device.take<char>(layer.n_slots * layer.expert_bytes);
        layer.spare = pageable ? borrowed : layer.host;
        layer.entries = entries.from_row(i).first;
    }
    borrowed_bytes = std::min(2 * largest_streamed, device.used - start);
    buffer_bytes = std::min(largest_streamed, borrowed_bytes);
}

/* The cache starts full, so that a first prompt streams no more than a later one. */
void ExpertCache::start(const Gpu &gpu, HostLink &started, const Slots &slots) {
    link = &started, tokens = slots.tokens;
    link->counted_on_device = counts;
    seen.resize(layers.size() * entries.stride);
    for (size_t i = 0; i < seen.size(); i++) seen[i] = {short(i % entries.stride), short(i % entries.stride)};
    gpu.send(entries.first, seen.data(), sizeof(SlotEntry) * seen.size());
    std::vector<HostCopy> copies;
    for (const ExpertLayer &l : layers) copies.push_back({l.slots, l.host, l.n_slots * l.expert_bytes});
    link->measure(copies);
}

void ExpertCache::fetch_misses(const Gpu &gpu, const ExpertLayer &layer) const {
    Misses misses;
    gpu.receive(&misses, &placement->misses, sizeof misses);
    std::vector<HostCopy> copies;
    for (const SlotEntry *miss = misses.list; miss < misses.list + misses.n; miss++)
        copies.push_back({layer.place_of(*miss), layer.on_host(miss->expert), layer.expert_bytes});
    link->hold_back();
    link->fetch(copies);
}

void ExpertCache::cache_chosen(const Gpu &gpu, int index, const Moe &x, const Pass *pass, bool decode) const {
    const ForcedRouting forced = {decode ? routing : forced_routing{}, index, tokens};
    assign_expert_slots(gpu, layers[index], x, pass, forced, placement, decode ? counts : nullptr);
    pageable ? fetch_misses(gpu, layers[index]) : copy_missing_experts(gpu, layers[index], placement);
}

void ExpertCache::before_decode(const Gpu &gpu, int op, const Moe &x, const Pass *pass) const {
    cache_chosen(gpu, index_of(op), x, pass, true);
}

/* A cache of less than one whole layer has buffers that hold only the first experts of each. */
int ExpertCache::n_buffered(int index) const {
    return std::min<size_t>(layers[index].n_experts, buffer_bytes / layers[index].expert_bytes);
}

/* The host has to know what is cached, so it waits here, once in a chunk. */
void ExpertCache::borrow_buffers(const Gpu &gpu) {
    gpu.receive(seen.data(), entries.first, sizeof(SlotEntry) * seen.size());
    for (size_t i = 0; i < layers.size(); i++)
        for (SlotEntry *entry = &seen[i * entries.stride], *end = entry + layers[i].n_slots; entry < end; entry++)
            if (layers[i].in_slot(entry->slot) < borrowed + borrowed_bytes) entry->expert = NO_EXPERT;
    const auto is_empty = [](SlotEntry entry) { return entry.expert == NO_EXPERT; };
    for (size_t i = 0; i < layers.size(); i++) /* an empty slot is the first to be taken */
        std::stable_partition(&seen[i * entries.stride], &seen[i * entries.stride] + layers[i].n_slots, is_empty);
    gpu.send(entries.first, seen.data(), sizeof(SlotEntry) * seen.size());
    link->hold_back();
}

/* Fetches a layer's uncached experts. Those that lie across the other buffer wait for the layer before. */
void ExpertCache::fill_buffer(int index) {
    const ExpertLayer &layer = layers[index];
    bool cached[MOST_EXPERTS] = {};
    for (int i = 0; i < layer.n_slots; i++)
        if (const int expert = seen[index * entries.stride + i].expert; expert != NO_EXPERT) cached[expert] = true;
    const char *other = buffer(index + 1);
    std::vector<HostCopy> early, late;
    for (int expert = 0; expert < n_buffered(index); expert++) {
        if (cached[expert]) continue;
        char *to = buffer(index) + expert * layer.expert_bytes;
        std::vector<HostCopy> &copies = to < other + buffer_bytes && to + layer.expert_bytes > other ? late : early;
        if (!copies.empty() && copies.back().to + copies.back().bytes == to) copies.back().bytes += layer.expert_bytes;
        else copies.push_back({to, layer.on_host(expert), layer.expert_bytes});
    }
    link->fetch(early);
    if (!late.empty()) link->fetch(late);
}

/* The first layer's shape decides for all, since a chunk that has begun to stream has lent slots to its buffers. */
void ExpertCache::before_prefill(const Gpu &gpu, int op, const Moe &x, const Pass *pass, int n_rows) {
    const int index = index_of(op);
    if (index == 0) streaming = n_rows * x.n_active >= STREAMING_ROWS_AN_EXPERT * x.n_experts;
    if (!streaming || index >= n_streamed) return cache_chosen(gpu, index, x, pass, false);
    if (index == 0) borrow_buffers(gpu);
    fill_buffer(index);
    place_all_experts(gpu, layers[index], buffer(index), n_buffered(index), placement);
}
