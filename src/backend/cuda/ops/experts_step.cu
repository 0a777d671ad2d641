/* Experts for generated rows, in two kernels: every chosen gate and up, then every down with the weighted sum. Each
 * block routes the rows for itself, so the second kernel has its weights before the first has finished. Rows that chose
 * the same expert share one reading of it. */
#include "backend/cuda/ops/experts.cuh"
#include "backend/cuda/ops/strip.cuh"

constexpr int MOST_PAIRS = FEW_ROWS * (MAX_ACTIVE_EXPERTS + 1);
constexpr int TEAM = 3, MOST_TEAMS = 5; /* a team of warps shares a tile row of gate and up */
constexpr int MOST_DOWN_WARPS = 16, STRIP_BYTES = 10 << 10;
constexpr int PREFETCH_BYTES = 64 << 10;

/* Up to STRIP_ROWS rows that chose one expert. */
struct Group {
    int expert, n_rows;
    unsigned rows; /* those, and any later ones */
};

struct alignas(16) Routing {
    unsigned rows_of[MOST_EXPERTS + 1]; /* by expert, a bit for each row */
    float weights[MOST_PAIRS], factors[FEW_ROWS];
    short experts[MOST_PAIRS], leaders[MOST_PAIRS]; /* by pair; and each group's first pair */
    int n_groups;

    __device__ void clear() {
        for (int i = threadIdx.x; i < COUNT(rows_of); i += blockDim.x) rows_of[i] = 0;
        __syncthreads();
    }

    /* By the whole block. Every block gets the same groups in the same order. */
    __device__ void find(const FewExperts &x, const Stack &stack, int n_rows) {
        for (int row = warp_id(); row < n_rows; row += blockDim.x / 32) {
            const Choice choice = choose_experts(x, row);
            if (lane_id() >= x.choices) continue;
            experts[row * x.choices + lane_id()] = choice.expert;
            weights[row * x.choices + lane_id()] = choice.weight;
            atomicOr(rows_of + choice.expert, 1u << row);
        }
        __syncthreads();
        int n = 0;
        for (int first = 0; warp_id() == 0 && first < n_rows * x.choices; first += 32) {
            const int pair = first + lane_id(), row = pair / x.choices, rank = pair % x.choices;
            const bool leads = row < n_rows && rank >= stack.first_rank && rank < stack.end_rank &&
                               __popc(rows_of[experts[pair]] & ((1u << row) - 1)) % STRIP_ROWS == 0;
            const unsigned all = __ballot_sync(ALL_LANES, leads);
            if (leads) leaders[n + __popc(all & ((1u << lane_id()) - 1))] = pair;
            n += __popc(all);
        }
        if (threadIdx.x == 0) n_groups = n;
        __syncthreads();
    }

    __device__ Group group(int index, int choices) const {
        const int pair = leaders[index];
        const unsigned rows = rows_of[experts[pair]] & ~0u << pair / choices;
        return {experts[pair], min(__popc(rows), STRIP_ROWS), rows};
    }

    /* For lane r, the pair of the group's row r or its last. */
    __device__ int my_pair(Group group, int choices) const {
        for (int r = min(lane_id(), group.n_rows - 1); r; r--) group.rows &= group.rows - 1;
        int pair = (__ffs(group.rows) - 1) * choices;
        while (experts[pair] != group.expert) pair++;
        return pair;
    }
};

/* The last warps take the first rows, which the first warps are routing. */
DEVICE void find_factors(const FewExperts &x, int columns, int inputs, int n_rows, float *factors) {
    for (int row = blockDim.x / 32 - 1 - warp_id(); row < n_rows; row += blockDim.x / 32) {
        float sum = 0;
        for (int i = lane_id(); x.normalize && i < columns; i += 32)
            sum = dot(((const float4 *)x.stream.squares[row])[i], {1, 1, 1, 1}, sum);
        factors[row] = x.normalize ? rsqrtf(lanes_sum(sum) / inputs + x.epsilon) : 1;
    }
}

