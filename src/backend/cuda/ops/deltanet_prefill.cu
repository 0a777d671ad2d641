/* Gated DeltaNet's chunkwise parallel form for prefill, CHUNK rows at a time on tensor cores. With G[t] the log of
 * the decay from the chunk's start through row t, D[t][j] = exp(G[t] - G[j]), and S the state at its start:
 *
 *     A[t][j] = beta[t] D[t][j] k[t].k[j]  for j < t
 *     delta   = (I + A)^-1 beta (v - exp(G) S'k)
 *     out[t]  = exp(G[t]) S'q[t] + sum over j <= t of D[t][j] q[t].k[j] delta[j]
 *     S       = exp(G[last]) S + sum over j of D[last][j] k[j] delta[j]'
 *
 * All chunks make their plans at once (deltanet_plan.cu); only the matmuls with S run in sequence. */
#include "backend/cuda/ops/deltanet_prefill.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32;
constexpr int SLICE = 16 * WARPS; /* values of a head that a block of the scan takes */

struct ScanShared : QueriesAndKeys {
    SharedTile<CHUNK, SLICE> v;
    SharedTile<CHUNK, CHUNK> solve, attend;
    ChunkDecays decays;

    __device__ void fill_start(const DeltanetPrefill &d, const ChunkScratch &scratch, int chunk, int head, int slice) {
        const ChunkPlan &plan = scratch.plans[chunk * d.op.value_heads + head];
        QueriesAndKeys::fill_start<THREADS>(d, scratch.mixed, chunk, head);
        v.fill_start<THREADS>(scratch.mixed[chunk * CHUNK] + (2 * d.op.key_heads + head) * DELTANET_DIM + slice * SLICE,
                              scratch.mixed.stride);
        solve.fill_start<THREADS>(&plan.solve[0][0], CHUNK);
        attend.fill_start<THREADS>(&plan.attend[0][0], CHUNK);
        if (threadIdx.x < sizeof decays / 16)
            copy_start((uint4 *)&decays + threadIdx.x, (const uint4 *)&plan.decays + threadIdx.x);
        copies_commit();
    }
};

/* out += x L', for a lower triangular L. */
DEVICE void multiply_lower(WarpRows &out, const WarpRows &x, const SharedTile<CHUNK, CHUNK> &l) {
#pragma unroll
    for (int j = 0; j < CHUNK; j += 16) {
        const Fragment left = fragment_of(x[j / 8], x[j / 8 + 1]);
#pragma unroll
        for (int t = j; t < CHUNK; t += 16) mma(out + t / 8, left, l.right_transposed(t, j));
    }
}

/* Everything is transposed, to [16 values, rows or keys]: a warp's results are then its own next left operands, and its
 * part of the state never leaves its registers. */
DEVICE void scan_chunk(const ScanShared &in, WarpState &state, WarpRows &out, SnapshotWriter &writer) {
    WarpRows error = {}, delta = {};
#pragma unroll
    for (int i = 0; i < DELTANET_DIM; i += 16) {
        const Fragment s = fragment_of(state[i / 8], state[i / 8 + 1]);
#pragma unroll
        for (int t = 0; t < CHUNK; t += 16) {
            mma(error + t / 8, s, in.k.right_transposed(t, i));
            mma(out + t / 8, s, in.q.right_transposed(t, i));
        }
    }
    scale_rows(out, in.decays.from_start);
    subtract_from_values(error, in.decays, [&](int t) { return in.v.left_transposed(t, 16 * warp_id()); });
    multiply_lower(delta, error, in.solve);
    multiply_lower(out, delta, in.attend);
    writer.next_chunk(state, delta, in.decays, [&](int t, int i) { return in.k.right(t, i); });

    const float decay = in.decays.from_start[CHUNK - 1];
    scale_rows(delta, in.decays.to_end);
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
    const int head = blockIdx.y, slice = blockIdx.x, chunks = d.chunks(), g = lane_id() / 4, t = lane_id() % 4;
    const int first_value = head * DELTANET_DIM + slice * SLICE + 16 * warp_id();
    SnapshotWriter writer = {snapshots, first_value, -d.padding()};
    WarpState state;
    pdl_wait();
    pdl_trigger();
    load_state(state, d, first_value);

    for (int chunk = 0, loaded = 0; chunk < chunks; chunk++) {
        if (loaded == chunk) {
            __syncthreads();
            shared[0].fill_start(d, scratch, loaded++, head, slice);
        }
        copies_wait<0>();
        __syncthreads();
        if (buffers == 2 && loaded < chunks) shared[loaded % 2].fill_start(d, scratch, loaded, head, slice), loaded++;
        WarpRows out = {};
        scan_chunk(shared[chunk & (buffers - 1)], state, out, writer);
#pragma unroll
        for (int n = 0; n < CHUNK / 4; n++) {
            const int row = d.first_row(chunk) + n / 2 * 8 + g;
            const unsigned pair = transpose_pairs(pack(out[n / 2][n % 2 * 2], out[n / 2][n % 2 * 2 + 1]));
            if (d.holds(row)) ((unsigned *)d.out.at(row, first_value + n % 2 * 8))[t] = pair;
        }
    }
    store_state(state, d, first_value);
}

