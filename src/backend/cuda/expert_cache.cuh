/* The expert cache: routed experts lie in host memory, and each MoE op has some slots for them on the device. The
 * experts' kernels read the same tiles wherever those lie, so no bit depends on what is cached.
 *
 * Decode and short prefill chunks copy their misses into slots once the router has run. A long chunk needs nearly every
 * expert, so it streams each layer's uncached ones through two buffers, while the layer before runs. The buffers are
 * borrowed from the slots of the first layers, which are emptied.
 *
 * Kernels cannot read pageable memory. With that, the host waits for each layer's list of misses and copies them
 * itself, and those that find no slot go into a spare buffer, which has room for a whole layer. */
#pragma once

#include "backend/cuda/host_link.cuh"
#include "backend/cuda/ops/expert_slots.cuh"

class ExpertCache {
  public:
    ExpertCache(const program &p, const limits &bounds);

    void lay_out(Arena &device, Arena &host);
    void start(const Gpu &gpu, HostLink &link, const Slots &slots); /* once the experts are on the host */

    /* `op` is the index of a MoE op in all of these. */
    const ExpertLayer &layer(int op) const { return layers[index_of(op)]; }
    const int64_t *offsets() const { return placement ? placement->offsets : nullptr; }

    /* One of these two goes between an op's router and its experts. A chunk's ops must come in order. */
    void before_decode(const Gpu &gpu, int op, const Moe &x, const Pass *pass) const;
    void before_prefill(const Gpu &gpu, int op, const Moe &x, const Pass *pass, int n_rows);

  private:
    const bool pageable;
    const forced_routing routing;
    std::vector<int> ops; /* of each layer */
    std::vector<ExpertLayer> layers;
    int n_streamed = 0; /* the layers of STAGE_LAYERS, which come first */
    Placement *placement = nullptr;
    link_traffic *counts;
    Rows<SlotEntry> entries; /* by layer */
    HostLink *link;
    Rows<int> tokens; /* by slot and position, for forced routing */

    /* The buffers lie at the two ends of what is borrowed. In a cache of less than two layers, they overlap. */
    char *borrowed;
    size_t borrowed_bytes, buffer_bytes;

    bool streaming = false;      /* the chunk under way */
    std::vector<SlotEntry> seen; /* the host's copy of `entries`, as of the chunk being streamed */

    int index_of(int op) const { return std::lower_bound(ops.begin(), ops.end(), op) - ops.begin(); }
    char *buffer(int index) const { return borrowed + index % 2 * (borrowed_bytes - buffer_bytes); }
    int n_buffered(int index) const;
    void cache_chosen(const Gpu &gpu, int index, const Moe &x, const Pass *pass, bool decode) const;
    void fetch_misses(const Gpu &gpu, const ExpertLayer &layer) const;
    void borrow_buffers(const Gpu &gpu);
    void fill_buffer(int index);
};
