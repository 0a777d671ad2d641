/* Gated DeltaNet's chunkwise parallel form for prefill, CHUNK rows at a time on tensor cores. With G[t] the log of
 * the decay from the chunk's start through row t, D[t][j] = exp(G[t] - G[j]), and S the state at its start:
 *
 *     A[t][j] = beta[t] D[t][j] k[t].k[j]  for j < t
 *     delta   = (I + A)^-1 beta (v - exp(G) S'k)
 *     out[t]  = exp(G[t]) S'q[t] + sum over j <= t of D[t][j] q[t].k[j] delta[j]
 *     S       = exp(G[last]) S + sum over j of D[last][j] k[j] delta[j]'
 *
 * All chunks make their plans at once; only the matmuls with S run in sequence. */
#include "backend/cuda/ops/deltanet.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32;
constexpr int WARP_ROWS = 16;     /* rows that a warp convolves */
constexpr int SLICE = 16 * WARPS; /* values of a head that a block of the scan takes */
static_assert(CHUNK == WARP_ROWS * WARPS, "a block covers a chunk");

/* A warp takes WARP_ROWS rows of one head of q, k or v. Rows outside the span become zero. */
__global__ void convolve(const __grid_constant__ DeltanetPrefill d, Rows<bf16> mixed) {
    const Span span = d.span;
    const int head = blockIdx.x, first = d.first_row(blockIdx.y) + warp_id() * WARP_ROWS;
    float y[WARP_ROWS][4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const int channel = head * DELTANET_DIM + 4 * lane_id() + j;
        const auto input = [&](int row) {
            if (d.holds(row)) return (float)__ldg(d.qkv[row] + channel);
            const bool in_history = row < span.first_row && row > span.first_row - CONV_TAPS;
            return in_history ? d.state.row(span.slot, span.position(row))[channel] : 0;
        };
        Convolution conv(d.op.conv, channel, span.position(first), [&](int n) { return input(first - n); });
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++) y[r][j] = conv.next(input(first + r));
    }
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++) {
        float4 x = {y[r][0], y[r][1], y[r][2], y[r][3]};
        if (head < 2 * d.op.key_heads)
            x = x * rsqrtf((lanes_sum(dot(x, x)) + 1e-6f) * (head < d.op.key_heads ? DELTANET_DIM : 1));
        if (!d.holds(first + r)) x = {};
        ((uint2 *)(mixed[first + r - d.first_row(0)] + head * DELTANET_DIM))[lane_id()] = {pack(x.x, x.y),
                                                                                           pack(x.z, x.w)};
    }
}

struct QueriesAndKeys {
    SharedTile<CHUNK, DELTANET_DIM> q, k;

    __device__ void fill_start(const DeltanetPrefill &d, Rows<bf16> mixed, int chunk, int head) {
        const bf16 *queries = mixed[chunk * CHUNK] + d.key_head(head) * DELTANET_DIM;
        q.fill_start<THREADS>(queries, mixed.stride);
        k.fill_start<THREADS>(queries + d.op.key_heads * DELTANET_DIM, mixed.stride);
    }
};

struct PlanShared {
    union {
        QueriesAndKeys in;
        float a[CHUNK][CHUNK + 4];
    };
    float log_decay[CHUNK], beta[CHUNK];
};

/* Computes column `j` of (I + A)^-1, by forward substitution. */
DEVICE void invert_column(const PlanShared &shared, int j, ChunkPlan &plan) {
    float x[CHUNK];
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        float sums[4] = {};
#pragma unroll
        for (int m = 0; m < t; m++) sums[m % 4] = fmaf(shared.a[t][m], x[m], sums[m % 4]);
        x[t] = (t == j) - ((sums[0] + sums[1]) + (sums[2] + sums[3]));
        plan.solve[t][j] = x[t] * shared.beta[j];
    }
}

