/* What the kernels of DeltaNet's prefill share. In the scan a warp holds 16 values of a head's state, as the
 * accumulators of [16 values, keys]. */
#pragma once

#include "backend/cuda/ops/deltanet.cuh"

struct QueriesAndKeys {
    SharedTile<CHUNK, DELTANET_DIM> q, k;

    template <int THREADS>
    __device__ void fill_start(const DeltanetPrefill &d, Rows<bf16> mixed, int chunk, int head) {
        const bf16 *queries = mixed[chunk * CHUNK] + d.key_head(head) * DELTANET_DIM;
        q.fill_start<THREADS>(queries, mixed.stride);
        k.fill_start<THREADS>(queries + d.op.key_heads * DELTANET_DIM, mixed.stride);
    }
};

using WarpState = float[DELTANET_DIM / 8][4];
using WarpRows = float[CHUNK / 8][4]; /* [16 values, a chunk's rows] */

/* Returns pair n of a lane's accumulators in the state matrices. The warp's values start at `first`, over all heads. */
DEVICE float2 &state_pair(float *matrices, int first, int n) {
    return ((float2 *)(matrices + (first + lane_id() / 4 + n % 2 * 8) * DELTANET_DIM))[n / 2 * 4 + lane_id() % 4];
}

DEVICE void load_state(WarpState &state, const DeltanetPrefill &d, int first) {
#pragma unroll
    for (int n = 0; n < DELTANET_DIM / 4; n++) {
        const float2 pair = d.span.pos ? state_pair(d.state.matrices(d.span.slot), first, n) : float2{};
        state[n / 2][n % 2 * 2] = pair.x, state[n / 2][n % 2 * 2 + 1] = pair.y;
    }
}

DEVICE void store_state(const WarpState &state, const DeltanetPrefill &d, int first) {
#pragma unroll
    for (int n = 0; n < DELTANET_DIM / 4; n++)
        state_pair(d.state.matrices(d.span.slot), first, n) = {state[n / 2][n % 2 * 2], state[n / 2][n % 2 * 2 + 1]};
}

/* Multiplies each row's column of x by its factor. */
DEVICE void scale_rows(WarpRows &x, const float (&factors)[CHUNK]) {
#pragma unroll
    for (int n = 0; n < CHUNK / 8; n++) {
        const float2 pair = ((const float2 *)factors)[4 * n + lane_id() % 4];
        x[n][0] *= pair.x, x[n][1] *= pair.y, x[n][2] *= pair.x, x[n][3] *= pair.y;
    }
}

/* Turns S'k into v - exp(G) S'k. `values(t)` is the transpose of the warp's v, for 16 rows from t on. */
template <class F>
DEVICE void subtract_from_values(WarpRows &error, const ChunkDecays &decays, F values) {
#pragma unroll
    for (int t = 0; t < CHUNK; t += 16) {
        const Fragment v = values(t);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 fade = ((const float2 *)decays.from_start)[t / 2 + i / 2 * 4 + lane_id() % 4];
            float *pair = &error[t / 8 + i / 2][i % 2 * 2];
            pair[0] = fmaf(-fade.x, pair[0], unpack(v.r[i]).x), pair[1] = fmaf(-fade.y, pair[1], unpack(v.r[i]).y);
        }
    }
}

/* Writes the snapshots on the way through a span. It leaves the running state alone, so a snapshot changes no bit of
 * the sequence that it is taken from. */
struct SnapshotWriter {
    const DeltanetSnapshots &snapshots;
    int first_value;
    int before; /* the rows of the span ahead of the next chunk */
    int taken = 0;

    /* `state` is that of the chunk's start, and `keys(t, i)` a block of its k as a right operand. */
    template <class F>
    __device__ __forceinline__ void next_chunk(const WarpState &state, const WarpRows &delta, const ChunkDecays &decays,
                                               F keys) {
#pragma unroll 1
        for (; taken < snapshots.n && snapshots.rows[taken] <= before + CHUNK; taken++) {
            const int n_rows = snapshots.rows[taken] - before;
            const float whole = decays.log2[n_rows - 1], decay = power_of_2(whole);
            Fragment faded[CHUNK / 16];
#pragma unroll
            for (int n = 0; n < CHUNK / 4; n++) {
                const int row = n / 2 * 8 + lane_id() % 4 * 2;
                const auto fade = [&](int i) {
                    return delta[n / 2][n % 2 * 2 + i] *
                           power_of_2(row + i < n_rows ? whole - decays.log2[row + i] : -INFINITY);
                };
                faded[n / 4].r[n % 4] = pack(fade(0), fade(1));
            }
#pragma unroll
            for (int i = 0; i < DELTANET_DIM; i += 16) {
                float sums[2][4];
#pragma unroll
                for (int n = 0; n < 8; n++) sums[n / 4][n % 4] = state[i / 8 + n / 4][n % 4] * decay;
#pragma unroll
                for (int t = 0; t < CHUNK; t += 16) mma(sums, faded[t / 16], keys(t, i));
#pragma unroll
                for (int n = 0; n < 4; n++)
                    state_pair(snapshots.matrices[taken], first_value, i / 4 + n) = {sums[n / 2][n % 2 * 2],
                                                                                     sums[n / 2][n % 2 * 2 + 1]};
            }
        }
        before += CHUNK;
    }
};

/* The gated RMSNorm of one head of one row, by 16 lanes with eight values each. */
struct GatedNorm {
    float weights[8];

    __device__ explicit GatedNorm(const deltanet_op &op) {
#pragma unroll
        for (int i = 0; i < 8; i++) weights[i] = op.norm[lane_id() % 16 * 8 + i];
    }

    __device__ uint4 apply(uint4 values, uint4 gates, float epsilon, bool sigmoid_gate) const {
        const auto gate = [&](float z) { return sigmoid_gate ? sigmoid(z) : silu(z); };
        const float2 x[4] = {unpack(values.x), unpack(values.y), unpack(values.z), unpack(values.w)};
        const float2 z[4] = {unpack(gates.x), unpack(gates.y), unpack(gates.z), unpack(gates.w)};
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) squares = fmaf(x[i].y, x[i].y, fmaf(x[i].x, x[i].x, squares));
        const float factor = rsqrtf(lanes_sum<16>(squares) / DELTANET_DIM + epsilon);
        const auto pair = [&](int i) {
            return pack(x[i].x * factor * weights[2 * i] * gate(z[i].x),
                        x[i].y * factor * weights[2 * i + 1] * gate(z[i].y));
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};

/* Fills the scratch for all of a span's chunks. */
void deltanet_plan(const Gpu &gpu, const DeltanetPrefill &d, const ChunkScratch &scratch);

/* The scan and the gated norm with Hopper's own instructions. */
void deltanet_scan_hopper(const Gpu &gpu, const DeltanetPrefill &d, const ChunkScratch &scratch,
                          const DeltanetSnapshots &snapshots);