/* Memory idles until the rows are routed, so the product after the experts is brought into L2 meanwhile. */
DEVICE void prefetch_share(const Tiles &m) {
    const int bytes = min(m.rows() * m.row_bytes() / gridDim.x / 16 * 16, PREFETCH_BYTES);
    prefetch(m.data + (size_t)m.rows() * blockIdx.x / gridDim.x * m.row_bytes(), bytes);
}

DEVICE void team_meet() {
    asm volatile("barrier.sync %0, %1;" ::"r"(1 + warp_id() / TEAM), "n"(TEAM * 32) : "memory");
}

/* In both kernels, the registers leave room for a block of the kernel ahead and of the one behind. */
template <class F>
__global__ __maxnreg__(64) void gate_up_groups(const __grid_constant__ FewExperts x,
                                               const __grid_constant__ Stack stack, int room) {
    Routing &routing = dynamic_shared<Routing>();
    char *memory = (char *)(&routing + 1) + warp_id() * room;
    const Tiles &m = stack.gate_up;
    const Columns columns(m.columns(), TEAM, warp_id() % TEAM);
    const int n_rows = x.pass->n_rows, teams = gridDim.x * blockDim.x / (32 * TEAM);
    Strip<F> strip(memory, room);
    routing.clear();
    if (warp_id() == 0) prefetch_share(x.next);
    await_inputs();
    release_next();
    find_factors(x, m.columns(), m.inputs, n_rows, routing.factors);
    routing.find(x, stack, n_rows);

    const auto weights = [&](int item) {
        const int expert = routing.experts[routing.leaders[item / m.rows()]];
        return stack.tiles<F>(m, expert, item % m.rows()) + columns.first * F::BYTES;
    };
    const int n_items = routing.n_groups * m.rows(); /* dealt out in turns, since groups of more rows take longer */
    for (int item = warp_id() / TEAM * gridDim.x + blockIdx.x; item < n_items; item += teams) {
        const Group group = routing.group(item / m.rows(), x.choices);
        const int pair = routing.my_pair(group, x.choices), row = pair / x.choices;
        strip.aim(weights(item), columns.n, group.n_rows);
        if (item + teams < n_items) prefetch(weights(item + teams), columns.n * F::BYTES);
        strip.leave(strip.multiply(x.in, row, columns.first));
        team_meet();
        if (const int second = warp_id() % TEAM; second < 2) { /* two warps finish a row of each lane's two */
            const int r = lane_id() % 4 * 2 + second;
            float gate = 0, up = 0;
#pragma unroll
            for (int part = 0; part < TEAM; part++) {
                const float *sums = (float *)(memory + (part - second) * room) + 4 * lane_id() + second;
                gate += sums[0], up += sums[2];
            }
            const float factor = routing.factors[__shfl_sync(ALL_LANES, row, r)];
            bf16 *out = x.hidden[__shfl_sync(ALL_LANES, pair, r)] + item % m.rows() * (TILE_OUTPUTS / 2);
            if (r < group.n_rows) out[lane_id() / 4] = silu(gate * factor) * (up * factor);
        }
        team_meet();
    }
}

/* One of a block's values of the stream, with all that it needs from memory. They are counted by row, lane and column.
 */
struct Addition {
    bool real;
    int row, column;
    float value = 0, gain = 0, weight = 0;

    __device__ Addition(const FewExperts &x, int index, int n_rows) {
        const int lane = index / TILE_OUTPUTS % x.gains.lanes;
        row = index / TILE_OUTPUTS / x.gains.lanes, real = row < n_rows;
        column = lane * x.gains.width + blockIdx.x * TILE_OUTPUTS + index % TILE_OUTPUTS;
        if (real) value = __ldcg(x.stream.values[row] + column), gain = x.gains.of(row, lane);
        if (real && x.norm) weight = x.norm[column];
    }
};

