/* The hyper-connection op's kernels. Decode is a small GEMV for `down`, then one kernel for `up` and the blend. Prefill
 * is two GEMMs with elementwise kernels after each. */
#include "backend/cuda/ops/hyper_connection.cuh"

#include "backend/cuda/ops/register_gemv.cuh"
#include "backend/cuda/ops/small_gemv.cuh"

using UpGemv = RegisterGemv<5>; /* all of Flash-Next's rank */

struct DecodeHyperConnection : HyperConnection {
    Rows<float> values, sums, factors;
    int most_rows;
    int hc_stream_stride; /* in a row of sums */
    int hidden_stride;    /* in shared memory */
};

/* Computes up's inputs and the gains, from `first` to first + 3, for one row. `sums` points at the first stream's. */
DEVICE void activate(const DecodeHyperConnection &x, int row, int first, const float *sums, bf16 *hidden) {
    float4 parts[MAX_HC_STREAMS] = {};
#pragma unroll
    for (int hc_stream = 0; hc_stream < MAX_HC_STREAMS; hc_stream++)
        if (hc_stream < x.gains.hc_streams && first < x.down.outputs)
            parts[hc_stream] = *(const float4 *)(sums + hc_stream * x.hc_stream_stride);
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
template <class Formats>
__global__ __maxnreg__(Formats::ANY ? 168
                                    : 128) void hyper_connection_up(const __grid_constant__ DecodeHyperConnection x) {
    __shared__ WarpSums blends[MAX_HC_STREAMS];
    __shared__ float sink[32 * MAX_HC_STREAMS];
    const int hc_stream = warp_id(), first = hc_stream * x.gains.width + blockIdx.x * TILE_OUTPUTS;
    const int first_row = blockIdx.y * OCTET, n_rows = min(OCTET, x.most_rows - first_row);
    const int column = first + lane_id() / 4 * 2, row = first_row + min(lane_id() % 4 * 2, (n_rows - 1) & ~1);
    const Rows<bf16> hidden = {&dynamic_shared<bf16>(), x.hidden_stride};
    pdl_trigger();
    const float2 norm = *(const float2 *)(x.norm + column);
    float4 y = {}, values;
    float2 factors;
#pragma unroll 1
    for (int done = 0; done < x.rank(); done += UpGemv::INPUTS) {
        const UpGemv weights(Formats{}, x.up, first / TILE_OUTPUTS, done / TILE_INPUTS,
                             x.up.columns() - done / TILE_INPUTS);
        if (!done) {
            pdl_wait();
#pragma unroll 1
            for (int at = x.sums.stride + 8 * threadIdx.x; at < n_rows * x.sums.stride; at += 8 * blockDim.x)
                copy_float_start(sink + threadIdx.x, x.sums[first_row] + at); /* brings the later rows into L1 */
            *(float2 *)&values.x = *(const float2 *)(x.values[row] + column);
            *(float2 *)&values.z = *(const float2 *)(x.values[row + 1] + column);
            factors = {x.factors[row][hc_stream], x.factors[row + 1][hc_stream]};
#pragma unroll 1
            for (int at = 4 * threadIdx.x; at < hidden.stride; at += 4 * blockDim.x)
#pragma unroll 1
                for (int r = 0; r < n_rows; r++) activate(x, first_row + r, at, x.sums[first_row + r] + at, hidden[r]);
            __syncthreads();
        }
        y = multiply_add(weights.multiply(hidden[min(lane_id() / 4, n_rows - 1)] + done), Formats::unit(x.up), y);
    }
    blends[hc_stream].by_lane[lane_id()] = {
        sigmoid(y.x) * (values.x * factors.x * norm.x), sigmoid(y.y) * (values.z * factors.y * norm.x),
        sigmoid(y.z) * (values.y * factors.x * norm.y), sigmoid(y.w) * (values.w * factors.y * norm.y)};
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < n_rows * TILE_OUTPUTS; i += blockDim.x) {
        const unsigned r = i / TILE_OUTPUTS, output = i % TILE_OUTPUTS;
        float total = 0;
#pragma unroll
        for (int n = 0; n < MAX_HC_STREAMS; n++)
            if (n < x.gains.hc_streams) total += blends[n].of(r, output);
        *x.out.at(first_row + r, blockIdx.x * TILE_OUTPUTS + output) = total * x.per_hc_stream;
    }
    copies_wait_all();
}