/* Makes the ChunkPlans. A block takes one head of one chunk. */
__global__ __launch_bounds__(THREADS) void plan_chunks(const __grid_constant__ DeltanetPrefill d,
                                                       ChunkScratch scratch) {
    __shared__ PlanShared shared;
    const int head = blockIdx.x, chunk = blockIdx.y, lane = lane_id();
    ChunkPlan &plan = scratch.plans[chunk * d.op.value_heads + head];
    shared.in.fill_start(d, scratch.mixed, chunk, head);
    copies_commit();
    if (warp_id() == 0) { /* a lane takes two rows */
        float steps[2];
        for (int i = 0; i < 2; i++) {
            const int row = d.first_row(chunk) + 2 * lane + i;
            steps[i] = d.holds(row) ? Decay(d.op, head).logarithm(d.a[row][head]) : 0;
            shared.beta[2 * lane + i] = d.holds(row) ? sigmoid(d.b[row][head]) : 0;
        }
        float sum = steps[0] + steps[1];
        for (int n = 1; n < 32; n *= 2) sum += __shfl_up_sync(ALL_LANES, sum, n) * (lane >= n);
        const float before = __shfl_up_sync(ALL_LANES, sum, 1) * (lane > 0);
        ((float2 *)plan.log_decay)[lane] = ((float2 *)shared.log_decay)[lane] = {before + steps[0], sum};
    }
    copies_wait<0>();
    __syncthreads();

    float kk[CHUNK / 8][4] = {}, qk[CHUNK / 8][4] = {};
#pragma unroll
    for (int i = 0; i < DELTANET_DIM; i += 16) {
        const Fragment k = shared.in.k.left(16 * warp_id(), i), q = shared.in.q.left(16 * warp_id(), i);
#pragma unroll
        for (int j = 0; j < CHUNK; j += 16) {
            if (j > 16 * warp_id()) break;
            const Fragment earlier = shared.in.k.right_transposed(j, i);
            mma(kk + j / 8, k, earlier);
            mma(qk + j / 8, q, earlier);
        }
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < CHUNK / 4; n++) {
        const int t = 16 * warp_id() + lane / 4 + n % 2 * 8, j = n / 2 * 8 + lane % 4 * 2;
        const auto fade = [&](int from) {
            return from <= t ? __expf(shared.log_decay[t] - shared.log_decay[from]) : 0;
        };
        const float *k = &kk[n / 2][n % 2 * 2], *q = &qk[n / 2][n % 2 * 2], fades[2] = {fade(j), fade(j + 1)};
        *(float2 *)&shared.a[t][j] = {shared.beta[t] * fades[0] * k[0], shared.beta[t] * fades[1] * k[1]};
        *(unsigned *)&plan.attend[t][j] = pack(fades[0] * q[0], fades[1] * q[1]);
    }
    __syncthreads();
    if (threadIdx.x < CHUNK) invert_column(shared, threadIdx.x, plan);
}

struct ScanShared : QueriesAndKeys {
    SharedTile<CHUNK, SLICE> v;
    SharedTile<CHUNK, CHUNK> solve, attend;
    float log_decay[CHUNK];

    __device__ void fill_start(const DeltanetPrefill &d, const ChunkScratch &scratch, int chunk, int head, int slice) {
        const ChunkPlan &plan = scratch.plans[chunk * d.op.value_heads + head];
        QueriesAndKeys::fill_start(d, scratch.mixed, chunk, head);
        v.fill_start<THREADS>(scratch.mixed[chunk * CHUNK] + (2 * d.op.key_heads + head) * DELTANET_DIM + slice * SLICE,
                              scratch.mixed.stride);
        solve.fill_start<THREADS>(&plan.solve[0][0], CHUNK);
        attend.fill_start<THREADS>(&plan.attend[0][0], CHUNK);
        if (threadIdx.x < CHUNK / 4) copy_start(log_decay + 4 * threadIdx.x, plan.log_decay + 4 * threadIdx.x);
        copies_commit();
    }

    /* Multiplies each row's column of x by exp(offset + sign * G). */
    __device__ void fade(float (&x)[CHUNK / 8][4], float offset, float sign) const {
#pragma unroll
        for (int n = 0; n < CHUNK / 4; n++) {
            const float factor = __expf(fmaf(sign, log_decay[n / 2 * 8 + lane_id() % 4 * 2 + n % 2], offset));
            x[n / 2][n % 2] *= factor, x[n / 2][n % 2 + 2] *= factor;
        }
    }
};

/* out += x L', for a lower triangular L. */
DEVICE void multiply_lower(float (&out)[CHUNK / 8][4], const float (&x)[CHUNK / 8][4],
                           const SharedTile<CHUNK, CHUNK> &l) {
#pragma unroll
    for (int j = 0; j < CHUNK; j += 16) {
        const Fragment left = fragment_of(x[j / 8], x[j / 8 + 1]);
#pragma unroll
        for (int t = j; t < CHUNK; t += 16) mma(out + t / 8, left, l.right_transposed(t, j));
    }
}

/* A lane's place in a head's state matrix: pair n of its accumulators. */
DEVICE float2 &state_pair(float *matrices, int n) {
    const int value = blockIdx.x * SLICE + 16 * warp_id() + lane_id() / 4 + n % 2 * 8;
    return ((float2 *)(matrices + (blockIdx.y * DELTANET_DIM + value) * DELTANET_DIM))[n / 2 * 4 + lane_id() % 4];
}

/* Writes the state after the first `n_rows` rows of a chunk, and leaves the running one alone. A snapshot therefore
 * changes no bit of the sequence that it is taken from. */
