/* Packs streamed linears into loads. footprint.c adds up the same buffers. */
#include "backend/cuda/weight_streamer.cuh"

constexpr size_t MEASURED_LOADS = 8;

WeightStreamer::WeightStreamer(const std::vector<Run> &runs, Arena &device) {
    size_t buffer_bytes = 0;
    for (const Run &run : runs) buffer_bytes = std::max(buffer_bytes, run.bytes), pass_bytes += run.bytes;
    for (char *&buffer : buffers) buffer = device.take<char>(buffer_bytes);
    for (const Run &run : runs) {
        if (loads.empty() || loads.back().bytes + run.bytes > buffer_bytes) loads.push_back(run);
        else loads.back().bytes += run.bytes;
    }
}

void WeightStreamer::start(HostLink &started) {
    link = &started;
    std::vector<HostCopy> copies;
    for (size_t i = 0; i < MEASURED_LOADS; i++) copies.push_back(copy_of(i % loads.size()));
    link->measure(copies);
}

/* Returns the last load that begins at or before an op, or -1. */
int WeightStreamer::load_of(int op) const {
    const auto is_before = [](int index, const Run &load) { return index < load.first_op; };
    return std::upper_bound(loads.begin(), loads.end(), op, is_before) - loads.begin() - 1;
}

char *WeightStreamer::on_device(int op, const char *on_host) const {
    const HostCopy copy = copy_of(load_of(op));
    return on_host ? copy.to + (on_host - copy.from) : nullptr;
}

/* A graph cannot wait for an event from outside it, so each range of ops starts afresh. */
void WeightStreamer::before(int op, int first) const {
    const int load = load_of(op);
    if (op == first && op <= loads.back().first_op) link->hold_back();
    if (load >= 0 && loads[load].first_op == op) link->fetch({copy_of(load)});
}
