/* The hyper-connection op: blends the residual streams into a block's input, and computes the gains for its result. */
#pragma once

#include "backend/cuda/ops/gemm.cuh"
#include "backend/cuda/ops/stream.cuh"

struct HyperConnection {
    Tiles down, up; /* inject's rows, if there are any, follow down's */
    const float *norm;
    float epsilon;
    Gains gains;
    Operand out;
    float per_hc_stream = 1.0f / gains.hc_streams;

    __host__ __device__ int rank() const { return up.inputs; }

    __device__ float hidden_of(float sum) const { return silu(sum * per_hc_stream); }
    __device__ float gain_of(float sum) const { return 2 * sigmoid(sum * per_hc_stream); }
};

/* `sums` and `factors` are scratch, for each stream's part of down and its 1 / rms. */
void hyper_connection_decode(const Gpu &gpu, const HyperConnection &hc, const DecodeStream &stream, int most_rows,
                             Rows<float> sums, Rows<float> factors);

struct HyperConnectionScratch {
    Rows<bf16> normalized, gates; /* as wide as the stream */
    Rows<float> sums;             /* of down */
    Rows<bf16> hidden;            /* between down and up */
    PackedRows packed;
};

void hyper_connection_prefill(const Gpu &gpu, const HyperConnection &hc, Rows<float> stream, int n_rows,
                              const HyperConnectionScratch &scratch);
