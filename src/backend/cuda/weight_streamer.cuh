/* Streams a dense model's linears (backend/streaming.h) from the host in every pass. They cross in loads, into two
 * buffers in turn, each while the ops from the load before it run. A matrix always has the same place in its buffer, so
 * the kernels and their graphs are those of a resident model. */
#pragma once

#include "backend/cuda/host_link.cuh"

class WeightStreamer {
  public:
    /* The streamed linears of one input. Those of the next lie right after them on the host. */
    struct Run {
        int first_op;
        const char *on_host;
        size_t bytes;
    };

    WeightStreamer(const std::vector<Run> &runs, Arena &device);
    void start(HostLink &link); /* once the weights are on the host */

    /* Returns where the kernels find a matrix of a streamed op. */
    char *on_device(int op, const char *on_host) const;

    /* This goes before each op's kernels. `first` is where the ops begin that are launched or captured together. */
    void before(int op, int first) const;

    void count_decode_pass() const { link->streamed_bytes += pass_bytes; }

  private:
    std::vector<Run> loads; /* each is as many runs as fit in a buffer */
    size_t pass_bytes = 0;
    char *buffers[2];
    HostLink *link = nullptr;

    int load_of(int op) const;
    HostCopy copy_of(int load) const { return {buffers[load % 2], loads[load].on_host, loads[load].bytes}; }
};
