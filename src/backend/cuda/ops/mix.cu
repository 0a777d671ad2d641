#include "backend/cuda/ops/mix.cuh"

#include "backend/cuda/ops/held.cuh"
#include "backend/cuda/ops/thin.cuh"

using HeldUp = Held<5>; /* all of Flash-Next's rank */

struct FewMix : Mix {
    Rows<float> values, sums, factors;
    int most_rows;
    int lane_stride;   /* in a row of sums */
    int hidden_stride; /* in shared memory */
};

/* Up's inputs and the gains, from `first` to first + 3, for one row. `sums` points at the first lane's. */
DEVICE void activate(const FewMix &x, int row, int first, const float *sums, bf16 *hidden) {
    float4 parts[MAX_LANES] = {};
#pragma unroll
    for (int lane = 0; lane < MAX_LANES; lane++)
        if (lane < x.gains.lanes && first < x.down.outputs)
            parts[lane] = *(const float4 *)(sums + lane * x.lane_stride);
    const float4 four = multiply_add(multiply_add(parts[0], 1, parts[1]), 1, multiply_add(parts[2], 1, parts[3]));
    const auto input = [&](int i) { return x.hidden_of(first + i < x.rank() ? (&four.x)[i] : 0); };
    *(uint2 *)(hidden + first) = {pack(input(0), input(1)), pack(input(2), input(3))};
    if (blockIdx.x || first + 3 < x.rank()) return;
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (first + i >= x.rank() && first + i < x.down.outputs)
            x.gains.by_row[row][first + i - x.rank()] = x.gain_of((&four.x)[i]);
}

/* A block takes 16 columns of eight rows, and a warp one lane of them. Every block works out up's inputs for itself. */
template <class F>
__global__ __maxnreg__(128) void mix_up(const __grid_constant__ FewMix x) {
    __shared__ WarpSums blends[MAX_LANES];
    __shared__ float sink[32 * MAX_LANES];
    const int lane = warp_id(), first = lane * x.gains.width + blockIdx.x * TILE_OUTPUTS;
    const int first_row = blockIdx.y * OCTET, n_rows = min(OCTET, x.most_rows - first_row);
    const int column = first + lane_id() / 4 * 2, row = first_row + min(lane_id() % 4 * 2, (n_rows - 1) & ~1);
    const Rows<bf16> hidden = {&dynamic_shared<bf16>(), x.hidden_stride};
    release_next();
    const float2 norm = *(const float2 *)(x.norm + column);
    float4 y = {}, values;
    float2 factors;
#pragma unroll 1
    for (int done = 0; done < x.rank(); done += HeldUp::INPUTS) {
        const HeldUp weights(F{}, F::tile(x.up, first / TILE_OUTPUTS, done / TILE_INPUTS),
                             x.up.columns() - done / TILE_INPUTS);
        if (!done) {
            await_inputs();
#pragma unroll 1
            for (int at = x.sums.stride + 8 * threadIdx.x; at < n_rows * x.sums.stride; at += 8 * blockDim.x)
                copy_float_start(sink + threadIdx.x, x.sums[first_row] + at); /* brings the later rows into L1 */
            *(float2 *)&values.x = *(const float2 *)(x.values[row] + column);
            *(float2 *)&values.z = *(const float2 *)(x.values[row + 1] + column);
            factors = {x.factors[row][lane], x.factors[row + 1][lane]};
#pragma unroll 1
            for (int at = 4 * threadIdx.x; at < hidden.stride; at += 4 * blockDim.x)
#pragma unroll 1
                for (int r = 0; r < n_rows; r++) activate(x, first_row + r, at, x.sums[first_row + r] + at, hidden[r]);
            __syncthreads();
        }
        y = multiply_add(weights.multiply(hidden[min(lane_id() / 4, n_rows - 1)] + done), F::UNIT, y);
    }
    blends[lane].by_lane[lane_id()] = {
        sigmoid(y.x) * (values.x * factors.x * norm.x), sigmoid(y.y) * (values.z * factors.y * norm.x),
        sigmoid(y.z) * (values.y * factors.x * norm.y), sigmoid(y.w) * (values.w * factors.y * norm.y)};
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < n_rows * TILE_OUTPUTS; i += blockDim.x) {
        const unsigned r = i / TILE_OUTPUTS, output = i % TILE_OUTPUTS;
        float total = 0;
#pragma unroll
        for (int n = 0; n < MAX_LANES; n++)
            if (n < x.gains.lanes) total += blends[n].of(r, output);
        *x.out.at(first_row + r, blockIdx.x * TILE_OUTPUTS + output) = total * x.per_lane;
    }
    copies_wait_all();
}

void mix_generated(const Gpu &gpu, const Mix &mix, const FewStream &stream, int most_rows, Rows<float> sums,
                   Rows<float> factors) {
    const int lanes = mix.gains.lanes;
    project_thin(gpu, {{mix.down, stream.weighted, most_rows}, lanes, stream.squares, mix.epsilon, sums, factors});
    const int stride = ROUND_UP(mix.rank(), HeldUp::INPUTS) + 32; /* the extra covers inject, and staggers the banks */
    const Shape shape = {dim3(mix.gains.width / TILE_OUTPUTS, DIV_UP(most_rows, OCTET)), 32 * lanes,
                         std::min(most_rows, OCTET) * stride * sizeof(bf16)};
    with_format(mix.up, [&](auto format) {
        gpu.chain(mix_up<decltype(format)>, shape,
                  FewMix{mix, stream.values, sums, factors, most_rows, mix.down.rows() * TILE_OUTPUTS, stride});
    });
}

constexpr int THREADS = 128;

__global__ void activate_rows(const __grid_constant__ Mix mix, MixScratch scratch) {
    const int row = blockIdx.x;
    for (int i = threadIdx.x; i < mix.down.outputs; i += THREADS) {
        if (i < mix.rank()) scratch.hidden[row][i] = mix.hidden_of(scratch.sums[row][i]);
        else mix.gains.by_row[row][i - mix.rank()] = mix.gain_of(scratch.sums[row][i]);
    }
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
         up = {mix.up, Operand::plain(scratch.hidden), n_rows};
    down.wide_projection = scratch.sums;
    up.projection = scratch.gates;
    blas.multiply(gpu, down);
    gpu.launch(activate_rows, {n_rows, THREADS}, mix, scratch);
    blas.multiply(gpu, up);
    gpu.launch(blend_rows, {dim3(n_rows, DIV_UP(mix.gains.width / 8, THREADS)), THREADS}, mix, scratch);
}
