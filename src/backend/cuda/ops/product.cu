/* One block on each processor takes an equal run of tile rows, a band of a few at a time. Its warps have jobs. One
 * streams the weights through a ring in shared memory, starting before the inputs exist; one adds the inputs to each
 * stage; one finds the rows' rms; and WORKERS share out the tile columns. Weights are the tensor cores' 16-row operand
 * and activations the 8-column one, so eight rows cost little more than one.
 *
 * The workers load nothing from global memory in their loop: behind the weights, such a load takes over a microsecond.
 */
#include "backend/cuda/ops/product.cuh"

#include "backend/cuda/ops/barrier.cuh"

constexpr int WORKERS = Operand::BLOCK / TILE_INPUTS; /* a stage of the ring has a tile column for each */
constexpr int WEIGHT_LOADER = WORKERS, INPUT_LOADER = WORKERS + 1, NORMER = WORKERS + 2, WARPS = WORKERS + 3;
constexpr int MAX_STAGES = 16;

/* Over half of a Hopper processor's shared memory, or the next product's blocks would pile up two to a processor, which
 * cost 25%. More only puts the first inputs behind a longer queue of weights: the 27B lost 4% at 180 KB, 8% at 220. */
constexpr int SHARED_BYTES = 130 << 10;

/* Of the next product's weights, for each block. It gains 1 to 2%; from 120 KB on it loses. */
constexpr int PREFETCH_BYTES = 48 << 10;

using RingReady = Meeting<1, WORKERS + 2>;
using FactorsReady = Meeting<2, WORKERS + 1>;
using WorkersMeet = Meeting<3, WORKERS>;

/* How the blocks share a matrix's tile rows. */
struct Division {
    int each, extra;

    __device__ int begin(int block) const { return block * each + min(block, extra); }
};

struct Geometry {
    Division rows, next_rows;
    int stages, stage_bytes;
};

template <class F, int BAND>
struct Stage {
    char tiles[BAND][WORKERS][F::BYTES];
    bf16 inputs[1][Operand::PADDED]; /* and the other rows after it */

    static constexpr int bytes(int rows) { return sizeof tiles + rows * sizeof inputs; }
};

template <class F, int BAND>
struct Shared {
    uint64_t filled[MAX_STAGES], emptied[MAX_STAGES];
    float factors[FEW_ROWS];            /* what each row's sums must be multiplied by */
    float4 exchange[BAND][WORKERS][32]; /* the workers' sums */
};

/* A warp's place in the ring, which follows Shared. */
template <class F, int BAND>
struct Cursor {
    Shared<F, BAND> &shared;
    const Geometry &g;
    int index = 0, round = 0;

    __device__ Stage<F, BAND> &stage() const {
        return *(Stage<F, BAND> *)((char *)(&shared + 1) + index * g.stage_bytes);
    }
    __device__ Barrier full() const { return {shared_address(shared.filled + index)}; }
    __device__ Barrier empty() const { return {shared_address(shared.emptied + index)}; }
    __device__ void await_room() const {
        if (round) empty().wait(round - 1);
    }
    __device__ void advance() {
        if (++index == g.stages) index = 0, round++;
    }
};

template <class F, int BAND>
DEVICE void load_weights(Cursor<F, BAND> at, const Tiles &m, int begin, int end) {
    const int row_bytes = m.columns() * F::BYTES;
    for (int first = begin; first < end; first += BAND) {
        const char *band = m.data + (size_t)first * row_bytes;
        const int rows = min(BAND, end - first);
#pragma unroll 1
        for (int done = 0; done < row_bytes; done += WORKERS * F::BYTES, at.advance()) {
            const int bytes = min(WORKERS * F::BYTES, row_bytes - done);
            at.await_room();
#pragma unroll
            for (int i = 0; i < BAND; i++)
                if (i < rows) at.full().copy(shared_address(at.stage().tiles[i]), band + i * row_bytes + done, bytes);
            at.full().expect(rows * bytes);
        }
    }
}

template <class F, int BAND>
DEVICE void load_inputs(Cursor<F, BAND> at, const Product &p, int begin, int end) {
    const int bytes = p.most_rows * Operand::PADDED * sizeof(bf16);
    for (int first = begin; first < end; first += BAND) {
#pragma unroll 1
        for (int block = 0; block * Operand::BLOCK < p.weights.inputs; block++, at.advance()) {
            at.await_room();
            at.full().copy(shared_address(at.stage().inputs), (const char *)(p.in.first + block * p.in.block_stride),
                           bytes);
            at.full().expect(bytes);
        }
    }
}

/* Memory would idle from this product's last load until the next one's first. */
DEVICE void prefetch_next(const Tiles &next, const Geometry &g) {
    const int begin = g.next_rows.begin(blockIdx.x), rows = min(4, g.next_rows.begin(blockIdx.x + 1) - begin);
    const int bytes = min(next.row_bytes(), rows == 3 ? PREFETCH_BYTES / 3 : PREFETCH_BYTES >> rows / 2);
    for (int i = 0; i < rows; i++) prefetch(next.data + (size_t)(begin + i) * next.row_bytes(), bytes);
}

