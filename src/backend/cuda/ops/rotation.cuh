#pragma once

#include "backend/cuda/ops/device.cuh"

/* rope(rms(x) * norm) for a warp, of which a lane has elements lane + 32 j. Element i becomes own * x[i] + other *
 * x[its partner], and those factors need no inputs. */
template <int D>
struct Rotation {
    int pairs;
    bool normed;
    float own[D / 32], other[D / 32];

    __device__ int partner(int i) const { return i < pairs ? i + pairs : i - pairs; }

    __device__ Rotation(const attention_op &op, const float *norm, int position) : pairs(op.rope_pairs), normed(norm) {
#pragma unroll
        for (int j = 0; j < D / 32; j++) {
            const int i = lane_id() + 32 * j;
            own[j] = 1, other[j] = 0;
            if (i < 2 * pairs) {
                sincosf(__fmul_rn(position, op.frequencies[min(i, partner(i))]), &other[j], &own[j]);
                other[j] *= (i < pairs ? -1 : 1) * (norm ? norm[partner(i)] : 1);
            }
            if (norm) own[j] *= norm[i];
        }
    }

    /* `x(i)` is an element. */
    template <class F>
    __device__ void apply(F x, float epsilon, bf16 *out) const {
        float turned[D / 32], squares = 0;
#pragma unroll
        for (int j = 0; j < D / 32; j++) {
            const int i = lane_id() + 32 * j;
            const float mine = x(i), its = i < 2 * pairs ? x(partner(i)) : 0;
            turned[j] = fmaf(own[j], mine, other[j] * its);
            squares = fmaf(mine, mine, squares);
        }
        const float factor = normed ? rsqrtf(lanes_sum(squares) / D + epsilon) : 1;
#pragma unroll
        for (int j = 0; j < D / 32; j++) out[lane_id() + 32 * j] = turned[j] * factor;
    }
};
