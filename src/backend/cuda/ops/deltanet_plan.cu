/* The part of DeltaNet's prefill that all chunks do at once: the convolution, and each head's ChunkPlan. The equations
 * are in deltanet_prefill.cu. */
#include "backend/cuda/ops/deltanet_prefill.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr int WARPS = 4, THREADS = WARPS * 32;
static_assert(CHUNK == 16 * WARPS, "a warp takes 16 rows of a chunk");

/* A block convolves chunk blockIdx.y of one head of q, k or v. A thread takes eight channels of eight rows. */
struct HeadConvolution {
    static constexpr int BEFORE = CONV_TAPS - 1, ROWS = 8;

    const DeltanetPrefill &d;
    int channel, first;
    float4 taps[8];
    uint4 inputs[BEFORE + ROWS];

    __device__ __forceinline__ HeadConvolution(const DeltanetPrefill &d, int head)
        : d(d), channel(head * DELTANET_DIM + threadIdx.x % 16 * 8),
          first(d.first_row(blockIdx.y) + threadIdx.x / 16 * ROWS) {
#pragma unroll
        for (int j = 0; j < 8; j++) taps[j] = __ldg((const float4 *)d.op.conv + channel + j);
    }

    __device__ __forceinline__ void load() {
        const Span &span = d.span;
        const bf16 *from = d.qkv[first - BEFORE] + channel;
#pragma unroll
        for (int i = 0; i < BEFORE + ROWS; i++, from += d.qkv.stride)
            inputs[i] = d.holds(first - BEFORE + i) ? *(const uint4 *)from : uint4{};
        if (first - BEFORE >= span.first_row) return;
#pragma unroll 1
        for (int back = 1; back <= min(BEFORE, span.pos); back++) {
            const float4 *x = (const float4 *)(d.state.row(span.slot, span.pos - back) + channel);
            const uint4 earlier = {pack(x[0].x, x[0].y), pack(x[0].z, x[0].w), pack(x[1].x, x[1].y),
                                   pack(x[1].z, x[1].w)};
#pragma unroll
            for (int i = 0; i < BEFORE + ROWS; i++)
                inputs[i] = first - BEFORE + i == span.first_row - back ? earlier : inputs[i];
        }
    }

    /* If NORMED, a row's squares sum to 1 / `divisor`. Rows outside the span become zero. */
    template <bool NORMED>
    __device__ __forceinline__ void store(Rows<bf16> mixed, float divisor = 1) const {
        bf16 *to = mixed[first - d.first_row(0)] + channel;
        float4 window[8] = {};
#pragma unroll
        for (int i = 0; i < BEFORE + ROWS; i++) {
            const unsigned pairs[4] = {inputs[i].x, inputs[i].y, inputs[i].z, inputs[i].w};
            float y[8], squares = 0;
#pragma unroll
            for (int j = 0; j < 8; j++) {
                window[j] = {window[j].y, window[j].z, window[j].w,
                             j % 2 ? unpack(pairs[j / 2]).y : unpack(pairs[j / 2]).x};
                y[j] = silu(dot(taps[j], window[j]));
                squares = fmaf(y[j], y[j], squares);
            }
            if (i < BEFORE) continue;
            const float factor = NORMED ? rsqrtf((lanes_sum<16>(squares) + 1e-6f) * divisor) : 1;
            const unsigned mask = -d.holds(first + i - BEFORE);
            const auto pair = [&](int j) { return pack(y[j] * factor, y[j + 1] * factor) & mask; };
            *(uint4 *)to = {pair(0), pair(2), pair(4), pair(6)};
            to += mixed.stride;
        }
    }
};

__global__ __launch_bounds__(THREADS, 4) void convolve_keys(const __grid_constant__ DeltanetPrefill d,
                                                            Rows<bf16> mixed) {
    HeadConvolution convolution(d, blockIdx.x);
    pdl_wait();
    pdl_trigger();
    convolution.load();
    convolution.store<true>(mixed, blockIdx.x < d.op.key_heads ? DELTANET_DIM : 1);
}

/* A 16 x 16 operand as the sum of two in bf16. Three products of those keep 16 bits, which the inverse needs where a
 * chunk's keys are alike. */
struct SplitFragment {
    Fragment high, low;
};

DEVICE uint2 split_pair(float x, float y) {
    const unsigned high = pack(x, y);
    return {high, pack(x - unpack(high).x, y - unpack(high).y)};
}

DEVICE SplitFragment split(const float (*c)[4]) {
    SplitFragment f;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint2 parts = split_pair(c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]);
        f.high.r[i] = parts.x, f.low.r[i] = parts.y;
    }
    return f;
}

