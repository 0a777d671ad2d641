#include "backend/cuda/ops/mix.cuh"

#include "backend/cuda/ops/strip.cuh"

constexpr int PARTS = 2;              /* warps to a lane of down */
constexpr int STRIP_BYTES = 10 << 10; /* which lets a block start beside a product's */

struct FewMix : Mix {
    FewStream stream;
    int most_rows;
    Rows<float> factors;
    int room;

    __device__ int first_row() const { return blockIdx.y * STRIP_ROWS; }
    __device__ int n_rows() const { return min(STRIP_ROWS, most_rows - first_row()); }
    __device__ char *memory(int warp) const { return &dynamic_shared<char>() + warp * room; }

    /* A result that a warp has left in its memory. */
    __device__ float left_by(int warp, int r, int output) const {
        return ((const float *)memory(warp))[(output / 2 * 4 + r / 2) * 4 + output % 2 * 2 + r % 2];
    }
};

/* A block takes one tile row of eight rows. Each lane has PARTS warps that multiply, and one that finds its rms. */
template <class F>
__global__ void mix_down(const __grid_constant__ FewMix x) {
    __shared__ float factors[STRIP_ROWS][MAX_LANES];
    const int lanes = x.gains.lanes, lane_columns = x.gains.width / TILE_INPUTS;
    if (warp_id() < PARTS * lanes) {
        const Columns columns(lane_columns, PARTS, warp_id() % PARTS);
        const int first = warp_id() / PARTS * lane_columns + columns.first;
        Strip<F> strip(x.memory(warp_id()), x.room);
        strip.aim(F::tile(x.down, blockIdx.x, first), columns.n, x.n_rows());
        strip.preload();
        release_next();
        await_inputs();
        strip.leave(strip.multiply(x.stream.weighted, x.first_row() + lane_id(), first));
    } else {
        const int lane = warp_id() - PARTS * lanes, r = lane_id() / 4, row = x.first_row() + r;
        release_next();
        await_inputs();
        float sum = 0;
#pragma unroll 10
        for (int i = lane_id() % 4; i < lane_columns; i += 4)
            sum = dot(((const float4 *)x.stream.squares[row])[lane * lane_columns + i], {1, 1, 1, 1}, sum);
        factors[r][lane] = rsqrtf(lanes_sum<4>(sum) / x.gains.width + x.epsilon);
        if (blockIdx.x == 0) x.factors[row][lane] = factors[r][lane];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < x.n_rows() * TILE_OUTPUTS; i += blockDim.x) {
        const int r = i / TILE_OUTPUTS, output = i % TILE_OUTPUTS;
        float sum = 0;
        for (int warp = 0; warp < PARTS * lanes; warp++)
            sum = fmaf(x.left_by(warp, r, output), factors[r][warp / PARTS], sum);
        x.activate(x.first_row() + r, blockIdx.x * TILE_OUTPUTS + output, sum);
    }
}

/* A block takes 16 columns of eight rows, and a warp one lane of them. */
template <class F>
__global__ void mix_up(const __grid_constant__ FewMix x) {
    const int lane = warp_id(), first = lane * x.gains.width + blockIdx.x * TILE_OUTPUTS;
    Strip<F> strip(x.memory(lane), x.room);
    strip.aim(F::tile(x.up, first / TILE_OUTPUTS, 0), x.up.columns(), x.n_rows());
    strip.preload();
    const int column = first + lane_id() / 4 * 2, row = x.first_row() + lane_id() % 4 * 2;
    const float2 norm = *(const float2 *)(x.norm + column);
    release_next();
    await_inputs();
    const float2 upper = *(const float2 *)(x.stream.values[row] + column),
                 lower = *(const float2 *)(x.stream.values[row + 1] + column),
                 factors = {x.factors[row][lane], x.factors[row + 1][lane]};
    const float4 y = strip.multiply(Operand::plain(x.hidden), x.first_row() + lane_id(), 0);
    strip.leave({sigmoid(y.x) * (upper.x * factors.x * norm.x), sigmoid(y.y) * (lower.x * factors.y * norm.x),
                 sigmoid(y.z) * (upper.y * factors.x * norm.y), sigmoid(y.w) * (lower.y * factors.y * norm.y)});
    __syncthreads();
    for (int i = threadIdx.x; i < x.n_rows() * TILE_OUTPUTS; i += blockDim.x) {
        const int r = i / TILE_OUTPUTS, output = i % TILE_OUTPUTS;
        float sum = 0;
        for (int warp = 0; warp < x.gains.lanes; warp++) sum += x.left_by(warp, r, output);
        *x.out.at(x.first_row() + r, blockIdx.x * TILE_OUTPUTS + output) = sum / x.gains.lanes;
    }
}