constexpr int GATE_STEP = THREADS / 16, GATE_ROWS = 4 * GATE_STEP;

/* Applies the gated RMSNorm in place. A block takes one head of GATE_ROWS rows. */
__global__ void gate_outputs(const __grid_constant__ DeltanetPrefill d) {
    const int first = d.span.first_row + blockIdx.y * GATE_ROWS + threadIdx.x / 16;
    const int column = blockIdx.x * DELTANET_DIM + threadIdx.x % 16 * 8;
    const GatedNorm norm(d.op);
    uint4 values[GATE_ROWS / GATE_STEP] = {}, gates[GATE_ROWS / GATE_STEP] = {};
    pdl_wait();
    pdl_trigger();
#pragma unroll
    for (int i = 0, row = first; i < GATE_ROWS / GATE_STEP; i++, row += GATE_STEP)
        if (d.holds(row))
            values[i] = *(const uint4 *)d.out.at(row, column), gates[i] = *(const uint4 *)(d.z[row] + column);
#pragma unroll
    for (int i = 0, row = first; i < GATE_ROWS / GATE_STEP; i++, row += GATE_STEP) {
        const uint4 result = norm.apply(values[i], gates[i], d.epsilon, d.op.sigmoid_gate);
        if (d.holds(row)) *(uint4 *)d.out.at(row, column) = result;
    }
}

__global__ void store_history(const __grid_constant__ DeltanetPrefill d, int end) {
    const Span span = d.span;
    const int channel = blockIdx.x * DELTANET_DIM + threadIdx.x, row = end - 1 - blockIdx.y;
    pdl_wait();
    pdl_trigger();
    if (row >= 0) d.state.row(span.slot, span.pos + row)[channel] = d.qkv[span.first_row + row][channel];
}

void deltanet_prefill(const Gpu &gpu, const DeltanetPrefill &d, const ChunkScratch &scratch,
                      const DeltanetSnapshots &snapshots) {
    deltanet_plan(gpu, d, scratch);
    if (gpu.has_wgmma) return deltanet_scan_hopper(gpu, d, scratch, snapshots);
    const int buffers = gpu.shared_limit >= 2 * sizeof(ScanShared) ? 2 : 1;
    gpu.launch_pdl(scan_chunks, {dim3(DELTANET_DIM / SLICE, d.op.value_heads), THREADS, buffers * sizeof(ScanShared)},
                   d, scratch, snapshots, buffers);
    gpu.launch_pdl(gate_outputs, {dim3(d.op.value_heads, DIV_UP(d.span.n_rows, GATE_ROWS)), THREADS}, d);
}

void deltanet_store_history(const Gpu &gpu, const DeltanetPrefill &d, int end) {
    gpu.launch_pdl(store_history, {dim3(deltanet_channels(&d.op) / DELTANET_DIM, CONV_TAPS - 1), DELTANET_DIM}, d, end);
}
