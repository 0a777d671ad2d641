/* The device's half of the expert cache: it finds each chosen expert a place to be read from, and copies misses into
 * slots. No launch depends on the routing, so all of it can be in a CUDA graph. */
#pragma once

#include "backend/cuda/ops/moe.cuh"

extern "C" {
#include "backend/backend.h"
}

constexpr short NO_EXPERT = -1, NO_SLOT = -1;

struct SlotEntry {
    short slot, expert;
};

/* One MoE op's routed experts. Each is `expert_bytes` of tiles, with its matrices one after another. */
struct ExpertLayer {
    char *host; /* all of them */
    char *slots;
    char *spare;        /* where those without a slot are read: `host`, or a buffer as large on the device */
    SlotEntry *entries; /* one for each slot, the least recently used first */
    size_t expert_bytes;
    int n_experts, n_slots;

    __host__ __device__ char *on_host(int expert) const { return host + expert * expert_bytes; }
    __host__ __device__ char *in_slot(int slot) const { return slots + slot * expert_bytes; }
    __host__ __device__ char *place_of(SlotEntry e) const {
        return e.slot == NO_SLOT ? spare + e.expert * expert_bytes : in_slot(e.slot);
    }
};

struct Misses {
    int n, n_with_slots; /* those come first */
    SlotEntry list[MOST_EXPERTS];
};

/* What one layer leaves for the kernels that follow, and the next overwrites. */
struct Placement {
    int64_t offsets[MOST_EXPERTS]; /* for CachedMatrices */
    Misses misses;
};

/* A program's forced routing, with what seeds it. */
struct ForcedRouting : forced_routing {
    int layer;
    Rows<int> tokens;
};

/* Once the router has run for the pass: gives the chosen experts that miss the least recently used slots that the pass
 * does not need, as far as there are any. `counts` may be null. */
void assign_expert_slots(const Gpu &gpu, const ExpertLayer &layer, const Moe &x, const Pass *pass,
                         const ForcedRouting &routing, Placement *placement, link_traffic *counts);

/* Then copies those from pinned memory into their slots. */
void copy_missing_experts(const Gpu &gpu, const ExpertLayer &layer, const Placement *placement);

/* Places every expert without changing the cache: in its slot, or else in a buffer that has room for the first
 * `n_buffered` by number, or else on the host. */
void place_all_experts(const Gpu &gpu, const ExpertLayer &layer, const char *buffer, int n_buffered,
                       Placement *placement);
