/* An LRU cache of each layer's experts, kept by one block. The list is in order of use, so a pass updates it by a
 * stable partition, and needs neither ages nor a sort. */
#include "backend/cuda/ops/expert_slots.cuh"

#include "base/random.h"

/* On PCIe 5.0, 16 such blocks read the host as fast as 132. */
constexpr int COPY_THREADS = 512, COPY_BLOCKS = 32;

DEVICE int64_t offset_of(const ExpertLayer &layer, const char *expert) {
    return (intptr_t)expert - (intptr_t)layer.host;
}

/* The threads of a block that voted: how many come before this one, and how many there are. */
struct Voters {
    int before, all;
};

DEVICE Voters count_votes(bool vote) {
    __shared__ int by_warp[32];
    const unsigned votes = __ballot_sync(ALL_LANES, vote);
    __syncthreads();
    if (lane_id() == 0) by_warp[warp_id()] = __popc(votes);
    __syncthreads();
    const int n = lane_id() < blockDim.x / 32 ? by_warp[lane_id()] : 0;
    return {lanes_sum(lane_id() < warp_id() ? n : 0) + __popc(votes & ((1u << lane_id()) - 1)), lanes_sum(n)};
}

/* By a warp: raises the logits of a row's forced experts far above the others. Each rank draws from experts of its own,
 * and keeps what it last drew, so the choice depends only on the sequence's tokens. */
DEVICE void force_experts(const Moe &x, const ForcedRouting &routing, const Span &span, int row) {
    constexpr float FORCED_LOGIT = 1e4;
    const int rank = lane_id();
    if (rank < x.n_active) {
        const uint64_t key = random_bits(routing.layer, rank);
        int drawn_at = span.position(row);
        while (drawn_at && random_uniform(key, drawn_at) < routing.reuse) drawn_at--;
        const unsigned draw = random_bits(key + 1 + routing.tokens[span.slot][drawn_at], drawn_at);
        x.logits[row][rank + draw % DIV_UP(x.n_experts - rank, x.n_active) * x.n_active] = FORCED_LOGIT;
    }
    __syncwarp();
}

/* Thread i stands both for expert i and for entry i. */
__global__ __launch_bounds__(MOST_EXPERTS) void assign_slots(const __grid_constant__ Moe x, const Pass *pass,
                                                             ExpertLayer layer, ForcedRouting routing,
                                                             Placement *placement, link_traffic *counts) {
    __shared__ bool chosen[MOST_EXPERTS], cached[MOST_EXPERTS];
    __shared__ short missing[MOST_EXPERTS];
    const int i = threadIdx.x;
    pdl_trigger();
    chosen[i] = cached[i] = false;
    __syncthreads();
    pdl_wait();
    const int n_rows = pass->n_rows;
    const bool has_entry = i < layer.n_slots;
    SlotEntry entry = has_entry ? layer.entries[i] : SlotEntry{0, NO_EXPERT};
#pragma unroll 1
    for (int row = warp_id(); row < n_rows; row += blockDim.x / 32) {
        if (routing.forced) force_experts(x, routing, pass->span_at(row), row);
        const int expert = choose_experts<false>(x, row).expert;
        if (lane_id() < x.n_active) chosen[expert] = true;
    }
    if (entry.expert != NO_EXPERT) cached[entry.expert] = true;
    __syncthreads();

    const bool is_miss = chosen[i] && !cached[i], is_hit = entry.expert != NO_EXPERT && chosen[entry.expert];
    const Voters misses = count_votes(is_miss), idle = count_votes(has_entry && !is_hit);
    const int n_copies = min(misses.all, idle.all);
    if (is_miss) missing[misses.before] = i;
    if (is_miss && misses.before >= n_copies) {
        const SlotEntry slotless = placement->misses.list[misses.before] = {NO_SLOT, (short)i};
        placement->offsets[i] = offset_of(layer, layer.place_of(slotless));
    }
    if (i == 0) placement->misses.n = misses.all, placement->misses.n_with_slots = n_copies;
    if (i == 0 && counts)
        *counts = {counts->hits + (layer.n_slots - idle.all), counts->misses + misses.all,
                   counts->bytes + misses.all * layer.expert_bytes};
    __syncthreads();
    if (!has_entry) return;

    /* The new order is: the idle entries that stay, the victims with their new experts, and the hits. */
    const bool is_victim = !is_hit && idle.before < n_copies;
    if (is_victim) entry.expert = missing[idle.before], placement->misses.list[idle.before] = entry;
    if (is_hit || is_victim) placement->offsets[entry.expert] = offset_of(layer, layer.in_slot(entry.slot));
    layer.entries[is_hit ? idle.all + i - idle.before : idle.before - n_copies + (is_victim ? idle.all : 0)] = entry;
}

__global__ __launch_bounds__(COPY_THREADS) void copy_misses(ExpertLayer layer, const Placement *placement) {
    pdl_trigger();
    pdl_wait();
    const int n_copies = placement->misses.n_with_slots, n = layer.expert_bytes / sizeof(uint4);
    for (int copy = 0; copy < n_copies; copy++) {
        const SlotEntry entry = placement->misses.list[copy];
        const uint4 *from = (const uint4 *)layer.on_host(entry.expert);
        uint4 *to = (uint4 *)layer.in_slot(entry.slot);
        for (int i = blockIdx.x * COPY_THREADS + threadIdx.x; i < n; i += gridDim.x * COPY_THREADS)
            to[i] = __ldcg(from + i);
    }
}

static Shape a_thread_for_each_expert(const ExpertLayer &layer) {
    return {1, ROUND_UP(layer.n_experts, 32)};
}

/* The kernel after these two may start at once, so it must wait before it, or its successor, reads the placement. */
void assign_expert_slots(const Gpu &gpu, const ExpertLayer &layer, const Moe &x, const Pass *pass,
                         const ForcedRouting &routing, Placement *placement, link_traffic *counts) {
    gpu.launch_pdl(assign_slots, a_thread_for_each_expert(layer), x, pass, layer, routing, placement, counts);
}

void copy_missing_experts(const Gpu &gpu, const ExpertLayer &layer, const Placement *placement) {
    gpu.launch_pdl(copy_misses, {std::min(gpu.n_sms, COPY_BLOCKS), COPY_THREADS}, layer, placement);
}

__global__ void place_experts(ExpertLayer layer, const char *buffer, int n_buffered, Placement *placement) {
    const int i = threadIdx.x;
    placement->offsets[i] = offset_of(layer, (i < n_buffered ? buffer : layer.host) + i * layer.expert_bytes);
    __syncthreads();
    const SlotEntry entry = i < layer.n_slots ? layer.entries[i] : SlotEntry{0, NO_EXPERT};
    if (entry.expert != NO_EXPERT) placement->offsets[entry.expert] = offset_of(layer, layer.in_slot(entry.slot));
}

void place_all_experts(const Gpu &gpu, const ExpertLayer &layer, const char *buffer, int n_buffered,
                       Placement *placement) {
    gpu.launch(place_experts, a_thread_for_each_expert(layer), layer, buffer, n_buffered, placement);
}