/* Four lanes take a row. */
DEVICE void find_factors(const Product &p, int n_rows, float unit, float *factors) {
    for (int row = lane_id() / 4; row - lane_id() / 4 < n_rows; row += 8) {
        float4 sum = {};
        for (int start = lane_id() % 4; p.squares.first && row < n_rows && start < p.weights.columns(); start += 32) {
            float4 parts[8] = {}; /* all under way at once */
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (start + 4 * i < p.weights.columns()) parts[i] = ((const float4 *)p.squares[row])[start + 4 * i];
#pragma unroll
            for (int i = 0; i < 8; i++) sum = multiply_add(parts[i], 1, sum);
        }
        const float mean = __fdividef(lanes_sum<4>((sum.x + sum.y) + (sum.z + sum.w)), p.weights.inputs);
        factors[row] = p.squares.first ? unit * rsqrtf(mean + p.epsilon) : unit;
    }
}

/* This worker's tile column of a stage. Tile rows past the block's and rows past the pass's hold anything, but they
 * touch only sums that are never stored. */
template <class F, int BAND, int OCTETS>
DEVICE void multiply_column(const Stage<F, BAND> &stage, int most_rows, float (&sums)[BAND][OCTETS][4]) {
    uint4 inputs[OCTETS][2] = {};
#pragma unroll
    for (int o = 0; o < OCTETS; o++) {
        const int row = 8 * o + lane_id() / 4;
        const uint4 *at = (const uint4 *)(stage.inputs + row) + warp_id() * 8 + lane_id() % 4;
        if (row < most_rows) inputs[o][0] = at[0], inputs[o][1] = at[4];
    }
#pragma unroll
    for (int m = 0; m < BAND; m++) {
        const typename F::Share weights(stage.tiles[m][warp_id()]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Fragment a = weights.operand(i);
#pragma unroll
            for (int o = 0; o < OCTETS; o++) {
                const uint4 b = inputs[o][i / 2];
                mma(sums[m][o], a, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
            }
        }
    }
}

/* One result. What it needs from memory is fetched when it is made, well before its sum is known. */
struct Result {
    bool real;
    int row, output;
    float addend = 0, weight = 0;

    __device__ Result(const Product &p, bool real, int row, int output) : real(real), row(row), output(output) {
        if (real && p.bias) addend = p.bias[output];
        if (real && p.stream.values.first && !p.gains.by_row.first) addend = p.stream.values[row][output];
        if (real && p.norm) weight = p.norm[output];
    }

    __device__ void store(const Product &p, float sum, float factor) const {
        const float value = fmaf(sum, factor, addend);
        if (p.gains.by_row.first) return add_to_lanes(p.stream, p.gains, p.norm, real, row, output, value);
        if (p.norm) return p.stream.store(real, row, output, value, weight);
        const float up = __shfl_down_sync(ALL_LANES, value, 1);
        if (!real) return;
        if (p.stream.values.first) p.stream.values[row][output] = value;
        else if (p.projection.first) p.projection[row][output] = value;
        else if (p.narrow_projection.first) p.narrow_projection[row][output] = value;
        else if (output % 2 == 0) *p.swiglu.at(row, output / 2) = silu(value) * up;
    }
};

/* Where the accumulator of lane 4 g + t lies among a tile's 32, such that neither writing nor summing collides. */
DEVICE int exchange_slot(int g, int t) {
    return 8 * t + (g ^ 2 * t);
}

/* Adds up the workers' sums, always in the same order, and stores them four rows at a time. `result` is for the first
 * four, and moves on. */
template <class F, int BAND, int OCTETS>
DEVICE void finish_band(Shared<F, BAND> &shared, const Product &p, const float (&sums)[BAND][OCTETS][4], Result result,
                        int n_rows) {
    const int i = threadIdx.x % 16, m = min(threadIdx.x / 16 % 4, BAND - 1);
    const bool mine = result.real;
#pragma unroll
    for (int o = 0; o < OCTETS && 8 * o < n_rows; o++) {
        if (o) WorkersMeet::wait();
#pragma unroll
        for (int n = 0; n < BAND; n++)
            shared.exchange[n][warp_id()][exchange_slot(lane_id() / 4, lane_id() % 4)] = {sums[n][o][0], sums[n][o][1],
                                                                                          sums[n][o][2], sums[n][o][3]};
        WorkersMeet::wait();
#pragma unroll 1
        for (int row = result.row; row < min(n_rows, 8 * o + 8); row += 4) {
            const Result next(p, mine && row + 4 < n_rows, row + 4, result.output);
            const float *parts =
                (float *)&shared.exchange[m][0][exchange_slot(i / 2, row % 8 / 2)] + i % 2 * 2 + row % 2;
            const auto pair = [&](int w) { return parts[128 * w] + parts[128 * w + 128]; };
            result.store(p, (pair(0) + pair(2)) + (pair(4) + pair(6)), shared.factors[row]);
            result = next;
        }
    }
}

template <class F, int BAND, int OCTETS>
DEVICE void work(Cursor<F, BAND> at, const Product &p, int begin, int end, int n_rows) {
    for (int first = begin; first < end; first += BAND) {
        const int m = threadIdx.x / 16 % 4, row = threadIdx.x / 64;
        const Result result(p, m < min(BAND, end - first) && row < n_rows, row,
                            (first + m) * TILE_OUTPUTS + threadIdx.x % 16);
        float sums[BAND][OCTETS][4] = {};
#pragma unroll 1
        for (int start = 0; start < p.weights.columns(); start += WORKERS, at.advance()) {
            at.full().wait(at.round);
            if (start + warp_id() < p.weights.columns()) multiply_column(at.stage(), p.most_rows, sums);
            __syncwarp();
            if (lane_id() == 0) at.empty().arrive();
        }
        first == begin ? FactorsReady::wait() : WorkersMeet::wait();
        finish_band(at.shared, p, sums, result, n_rows);
    }
}

/* With one octet, the registers leave room for a DeltaNet block to start beside this one. */
template <class F, int BAND, int OCTETS>
__global__ __maxnreg__(OCTETS == 1 ? 80 : 168) void product_kernel(const __grid_constant__ Geometry g,
                                                                   const __grid_constant__ Product p) {
    const Cursor<F, BAND> start = {dynamic_shared<Shared<F, BAND>>(), g};
    const int begin = g.rows.begin(blockIdx.x), end = g.rows.begin(blockIdx.x + 1);
    const int job = __shfl_sync(ALL_LANES, warp_id(), 0); /* which shows the compiler that the lanes agree */
    if (job == WEIGHT_LOADER) {
        const Cursor<F, BAND> mine = {start.shared, g, lane_id()};
        if (lane_id() < g.stages) mine.full().init(2 * Barrier::COPIERS), mine.empty().init(WORKERS);
        __syncwarp();
        RingReady::arrive();
        load_weights(start, p.weights, begin, end);
        release_next();
        prefetch_next(p.next, g);
        return copies_wait_all();
    }
    release_next(); /* which takes effect once the weights' loader has said so too */
    if (job == INPUT_LOADER) {
        RingReady::wait();
        await_inputs();
        load_inputs(start, p, begin, end);
        return copies_wait_all();
    }
    const int n_rows = p.n_rows ? *p.n_rows : p.most_rows;
    if (job != NORMER) RingReady::wait();
    await_inputs();
    if (job != NORMER) return work<F, BAND, OCTETS>(start, p, begin, end, n_rows);
    if (begin == end) return;
    find_factors(p, p.most_rows, F::UNIT, start.shared.factors);
    FactorsReady::arrive();
}

/* Bands come in every width for the formats of most models' weights. Each costs compile time, so the rest have one. */
template <class F>
constexpr bool COMMON = F::BITS == 4 && (F::CODES == Codes::AFFINE || F::GROUP == (F::BIASED ? 32 : 16));

/* Takes the narrowest band that needs no more passes than the widest for which the ring has two stages. */
template <class F, int BAND>
static void launch_product(const Gpu &gpu, const Product &p) {
    const auto divide = [&](const Tiles &m) { return Division{m.rows() / gpu.processors, m.rows() % gpu.processors}; };
    const int rows = DIV_UP(p.weights.rows(), gpu.processors), stage_bytes = Stage<F, BAND>::bytes(p.most_rows);
    size_t room = std::clamp<size_t>(sizeof(Shared<F, BAND>) + 4 * stage_bytes,
                                     std::min<size_t>(SHARED_BYTES, gpu.shared_limit), gpu.shared_limit);
    if (p.small) room = std::min(room, sizeof(Shared<F, BAND>) + DIV_UP(p.weights.columns(), WORKERS) * stage_bytes);
    const int stages = std::min<int>(MAX_STAGES, (room - sizeof(Shared<F, BAND>)) / stage_bytes);
    if constexpr (BAND > 1 && COMMON<F>)
        if (stages < 2 || DIV_UP(rows, BAND - 1) == DIV_UP(rows, BAND)) return launch_product<F, BAND - 1>(gpu, p);
    gpu.chain(p.most_rows <= 8    ? product_kernel<F, BAND, 1>
              : p.most_rows <= 16 ? product_kernel<F, BAND, 2>
                                  : product_kernel<F, BAND, 4>,
              {gpu.processors, WARPS * 32, room}, Geometry{divide(p.weights), divide(p.next), stages, stage_bytes}, p);
}

void multiply_few(const Gpu &gpu, const Product &p) {
    with_format(p.weights, [&](auto format) {
        using F = decltype(format);
        launch_product<F, COMMON<F> ? 4 : F::BITS == 16 ? 1 : 2>(gpu, p);
    });
}