DEVICE void write_snapshot(const ScanShared &in, const float (&state)[DELTANET_DIM / 8][4],
                           const float (&delta)[CHUNK / 8][4], int n_rows, float *matrices) {
    const float whole = in.log_decay[n_rows - 1], decay = __expf(whole);
    Fragment faded[CHUNK / 16];
#pragma unroll
    for (int n = 0; n < CHUNK / 4; n++) {
        const int row = n / 2 * 8 + lane_id() % 4 * 2;
        const auto fade = [&](int i) {
            return row + i < n_rows ? delta[n / 2][n % 2 * 2 + i] * __expf(whole - in.log_decay[row + i]) : 0;
        };
        faded[n / 4].r[n % 4] = pack(fade(0), fade(1));
    }
#pragma unroll
    for (int i = 0; i < DELTANET_DIM; i += 16) {
        float sums[2][4];
#pragma unroll
        for (int n = 0; n < 8; n++) sums[n / 4][n % 4] = state[i / 8 + n / 4][n % 4] * decay;
#pragma unroll
        for (int t = 0; t < CHUNK; t += 16) mma(sums, faded[t / 16], in.k.right(t, i));
#pragma unroll
        for (int n = 0; n < 4; n++)
            state_pair(matrices, i / 4 + n) = {sums[n / 2][n % 2 * 2], sums[n / 2][n % 2 * 2 + 1]};
    }
}

/* Everything is transposed, to [16 values, rows or keys]: a warp's results are then its own next left operands, and its
 * part of the state never leaves its registers. `before_update(delta)` is called while the state is still that of the
 * chunk's start. */
template <class F>
DEVICE void scan_chunk(const ScanShared &in, float (&state)[DELTANET_DIM / 8][4], float (&out)[CHUNK / 8][4],
                       F before_update) {
    float error[CHUNK / 8][4] = {}, delta[CHUNK / 8][4] = {};
#pragma unroll
    for (int i = 0; i < DELTANET_DIM; i += 16) {
        const Fragment s = fragment_of(state[i / 8], state[i / 8 + 1]);
#pragma unroll
        for (int t = 0; t < CHUNK; t += 16) {
            mma(error + t / 8, s, in.k.right_transposed(t, i));
            mma(out + t / 8, s, in.q.right_transposed(t, i));
        }
    }
    in.fade(error, 0, 1);
    in.fade(out, 0, 1);
#pragma unroll
    for (int t = 0; t < CHUNK; t += 16) {
        const Fragment v = in.v.left_transposed(t, 16 * warp_id());
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float *pair = &error[t / 8 + i / 2][i % 2 * 2];
            pair[0] = unpack(v.r[i]).x - pair[0], pair[1] = unpack(v.r[i]).y - pair[1];
        }
    }
    multiply_lower(delta, error, in.solve);
    multiply_lower(out, delta, in.attend);
    before_update(delta);

    const float whole = in.log_decay[CHUNK - 1], decay = __expf(whole);
    in.fade(delta, whole, -1);
#pragma unroll
    for (int n = 0; n < DELTANET_DIM / 2; n++) state[n / 4][n % 4] *= decay;
#pragma unroll
    for (int t = 0; t < CHUNK; t += 16) {
        const Fragment left = fragment_of(delta[t / 8], delta[t / 8 + 1]);
#pragma unroll
        for (int i = 0; i < DELTANET_DIM; i += 16) mma(state + i / 8, left, in.k.right(t, i));
    }
}

