/* The way over PCIe for weights that lie on the host: a stream of copies beside the GPU's own, and a count of their
 * traffic.
 *
 * Copies go into two buffers in turn. fetch() is called just before the kernels that read one, but its copies wait only
 * for the kernels before the previous fetch(). So they overlap those that read the other buffer, whether in a graph or
 * not. */
#pragma once

#include "backend/cuda/pinned_ring.cuh"

extern "C" {
#include "backend/backend.h"
}

class HostLink {
  public:
    /* The weights of a `pageable` link pass through a PinnedRing. The host then takes part, so no graph can fetch. */
    HostLink(const Gpu &gpu, bool pageable);

    void hold_back(); /* the next fetch() waits for all that the GPU has been given so far */
    void fetch(const std::vector<HostCopy> &copies);

    void measure(const std::vector<HostCopy> &copies); /* makes the copies, waits for them, and sets `rate` */
    double rate = 0;                                   /* bytes a second */

    /* Decode's traffic is the sum of what kernels add to the first, which may be null, and the host to the second. */
    const link_traffic *counted_on_device = nullptr;
    double streamed_bytes = 0;

    /* These follow a batch's submit() and its wait(). The second returns the totals up to the end of that batch. */
    void end_batch();
    link_traffic collect_batch();

  private:
    const Gpu &gpu;
    Owned<cudaStream_t, cudaStreamDestroy> stream;
    const Event released = create_event(cudaEventDisableTiming), filled = create_event(cudaEventDisableTiming);
    std::unique_ptr<PinnedRing> ring; /* or null */

    struct Reading {
        Event arrived = create_event(cudaEventDisableTiming);
        PinnedMemory from_device = {sizeof(link_traffic), "a count"};
        double streamed_bytes;
    } readings[BACKEND_QUEUE];
    unsigned n_ended = 0, n_collected = 0;
};
