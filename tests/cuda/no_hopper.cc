/* Takes the place of src/backend/cuda/ops/hopper/, which the simulated GPU is too old to run. */
#include "backend/cuda/ops/attention.cuh"
#include "backend/cuda/ops/gemm_parts.cuh"

void gemm_hopper(const Gpu &, const GemmLaunch &) {
    simulator::fault("a kernel for Hopper was launched");
}

void attend_prefill_hopper(const Gpu &, const Attention<bf16> &, Span, const Partials &, int) {
    simulator::fault("a kernel for Hopper was launched");
}
