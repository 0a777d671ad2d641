/* The mix op: blends the stream's lanes into a block's input, and finds the gains for its result. */
#pragma once

#include "backend/cuda/ops/gemm.cuh"
#include "backend/cuda/ops/stream.cuh"

struct Mix {
    Tiles down, up; /* inject's rows, if there are any, follow down's */
    const float *norm;
    float epsilon;
    Gains gains;
    Rows<bf16> hidden; /* scratch: between down and up */
    Operand out;

    __host__ __device__ int rank() const { return up.inputs; }

    /* Takes one output of down. */
    __device__ void activate(int row, int output, float sum) const {
        sum /= gains.lanes;
        if (output < rank()) hidden[row][output] = silu(sum);
        else if (output < down.outputs) gains.by_row[row][output - rank()] = 2 * sigmoid(sum);
    }
};

/* `factors` is scratch, for each lane's 1 / rms. */
void mix_generated(const Gpu &gpu, const Mix &mix, const FewStream &stream, int most_rows, Rows<float> factors);

struct MixScratch {
    Rows<bf16> normalized, gates; /* as wide as the stream */
    Rows<float> sums;             /* of down */
};

void mix_prompt(const Gpu &gpu, const Blas &blas, const Mix &mix, Rows<float> stream, int n_rows,
                const MixScratch &scratch);