/* A block takes one tile row of every group. The results wait in shared memory, to be added in order of rank. */
template <class F>
__global__ __maxnreg__(80) void down_groups(const __grid_constant__ FewExperts x, const __grid_constant__ Stack stack,
                                            int room) {
    Routing &routing = dynamic_shared<Routing>();
    const Tiles &m = stack.down;
    const int n_rows = x.pass->n_rows, warps = blockDim.x / 32;
    float *results = (float *)((char *)(&routing + 1) + warps * room); /* [pairs, TILE_OUTPUTS] */
    release_next();
    Strip<F> strip((char *)(&routing + 1) + warp_id() * room, room);
    routing.clear();
    routing.find(x, stack, n_rows); /* the kernel ahead waited for the router before it let this one start */

    const auto weights = [&](int group) {
        return stack.tiles<F>(m, routing.experts[routing.leaders[group]], blockIdx.x);
    };
    const bool early = stack.end_rank == x.choices; /* no other stack has yet to add to the stream */
    Addition add(x, threadIdx.x, early ? n_rows : 0);
    for (int index = warp_id(); index < routing.n_groups; index += warps) {
        const Group group = routing.group(index, x.choices);
        strip.aim(weights(index), m.columns(), group.n_rows);
        strip.preload();
        if (index + warps < routing.n_groups) prefetch(weights(index + warps), m.columns() * F::BYTES);
        const int pair = routing.my_pair(group, x.choices);
        await_inputs();
        const float4 y = strip.multiply(Operand::plain(x.hidden), pair, 0);
#pragma unroll
        for (int second = 0; second < 2; second++) {
            const int r = lane_id() % 4 * 2 + second;
            float2 *out = (float2 *)(results + __shfl_sync(ALL_LANES, pair, r) * TILE_OUTPUTS);
            if (r < group.n_rows) out[lane_id() / 4] = second ? float2{y.y, y.w} : float2{y.x, y.z};
        }
    }
    await_inputs();
    if (!early) add = Addition(x, threadIdx.x, n_rows);
    __syncthreads();

    for (int index = threadIdx.x; __any_sync(ALL_LANES, add.real); add = Addition(x, index += blockDim.x, n_rows)) {
        const int first = add.row * x.choices;
        float sum = 0;
#pragma unroll 4
        for (int pair = first + stack.first_rank; add.real && pair < first + stack.end_rank; pair++)
            sum = fmaf(results[pair * TILE_OUTPUTS + index % TILE_OUTPUTS], routing.weights[pair], sum);
        x.stream.store(add.real, add.row, add.column, fmaf(sum, add.gain, add.value), add.weight);
    }
}

/* The fewest teams that finish one row in as few rounds as the most would. */
static void launch_gate_up(const Gpu &gpu, const FewExperts &x, const Stack &stack) {
    const Tiles &m = stack.gate_up;
    const int room = strip_room(m, DIV_UP(m.columns(), TEAM), STRIP_BYTES);
    const int items = DIV_UP(x.most_rows * (stack.end_rank - stack.first_rank) * m.rows(), gpu.processors);
    const int most = std::min<int>(MOST_TEAMS, (gpu.shared_limit - sizeof(Routing)) / (TEAM * room));
    const int warps = TEAM * DIV_UP(items, DIV_UP(items, most));
    with_format(m, [&](auto format) {
        gpu.chain(gate_up_groups<decltype(format)>, {gpu.processors, 32 * warps, sizeof(Routing) + warps * room}, x,
                  stack, room);
    });
}

static void launch_down(const Gpu &gpu, const FewExperts &x, const Stack &stack) {
    const Tiles &m = stack.down;
    const int room = strip_room(m, m.columns(), STRIP_BYTES);
    const size_t fixed = sizeof(Routing) + sizeof(float) * x.most_rows * x.choices * TILE_OUTPUTS;
    const int warps = std::min(
        {MOST_DOWN_WARPS, x.most_rows * (stack.end_rank - stack.first_rank), (int)((gpu.shared_limit - fixed) / room)});
    with_format(m, [&](auto format) {
        gpu.chain(down_groups<decltype(format)>, {m.rows(), 32 * warps, fixed + warps * room}, x, stack, room);
    });
}

void experts_generated(const Gpu &gpu, const FewExperts &x, const std::vector<Stack> &stacks) {
    for (const Stack &stack : stacks) launch_gate_up(gpu, x, stack);
    for (const Stack &stack : stacks) launch_down(gpu, x, stack);
}
