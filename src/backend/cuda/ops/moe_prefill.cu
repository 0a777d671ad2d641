/* MoE for prefill: routes the rows, sorts their pairs by expert for the grouped GEMMs, and adds up the results. */
#include "backend/cuda/ops/moe.cuh"

constexpr int THREADS = 128;
constexpr int SIZE_STEP = 16, SIZES = WGMMA_GROUP_ROWS / SIZE_STEP + 1; /* groups are ordered by size */

/* Routes the rows, a warp to each. The order within an expert's list varies, and changes no row's result. Memory would
 * idle meanwhile, so the warps also prefetch some bytes of the experts' weights into L2. */
__global__ void route_rows(const __grid_constant__ Moe x, int n_rows, MoeScratch scratch, const char *weights,
                           int bytes) {
    constexpr int PIECE = 16 << 10, WARPS = THREADS / 32;
    const int row = blockIdx.x * WARPS + warp_id();
    for (int at = row * PIECE; at + PIECE <= bytes; at += gridDim.x * WARPS * PIECE) prefetch(weights + at, PIECE);
    pdl_wait();
    pdl_trigger();
    if (row >= n_rows) return;
    const Choice choice = choose_experts(x, row);
    if (lane_id() >= x.choices) return;
    const int place = lane_id() < x.n_active ? atomicAdd(scratch.counts + choice.expert, 1) : row;
    scratch.rows[choice.expert][place] = row;
    scratch.pairs[row * x.choices + lane_id()] = {choice, place};
}

/* Cuts each expert's pairs into even groups, in one block. Thread 0 takes the shared expert, and each further thread a
 * routed one. The largest groups come first, so that the GEMM's blocks finish together. */
__global__ void list_groups(int n_experts, int n_shared, int group_rows, int most, MoeScratch scratch) {
    __shared__ int totals[32], by_size[32];
    static_assert(SIZES <= 32, "a lane takes a size");
    if (threadIdx.x < 32) by_size[threadIdx.x] = 0;
    __syncthreads();
    pdl_wait();
    pdl_trigger();
    const bool is_routed = threadIdx.x && threadIdx.x <= n_experts;
    const int expert = threadIdx.x ? threadIdx.x - 1 : n_experts;
    const int count = is_routed ? scratch.counts[expert] : threadIdx.x ? 0 : n_shared;
    if (is_routed) scratch.counts[expert] = 0;
    const int mine = DIV_UP(count, group_rows), rows = ROUND_UP(DIV_UP(count, max(mine, 1)), SIZE_STEP);
    const int order = is_routed ? SIZES - rows / SIZE_STEP : 0;
    int first_group = atomicAdd(by_size + order, mine), start = lanes_before(ROUND_UP(count, 8));
    if (lane_id() == 31) totals[warp_id()] = start + ROUND_UP(count, 8);
    __syncthreads();
    start += lanes_sum(lane_id() < warp_id() ? totals[lane_id()] : 0);
    first_group += __shfl_sync(ALL_LANES, lanes_before(by_size[lane_id()]), order);
    for (int at = lanes_sum(by_size[lane_id()]) + threadIdx.x; at < most; at += blockDim.x) scratch.groups[at] = {};
    if (threadIdx.x <= n_experts) scratch.starts[expert] = start;
    for (int i = 0; i < mine; i++)
        scratch.groups[first_group + i] = {expert, start + i * rows, min(rows, count - i * rows),
                                           expert * scratch.rows.stride + i * rows};
}