/* (I + A)^-1 is found in blocks of 16 x 16. A warp takes the 16 rows from `first` on. */
struct Inversion {
    SharedTile<CHUNK, CHUNK> high, low; /* -A below the diagonal blocks, and in those their inverses */
    alignas(16) float diagonal[CHUNK][20];
    SharedTile<CHUNK, CHUNK> leaving; /* a result on its way out */

    /* c += left * the block at (row, column) */
    __device__ void multiply(float (*c)[4], const SplitFragment &left, int row, int column) const {
        const Fragment right = high.right(row, column);
        mma(c, left.low, right), mma(c, left.high, low.right(row, column)), mma(c, left.high, right);
    }

    /* Inverts a diagonal block by forward substitution, a lane to each column. */
    __device__ void invert_diagonal(int first) {
        const int j = lane_id() % 16;
        float x[16];
#pragma unroll
        for (int t = 0; t < 16; t++) {
            x[t] = t == j;
#pragma unroll
            for (int m = 0; m < t; m++) x[t] = fmaf(diagonal[first + t][m], x[m], x[t]);
        }
        uint16_t *to = (uint16_t *)&(lane_id() < 16 ? high : low).at[first][first + j];
#pragma unroll
        for (int t = 0; t < 16; t += 2) {
            const uint2 parts = split_pair(x[t], x[t + 1]);
            const unsigned mine = lane_id() < 16 ? parts.x : parts.y;
            to[t * (CHUNK + 8)] = mine, to[(t + 1) * (CHUNK + 8)] = mine >> 16;
        }
    }

    /* Writes a warp's rows of `leaving` out in whole lines, with zeros after the diagonal block. */
    __device__ void store(bf16 (&to)[CHUNK][CHUNK], int first) const {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 16; i += 4) {
            const int row = first + lane_id() / 8 + i, column = lane_id() % 8 * 8;
            *(uint4 *)&to[row][column] = column < first + 16 ? *(const uint4 *)&leaving.at[row][column] : uint4{};
        }
    }
};

struct Gates {
    alignas(8) float log2_decay[CHUNK], beta[CHUNK];

    /* What a lane needs for two rows of a warp's compute(). */
    struct Inputs {
        Decay decay;
        bf16 a[2], b[2];

        __device__ Inputs(const DeltanetPrefill &d, int head, bool wanted) : decay(d.op, head) {
            for (int i = 0, row = d.first_row(blockIdx.y) + 2 * lane_id(); i < 2; i++, row++)
                a[i] = wanted && d.holds(row) ? d.a[row][head] : bf16{},
                b[i] = wanted && d.holds(row) ? d.b[row][head] : bf16{};
        }
    };

    /* Rows outside the span neither decay the state nor add to it. */
    __device__ void compute(const DeltanetPrefill &d, const Inputs &in, ChunkDecays &out) {
        const int lane = lane_id(), first = d.first_row(blockIdx.y) + 2 * lane;
        float steps[2];
        for (int i = 0; i < 2; i++) {
            steps[i] = d.holds(first + i) ? in.decay.logarithm(in.a[i]) * LOG2_E : 0;
            beta[2 * lane + i] = d.holds(first + i) ? sigmoid(in.b[i]) : 0;
        }
        float sum = steps[0] + steps[1];
        for (int n = 1; n < 32; n *= 2) sum += __shfl_up_sync(ALL_LANES, sum, n) * (lane >= n);
        const float2 g = {__shfl_up_sync(ALL_LANES, sum, 1) * (lane > 0) + steps[0], sum};
        const float whole = __shfl_sync(ALL_LANES, sum, 31);
        ((float2 *)out.log2)[lane] = ((float2 *)log2_decay)[lane] = g;
        ((float2 *)out.from_start)[lane] = {power_of_2(g.x), power_of_2(g.y)};
        ((float2 *)out.to_end)[lane] = {power_of_2(whole - g.x), power_of_2(whole - g.y)};
    }
};

/* Makes the plan from a warp's rows of k k' and q k'. With X = (I + A)^-1, block (i, j) of X is
 * (I - the sum over m > j of X[i][m] A[m][j]) X[j][j], so a warp goes from its diagonal block to the left. */
