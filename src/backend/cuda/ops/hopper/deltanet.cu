/* DeltaNet's scan over a span's chunks, as in ops/deltanet_prefill.cu, by WGMMA. A block takes one head. Two consumer
 * warpgroups each keep half of its state in their accumulators. A third applies the gated RMSNorm to their outputs, and
 * has TMA refill the stage that those were in. */
#include "backend/cuda/ops/deltanet_prefill.cuh"
#include "backend/cuda/ops/hopper/ring.cuh"
#include "backend/cuda/ops/hopper/tensor_map.cuh"
#include "backend/cuda/ops/hopper/wgmma.cuh"

constexpr int CONSUMERS = DELTANET_DIM / 64, THREADS = (1 + CONSUMERS) * WARPGROUP_THREADS, STAGES = 3;

struct ChunkStage {
    SwizzledTile<CHUNK, DELTANET_DIM> q, k, v; /* the outputs take the place of v */
    SwizzledTile<CHUNK, CHUNK> solve, attend;
    ChunkDecays decays;
};

using ChunkRing = Ring<ChunkStage, STAGES>;

struct ScanMemory {
    ChunkRing ring;
    uint4 gates[CHUNK * DELTANET_DIM / 8]; /* each thread's own, a chunk ahead */
};

struct ChunkMaps {
    CUtensorMap mixed, plans;
};

/* By one warp. */
DEVICE void start_chunk(ChunkRing &ring, const DeltanetPrefill &d, const ChunkMaps &maps, const ChunkPlan *plans,
                        int key_head, int chunk) {
    const ChunkRing::Cursor to = {ring, chunk % STAGES};
    const int head = blockIdx.x, plan = chunk * d.op.value_heads + head;
    const auto copy_head = [&](auto &tile, int index) {
        copy_box(to.full(), &tile, maps.mixed, 0, chunk * CHUNK, index * DELTANET_DIM / 64);
    };
    ChunkStage &stage = to.stage();
    to.full().expect(3 * sizeof stage.q + sizeof(ChunkPlan));
    copy_head(stage.k, d.op.key_heads + key_head);
    copy_head(stage.q, key_head);
    copy_head(stage.v, 2 * d.op.key_heads + head);
    copy_box(to.full(), &stage.solve, maps.plans, 0, 0, plan);
    to.full().copy(shared_address(&stage.decays), (const char *)&plans[plan].decays, sizeof stage.decays);
}

/* The third warpgroup's work. */
template <bool SIGMOID>
DEVICE void gate_chunks(ChunkRing &ring, uint4 *gates, const DeltanetPrefill &d, const ChunkMaps &maps,
                        const ChunkPlan *plans) {
    constexpr int STEP = WARPGROUP_THREADS / 16, ROWS = CHUNK / STEP, AT_ONCE = 4;
    const int mine = threadIdx.x / 16, column = threadIdx.x % 16 * 8, at = blockIdx.x * DELTANET_DIM + column;
    const int key_head = d.key_head(blockIdx.x);
    const bool loads = uniform_warp_id() == 0;
#pragma unroll 1
    for (int chunk = 0; loads && chunk < min(STAGES, d.chunks()); chunk++)
        start_chunk(ring, d, maps, plans, key_head, chunk);
    const GatedNorm norm(d.op);
    const bf16 *z = d.z[d.first_row(0) + mine] + at;
    bf16 *out = d.out.at(0, at) + (ptrdiff_t)(d.first_row(0) + mine) * d.out.row_stride;
    const auto start_gates = [&](int done, int first) {
#pragma unroll
        for (int i = done; i < done + AT_ONCE; i++, z += STEP * d.z.stride)
            if (d.holds(first + i * STEP)) copy_start(gates + i * WARPGROUP_THREADS, z);
        copies_commit();
    };
#pragma unroll
    for (int done = 0; done < ROWS; done += AT_ONCE) start_gates(done, d.first_row(0) + mine);
    ChunkRing::Cursor cursor = {ring};
#pragma unroll 1
    for (int chunk = 0; chunk < d.chunks(); chunk++, cursor.advance()) {
        const int first = d.first_row(chunk) + mine;
        cursor.empty().wait(cursor.round);
#pragma unroll
        for (int done = 0; done < ROWS; done += AT_ONCE) {
            uint4 outputs[AT_ONCE];
            copies_wait<ROWS / AT_ONCE - 1>();
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) outputs[i] = *(cursor.stage().v.at(mine, column) + (done + i) * STEP * 8);
            if (done + AT_ONCE == ROWS) {
                NamedBarrier<1, 4>::wait();
                if (loads && chunk + STAGES < d.chunks()) start_chunk(ring, d, maps, plans, key_head, chunk + STAGES);
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) { /* or each row's arithmetic would sink into a branch of its own */
                uint4 &result = outputs[i] =
                    norm.apply(outputs[i], gates[(done + i) * WARPGROUP_THREADS], d.epsilon, SIGMOID);
                materialize(result.x), materialize(result.y), materialize(result.z), materialize(result.w);
            }
            start_gates(done, first + CHUNK);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++, out += STEP * d.out.row_stride)
                if (d.holds(first + (done + i) * STEP)) *(uint4 *)out = outputs[i];
        }
    }
}