/* Adds a row's results in order of rank. A thread takes eight columns of every hyper-connection stream. */
__global__ void add_experts(const __grid_constant__ Moe x, Rows<float> stream, MoeScratch scratch) {
    const int row = blockIdx.x, column = 8 * (blockIdx.y * THREADS + threadIdx.x);
    /* The GEMM ahead waited for the routing before it let this kernel start. */
    const MoeScratch::Pair pair = scratch.pairs[row * x.choices + min(lane_id(), x.choices - 1)];
    const int sorted = scratch.starts[pair.expert] + pair.place;
    const bool real = column < x.gains.width;
    pdl_wait();
    pdl_trigger();
    float2 sums[4] = {};
#pragma unroll 9
    for (int rank = 0; rank < x.choices; rank++) {
        const bf16 *results = scratch.results[__shfl_sync(ALL_LANES, sorted, rank)];
        const uint4 eight = __ldcg((const uint4 *)(results + (real ? column : 0)));
        const float weight = __shfl_sync(ALL_LANES, pair.weight, rank);
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] = multiply_add(unpack((&eight.x)[i]), weight, sums[i]);
    }
    for (int hc_stream = 0; real && hc_stream < x.gains.hc_streams; hc_stream++) {
        float4 *to = (float4 *)(stream[row] + hc_stream * x.gains.width + column);
        const float gain = x.gains.of(row, hc_stream);
        const float4 low = to[0], high = to[1];
        to[0] = multiply_add({sums[0].x, sums[0].y, sums[1].x, sums[1].y}, gain, low);
        to[1] = multiply_add({sums[2].x, sums[2].y, sums[3].x, sums[3].y}, gain, high);
    }
}

/* Returns the most rows in a group, where experts have a `mean` of rows. Smaller groups leave room for more stages,
 * which experts with few rows need to keep the memory busy. */
static int count_group_rows(const Gpu &gpu, int mean) {
    return mean <= FEW_ROWS ? std::min(ROUND_UP(3 * mean, SIZE_STEP), FEW_ROWS)
                            : std::min(ROUND_UP(2 * mean, SIZE_STEP), gemm_group_rows(gpu));
}

/* Returns the bytes of a stack's first gates to prefetch, which Hopper's L2 can hold. That gains 2 to 3% where nearly
 * every expert has rows, and so few that memory is the limit. */
static int count_prefetched(const Gpu &gpu, const ExpertStack &stack, int mean) {
    const ExpertMatrices &m = stack.gate;
    if (!gpu.has_wgmma || stack.offsets || mean < 4 || mean > FEW_ROWS) return 0;
    return std::min<size_t>((size_t)m.n_routed * m.routed.rows() * m.routed.row_bytes(), 32 << 20);
}

void moe_prefill(const Gpu &gpu, const Moe &x, const std::vector<ExpertStack> &stacks, PackedRows in,
                 Rows<float> stream, const MoeScratch &scratch) {
    const int n_rows = in.n_rows, n_shared = x.choices > x.n_active ? n_rows : 0;
    const int mean = DIV_UP(n_rows * x.n_active, x.n_experts), group_rows = count_group_rows(gpu, mean);
    const int most = scratch.most_groups(n_rows, x.n_experts, x.n_active, group_rows),
              shared = DIV_UP(n_shared, group_rows);
    const PackedRows hidden = {(uint4 *)x.hidden.first, scratch.most_pairs(n_rows, x.n_experts, x.n_active),
                               in.quantized};
    const ExpertStack &routed = stacks.back();
    gpu.launch_pdl(route_rows, {DIV_UP(n_rows, THREADS / 32), THREADS}, x, n_rows, scratch, routed.gate.routed.data,
                   count_prefetched(gpu, routed, mean));
    gpu.launch_pdl(list_groups, {1, ROUND_UP(x.n_experts + 1, 32)}, x.n_experts, n_shared, group_rows, most, scratch);
    for (const ExpertStack &stack : stacks) {
        const int first = stack.ranks.end == x.choices ? 0 : shared, end = stack.ranks.first == 0 ? most : shared;
        const auto multiply = [&](const ExpertMatrices &m, PackedRows from, const int *sources, GemmOutput out) {
            grouped_gemm(gpu, {m.routed, m.shared, m.n_routed, stack.offsets, scratch.groups + first, end - first,
                               group_rows, from, sources, out});
        };
        const auto fill_hidden = [&](const ExpertMatrices &m, GemmOutput::Kind kind) {
            multiply(m, in, scratch.rows.first, GemmOutput::packed(kind, hidden));
        };
        fill_hidden(stack.gate, stack.up.routed.data ? GemmOutput::GATE : GemmOutput::SWIGLU);
        if (stack.up.routed.data) fill_hidden(stack.up, GemmOutput::UP);
        multiply(stack.down, hidden, nullptr, GemmOutput::of(scratch.results));
    }
    gpu.launch_pdl(add_experts, {dim3(n_rows, DIV_UP(x.gains.width, 8 * THREADS)), THREADS}, x, stream, scratch);
}