DEVICE void make_plan(Inversion &inverse, const Gates &gates, int first, const WarpRows &kk, const WarpRows &qk,
                      ChunkPlan &plan) {
    const int top = first + lane_id() / 4, pair = lane_id() % 4 * 2;
    const float logs[2] = {gates.log2_decay[top], gates.log2_decay[top + 8]},
                betas[2] = {gates.beta[top], gates.beta[top + 8]};
#pragma unroll
    for (int j = 0; j < CHUNK; j += 16) {
        if (j > first) break;
        const float2 earlier[2] = {*(const float2 *)&gates.log2_decay[j + pair],
                                   *(const float2 *)&gates.log2_decay[j + 8 + pair]};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int t = top + i % 2 * 8, column = j + i / 2 * 8 + pair;
            const float fades[2] = {power_of_2(column <= t ? logs[i % 2] - earlier[i / 2].x : -INFINITY),
                                    power_of_2(column < t ? logs[i % 2] - earlier[i / 2].y : -INFINITY)};
            const float *k = &kk[j / 8 + i / 2][i % 2 * 2], *q = &qk[j / 8 + i / 2][i % 2 * 2];
            const float2 a = {-betas[i % 2] * fades[0] * k[0], -betas[i % 2] * fades[1] * k[1]};
            const uint2 parts = split_pair(a.x, a.y);
            *(unsigned *)&inverse.leaving.at[t][column] = pack(fades[0] * q[0], fades[1] * q[1]);
            *(unsigned *)&inverse.high.at[t][column] = parts.x, *(unsigned *)&inverse.low.at[t][column] = parts.y;
            if (j == first) *(float2 *)&inverse.diagonal[t][column - j] = a;
        }
    }
    inverse.store(plan.attend, first);
    inverse.invert_diagonal(first);
    __syncthreads();

    WarpRows sums = {};
#pragma unroll
    for (int j = CHUNK - 16; j >= 0; j -= 16) {
        if (j > first) continue;
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (j == first) sums[j / 8][i] = sums[j / 8 + 1][2 + i] = lane_id() / 4 == pair + i;
        float x[2][4] = {};
        inverse.multiply(x, split(sums + j / 8), j, j);
        const SplitFragment found = split(x);
#pragma unroll
        for (int earlier = j - 16; earlier >= 0; earlier -= 16) inverse.multiply(sums + earlier / 8, found, j, earlier);
        const float2 beta[2] = {*(const float2 *)&gates.beta[j + pair], *(const float2 *)&gates.beta[j + 8 + pair]};
#pragma unroll
        for (int i = 0; i < 4; i++)
            *(unsigned *)&inverse.leaving.at[top + i % 2 * 8][j + i / 2 * 8 + pair] =
                pack(x[i / 2][i % 2 * 2] * beta[i / 2].x, x[i / 2][i % 2 * 2 + 1] * beta[i / 2].y);
    }
    inverse.store(plan.solve, first);
}

/* A block takes one value head of one chunk. It convolves v, which is bound by memory, while q and k are on their way
 * for the plan, which is not. */
__global__ __launch_bounds__(THREADS, 4) void plan_chunks(const __grid_constant__ DeltanetPrefill d,
                                                          ChunkScratch scratch) {
    __shared__ union {
        QueriesAndKeys in;
        Inversion inverse;
    } shared;
    __shared__ Gates gates;
    const int head = blockIdx.x, chunk = blockIdx.y;
    const int first = 16 * __shfl_sync(ALL_LANES, (warp_id() + head) % WARPS, 0); /* spreads the long rows over an SM */
    ChunkPlan &plan = scratch.plans[chunk * d.op.value_heads + head];
    HeadConvolution values(d, 2 * d.op.key_heads + head);
    const Gates::Inputs inputs(d, head, first == 0); /* convolve_keys() has waited for the projections */
    values.load();
    pdl_wait();
    pdl_trigger();
    shared.in.fill_start<THREADS>(d, scratch.mixed, chunk, head);
    if (first == 0) gates.compute(d, inputs, plan.decays);
    values.store<false>(scratch.mixed);
    copies_wait_all();
    __syncthreads();

    WarpRows kk = {}, qk = {};
#pragma unroll
    for (int half = 0; half < DELTANET_DIM; half += 64) {
        Fragment k[4], q[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            k[i] = shared.in.k.left(first, half + 16 * i), q[i] = shared.in.q.left(first, half + 16 * i);
#pragma unroll
        for (int j = 0; j < CHUNK; j += 16) {
            if (j > first) break;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Fragment earlier = shared.in.k.right_transposed(j, half + 16 * i);
                mma(kk + j / 8, k[i], earlier), mma(qk + j / 8, q[i], earlier);
            }
        }
    }
    __syncthreads();
    make_plan(shared.inverse, gates, first, kk, qk, plan);
}

void deltanet_plan(const Gpu &gpu, const DeltanetPrefill &d, const ChunkScratch &scratch) {
    gpu.launch_pdl(convolve_keys, {dim3(2 * d.op.key_heads, d.chunks()), THREADS}, d, scratch.mixed);
    gpu.launch_pdl(plan_chunks, {dim3(d.op.value_heads, d.chunks()), THREADS}, d, scratch);
}