/* A block takes SLICE values of one head through all the chunks. With two buffers it loads a chunk ahead. */
__global__ __launch_bounds__(THREADS) void scan_chunks(const __grid_constant__ DeltanetPrefill d, ChunkScratch scratch,
                                                       const __grid_constant__ DeltanetSnapshots snapshots,
                                                       int buffers) {
    ScanShared *shared = &dynamic_shared<ScanShared>();
    const Span span = d.span;
    const int head = blockIdx.y, slice = blockIdx.x, chunks = d.chunks();
    const int first_value = slice * SLICE + 16 * warp_id(), g = lane_id() / 4, t = lane_id() % 4;
    const auto stored = [&](int n) -> float2 & { return state_pair(d.state.matrices(span.slot), n); };
    float state[DELTANET_DIM / 8][4];
#pragma unroll
    for (int n = 0; n < DELTANET_DIM / 4; n++) *(float2 *)&state[n / 2][n % 2 * 2] = span.pos ? stored(n) : float2{};

    for (int chunk = 0, loaded = 0, taken = 0; chunk < chunks; chunk++) {
        if (loaded == chunk) {
            __syncthreads();
            shared[0].fill_start(d, scratch, loaded++, head, slice);
        }
        copies_wait<0>();
        __syncthreads();
        if (buffers == 2 && loaded < chunks) shared[loaded % 2].fill_start(d, scratch, loaded, head, slice), loaded++;
        float out[CHUNK / 8][4] = {};
        const ScanShared &in = shared[chunk & (buffers - 1)];
        scan_chunk(in, state, out, [&](const auto &delta) {
            const int before = chunk * CHUNK - d.padding();
#pragma unroll 1
            for (; taken < snapshots.n && snapshots.rows[taken] <= before + CHUNK; taken++)
                write_snapshot(in, state, delta, snapshots.rows[taken] - before, snapshots.matrices[taken]);
        });
#pragma unroll
        for (int n = 0; n < CHUNK / 4; n++) {
            const int row = d.first_row(chunk) + n / 2 * 8 + g;
            const unsigned pair = transpose_pairs(pack(out[n / 2][n % 2 * 2], out[n / 2][n % 2 * 2 + 1]));
            if (d.holds(row)) ((unsigned *)d.out.at(row, head * DELTANET_DIM + first_value + n % 2 * 8))[t] = pair;
        }
    }
#pragma unroll
    for (int n = 0; n < DELTANET_DIM / 4; n++) stored(n) = *(float2 *)&state[n / 2][n % 2 * 2];
}

/* Applies the gated RMSNorm in place. A warp takes one head of a few rows. */
__global__ void gate_outputs(const __grid_constant__ DeltanetPrefill d) {
    const int first = d.span.first_row + blockIdx.y * WARP_ROWS + warp_id(), end = d.span.first_row + d.span.n_rows;
    const int column = blockIdx.x * DELTANET_DIM + 4 * lane_id();
    const float4 weight = ((const float4 *)d.op.norm)[lane_id()];
    uint2 pairs[WARP_ROWS / WARPS];
    float z[WARP_ROWS / WARPS][4];
#pragma unroll
    for (int r = 0; r < WARP_ROWS / WARPS; r++) {
        const int row = min(first + r * WARPS, end - 1);
        if (row == first + r * WARPS) pairs[r] = *(uint2 *)d.out.at(row, column);
#pragma unroll
        for (int i = 0; i < 4; i++) z[r][i] = d.z[row][column + i];
    }
#pragma unroll
    for (int r = 0; r < WARP_ROWS / WARPS; r++) {
        if (first + r * WARPS >= end) break;
        const float4 o = {unpack(pairs[r].x).x, unpack(pairs[r].x).y, unpack(pairs[r].y).x, unpack(pairs[r].y).y};
        const float4 y = o * rsqrtf(lanes_sum(dot(o, o)) / DELTANET_DIM + d.epsilon);
        *(uint2 *)d.out.at(first + r * WARPS,
                           column) = {pack(y.x * weight.x * d.gate(z[r][0]), y.y * weight.y * d.gate(z[r][1])),
                                      pack(y.z * weight.z * d.gate(z[r][2]), y.w * weight.w * d.gate(z[r][3]))};
    }
}

__global__ void store_history(const __grid_constant__ DeltanetPrefill d, int end) {
    const Span span = d.span;
    const int channel = blockIdx.x * DELTANET_DIM + threadIdx.x, row = end - 1 - blockIdx.y;
    if (row >= 0) d.state.row(span.slot, span.pos + row)[channel] = d.qkv[span.first_row + row][channel];
}

void deltanet_prefill(const Gpu &gpu, const DeltanetPrefill &d, const ChunkScratch &scratch,
                      const DeltanetSnapshots &snapshots) {
    const int n_rows = d.span.n_rows, chunks = d.chunks(), all_heads = deltanet_channels(&d.op) / DELTANET_DIM;
    const int buffers = gpu.shared_limit >= 2 * sizeof(ScanShared) ? 2 : 1;
    gpu.launch(convolve, {dim3(all_heads, chunks), THREADS}, d, scratch.mixed);
    gpu.launch(plan_chunks, {dim3(d.op.value_heads, chunks), THREADS}, d, scratch);
    gpu.launch(scan_chunks, {dim3(DELTANET_DIM / SLICE, d.op.value_heads), THREADS, buffers * sizeof(ScanShared)}, d,
               scratch, snapshots, buffers);
    gpu.launch(gate_outputs, {dim3(d.op.value_heads, DIV_UP(n_rows, WARP_ROWS)), THREADS}, d);
}

void deltanet_store_history(const Gpu &gpu, const DeltanetPrefill &d, int end) {
    gpu.launch(store_history, {dim3(deltanet_channels(&d.op) / DELTANET_DIM, CONV_TAPS - 1), DELTANET_DIM}, d, end);
}