void mix_generated(const Gpu &gpu, const Mix &mix, const FewStream &stream, int most_rows, Rows<float> factors) {
    const int lanes = mix.gains.lanes, octets = DIV_UP(most_rows, STRIP_ROWS), rows = std::min(most_rows, STRIP_ROWS);
    FewMix x = {mix, stream, most_rows, factors};
    x.room = strip_room(mix.down, rows * DIV_UP(mix.down.columns(), PARTS * lanes), STRIP_BYTES);
    with_format(mix.down, [&](auto format) {
        gpu.chain(mix_down<decltype(format)>,
                  {dim3(mix.down.rows(), octets), 32 * (PARTS + 1) * lanes, (size_t)PARTS * lanes * x.room}, x);
    });
    x.room = strip_room(mix.up, rows * mix.up.columns(), STRIP_BYTES);
    with_format(mix.up, [&](auto format) {
        gpu.chain(mix_up<decltype(format)>,
                  {dim3(mix.gains.width / TILE_OUTPUTS, octets), 32 * lanes, (size_t)lanes * x.room}, x);
    });
}

constexpr int THREADS = 128;

__global__ void activate_rows(const __grid_constant__ Mix mix, Rows<float> sums) {
    for (int i = threadIdx.x; i < mix.down.outputs; i += THREADS) mix.activate(blockIdx.x, i, sums[blockIdx.x][i]);
}

/* A thread takes eight columns. */
__global__ void blend_rows(const __grid_constant__ Mix mix, MixScratch scratch) {
    const int row = blockIdx.x, column = 8 * (blockIdx.y * THREADS + threadIdx.x), lanes = mix.gains.lanes;
    if (column >= mix.gains.width) return;
    float2 sums[4] = {};
#pragma unroll
    for (int lane = 0; lane < MAX_LANES; lane++) {
        if (lane >= lanes) break;
        unsigned gates[4], values[4];
        *(uint4 *)gates = *(const uint4 *)(scratch.gates[row] + lane * mix.gains.width + column);
        *(uint4 *)values = *(const uint4 *)(scratch.normalized[row] + lane * mix.gains.width + column);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sums[i].x = fmaf(sigmoid(unpack(gates[i]).x), unpack(values[i]).x, sums[i].x);
            sums[i].y = fmaf(sigmoid(unpack(gates[i]).y), unpack(values[i]).y, sums[i].y);
        }
    }
    const auto mean = [&](int i) { return pack(sums[i].x / lanes, sums[i].y / lanes); };
    *(uint4 *)mix.out.at(row, column) = {mean(0), mean(1), mean(2), mean(3)};
}

void mix_prompt(const Gpu &gpu, const Blas &blas, const Mix &mix, Rows<float> stream, int n_rows,
                const MixScratch &scratch) {
    normalize(gpu, stream, n_rows, mix.gains.lanes, mix.gains.width, mix.norm, mix.epsilon, scratch.normalized);
    Gemm down = {mix.down, Operand::plain(scratch.normalized), n_rows},
         up = {mix.up, Operand::plain(mix.hidden), n_rows};
    down.wide_projection = scratch.sums;
    up.projection = scratch.gates;
    blas.multiply(gpu, down);
    gpu.launch(activate_rows, {n_rows, THREADS}, mix, scratch.sums);
    blas.multiply(gpu, up);
    gpu.launch(blend_rows, {dim3(n_rows, DIV_UP(mix.gains.width / 8, THREADS)), THREADS}, mix, scratch);
}
