/* Orders copies of weights against the kernels that read them, with events that a graph can capture. */
#include "backend/cuda/host_link.cuh"

extern "C" {
#include "base/platform.h"
}

static const char *const FETCHING = "copying weights to the GPU";

HostLink::HostLink(const Gpu &gpu, bool pageable) : gpu(gpu) {
    cudaStream_t made;
    check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), "creating a stream");
    stream.reset(made);
    if (pageable) ring = std::make_unique<PinnedRing>(gpu.threads);
}

void HostLink::hold_back() {
    check(cudaEventRecord(released.get(), gpu.stream), FETCHING);
}

void HostLink::fetch(const std::vector<HostCopy> &copies) {
    check(cudaStreamWaitEvent(stream.get(), released.get()), FETCHING);
    hold_back();
    if (ring) ring->copy(copies, stream.get());
    else
        for (const HostCopy &copy : copies)
            check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyHostToDevice, stream.get()), FETCHING);
    check(cudaEventRecord(filled.get(), stream.get()), FETCHING);
    check(cudaStreamWaitEvent(gpu.stream, filled.get()), FETCHING);
}

/* An idle link runs at a lower speed, so the first copy is also made once beforehand. */
void HostLink::measure(const std::vector<HostCopy> &copies) {
    hold_back();
    fetch({copies.front()});
    gpu.finish();
    const double start = clock_seconds();
    fetch(copies);
    gpu.finish();
    const double seconds = clock_seconds() - start;
    rate = 0;
    for (const HostCopy &copy : copies) rate += copy.bytes / seconds;
}

void HostLink::end_batch() {
    Reading &reading = readings[n_ended++ % BACKEND_QUEUE];
    reading.streamed_bytes = streamed_bytes;
    if (!counted_on_device) return;
    gpu.copy(reading.from_device.get(), counted_on_device, sizeof(link_traffic));
    check(cudaEventRecord(reading.arrived.get(), gpu.stream), "counting the expert cache's hits");
}

link_traffic HostLink::collect_batch() {
    const Reading &reading = readings[n_collected++ % BACKEND_QUEUE];
    check(cudaEventSynchronize(reading.arrived.get()), "counting the expert cache's hits");
    link_traffic totals = counted_on_device ? *(const link_traffic *)reading.from_device.get() : link_traffic{};
    totals.bytes += reading.streamed_bytes;
    return totals;
}