template <int OCTETS>
struct LeftOperand {
    Fragment steps[OCTETS / 2];

    __device__ explicit LeftOperand(const float (&x)[OCTETS][4]) {
#pragma unroll
        for (int i = 0; i < OCTETS / 2; i++) steps[i] = fragment_of(x[2 * i], x[2 * i + 1]);
    }

    /* Starts out = this * tile', plus out if `add`. */
    __device__ void start_transposed(WarpRows &out, const SwizzledTile<CHUNK, 8 * OCTETS> &tile,
                                     bool add = false) const {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < OCTETS / 2; i++) wgmma_transposed(out, steps[i], tile.descriptor(0, 16 * i), add || i);
        wgmma_commit();
    }
};

/* A consumer's work. */
DEVICE void scan_values(ChunkRing &ring, const DeltanetPrefill &d, const DeltanetSnapshots &snapshots) {
    const int value = 16 * (warp_id() - 4), first_value = blockIdx.x * DELTANET_DIM + value;
    SnapshotWriter writer = {snapshots, first_value, -d.padding()};
    ChunkRing::Cursor cursor = {ring};
    WarpState state;
    load_state(state, d, first_value);
#pragma unroll 1
    for (int chunk = d.chunks(); chunk > 0; chunk--) {
        const LeftOperand start(state);
        const ChunkRing::Cursor place = cursor.take_full();
        ChunkStage &in = place.stage();
        const auto values = [&](int t) { return matrix_row<true>(in.v, t, value); };
        WarpRows error, out, delta;
        start.start_transposed(error, in.k);
        start.start_transposed(out, in.q);
        wgmma_wait<1>(error);
        subtract_from_values(error, in.decays, [&](int t) { return load_matrices<true>(values(t)); });
        const LeftOperand errors(error);
        wgmma_wait<0>(out);
        errors.start_transposed(delta, in.solve);
        scale_rows(out, in.decays.from_start);
        wgmma_wait<0>(delta);
        writer.next_chunk(state, delta, in.decays,
                          [&](int t, int i) { return load_matrices<true>(matrix_row<false>(in.k, t, i)); });
        LeftOperand(delta).start_transposed(out, in.attend, true);

        scale_rows(delta, in.decays.to_end);
        const LeftOperand faded(delta);
#pragma unroll
        for (int n = 0; n < DELTANET_DIM / 2; n++) state[n / 4][n % 4] *= in.decays.from_start[CHUNK - 1];
        wgmma_fence();
#pragma unroll
        for (int t = 0; t < CHUNK; t += 16) wgmma(state, faded.steps[t / 16], in.k.descriptor(t, 0));
        wgmma_commit();
        wgmma_wait<1>(out);
#pragma unroll
        for (int t = 0; t < CHUNK; t += 16) store_matrices<true>(values(t), fragment_of(out[t / 8], out[t / 8 + 1]));
        async_proxy_fence(); /* TMA will overwrite them */
        wgmma_wait<0>(state);
        __syncwarp();
        place.release();
    }
    store_state(state, d, first_value);
}

__global__ __launch_bounds__(THREADS, 1) void scan_warpgroups(const __grid_constant__ ChunkMaps maps,
                                                              const __grid_constant__ DeltanetPrefill d,
                                                              const __grid_constant__ DeltanetSnapshots snapshots,
                                                              const ChunkPlan *plans) {
    auto &[ring, gates] = swizzled_shared<ScanMemory>();
    ring.init(1, 4 * CONSUMERS);
    __syncthreads();
    pdl_wait();
    pdl_trigger();
    if (uniform_warp_id() < 4) {
        release_registers<104>();
        if (d.op.sigmoid_gate) gate_chunks<true>(ring, gates + threadIdx.x, d, maps, plans);
        else gate_chunks<false>(ring, gates + threadIdx.x, d, maps, plans);
    } else {
        claim_registers<200>();
        scan_values(ring, d, snapshots);
    }
}

void deltanet_scan_hopper(const Gpu &gpu, const DeltanetPrefill &d, const ChunkScratch &scratch,
                          const DeltanetSnapshots &snapshots) {
    const size_t chunks = d.chunks(), panels = deltanet_channels(&d.op) / 64;
    const ChunkMaps maps = {
        tensor_map(scratch.mixed.first, 64,
                   {{chunks * CHUNK, scratch.mixed.stride * sizeof(bf16), CHUNK},
                    {panels, 64 * sizeof(bf16), DELTANET_DIM / 64}}),
        tensor_map(scratch.plans, CHUNK,
                   {{2 * CHUNK, CHUNK * sizeof(bf16), 2 * CHUNK}, {chunks * d.op.value_heads, sizeof(ChunkPlan), 1}})};
    gpu.launch_pdl(scan_warpgroups, {d.op.value_heads, THREADS, sizeof(ScanMemory)}, maps, d, snapshots, scratch.plans);
}