void hyper_connection_decode(const Gpu &gpu, const HyperConnection &hc, const DecodeStream &stream, int most_rows,
                             Rows<float> sums, Rows<float> factors) {
    const int hc_streams = hc.gains.hc_streams;
    small_gemv_project(gpu,
                       {{hc.down, stream.weighted, most_rows}, hc_streams, stream.squares, hc.epsilon, sums, factors});
    const int stride = ROUND_UP(hc.rank(), UpGemv::INPUTS) + 32; /* the extra covers inject, and staggers the banks */
    const Shape shape = {dim3(hc.gains.width / TILE_OUTPUTS, DIV_UP(most_rows, OCTET)), 32 * hc_streams,
                         std::min(most_rows, OCTET) * stride * sizeof(bf16)};
    with_formats(is_default(hc.up), [&](auto format) {
        gpu.launch_pdl(
            hyper_connection_up<decltype(format)>, shape,
            DecodeHyperConnection{hc, stream.values, sums, factors, most_rows, hc.down.rows() * TILE_OUTPUTS, stride});
    });
}

constexpr int THREADS = 128;

__global__ void activate_rows(const __grid_constant__ HyperConnection hc, HyperConnectionScratch scratch) {
    const int row = blockIdx.x;
    for (int i = threadIdx.x; i < hc.down.outputs; i += THREADS) {
        if (i < hc.rank()) scratch.hidden[row][i] = hc.hidden_of(scratch.sums[row][i]);
        else hc.gains.by_row[row][i - hc.rank()] = hc.gain_of(scratch.sums[row][i]);
    }
}

/* A thread takes eight columns. */
__global__ void blend_rows(const __grid_constant__ HyperConnection hc, HyperConnectionScratch scratch) {
    const int row = blockIdx.x, column = 8 * (blockIdx.y * THREADS + threadIdx.x), hc_streams = hc.gains.hc_streams;
    if (column >= hc.gains.width) return;
    float2 sums[4] = {};
#pragma unroll
    for (int hc_stream = 0; hc_stream < MAX_HC_STREAMS; hc_stream++) {
        if (hc_stream >= hc_streams) break;
        unsigned gates[4], values[4];
        *(uint4 *)gates = *(const uint4 *)(scratch.gates[row] + hc_stream * hc.gains.width + column);
        *(uint4 *)values = *(const uint4 *)(scratch.normalized[row] + hc_stream * hc.gains.width + column);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sums[i].x = fmaf(sigmoid(unpack(gates[i]).x), unpack(values[i]).x, sums[i].x);
            sums[i].y = fmaf(sigmoid(unpack(gates[i]).y), unpack(values[i]).y, sums[i].y);
        }
    }
    const auto mean = [&](int i) { return pack(sums[i].x / hc_streams, sums[i].y / hc_streams); };
    *(uint4 *)hc.out.at(row, column) = {mean(0), mean(1), mean(2), mean(3)};
}

void hyper_connection_prefill(const Gpu &gpu, const HyperConnection &hc, Rows<float> stream, int n_rows,
                              const HyperConnectionScratch &scratch) {
    normalize(gpu, stream, n_rows, hc.gains.hc_streams, hc.gains.width, hc.norm, hc.epsilon, scratch.normalized);
    const auto multiply = [&](const Tiles &weights, Rows<bf16> in, auto out) {
        gemm(gpu, weights, pack_rows(gpu, Operand::plain(in), weights.inputs, scratch.packed), GemmOutput::of(out));
    };
    multiply(hc.down, scratch.normalized, scratch.sums);
    gpu.launch(activate_rows, {n_rows, THREADS}, hc, scratch);
    multiply(hc.up, scratch.hidden, scratch.gates);
    gpu.launch(blend_rows, {dim3(n_rows, DIV_UP(hc.gains.width / 8, THREADS)), THREADS}, hc, scratch);
}
