/* Packs rows for a GEMM, perhaps after RMSNorm or GELU, and quantizes them for its int8 arithmetic. */
#include "backend/cuda/ops/encoder_parts.cuh"
#include "backend/cuda/ops/gemm_int8.cuh"

constexpr int THREADS = 256;

/* A block takes a row, and a thread one piece at a time. `pair(input)` is two of the row's inputs, as bf16. */
template <class F>
DEVICE void pack_row(int width, PackedRows to, F pair) {
#pragma unroll 2
    for (int i = threadIdx.x; i < ROUND_UP(width, TILE_INPUTS) / 8; i += THREADS) {
        const auto word = [&](int n) { /* rows and weights are padded to whole tile columns, with anything */
                                       const int input = i / 4 * 32 + 8 * n + i % 4 * 2;
                                       return pair(input) & (input + 1 < width ? ~0u : input < width ? 0xffff : 0);
        };
        to.column(i / to.PIECES)[to.place(blockIdx.x, i % to.PIECES)] = {word(0), word(1), word(2), word(3)};
    }
}

__global__ void pack_plain_rows(Operand from, int width, PackedRows to, enum gelu gelu) {
    pdl_wait();
    pdl_trigger();
    const auto pair = [&](int input) { return *(const unsigned *)from.at(blockIdx.x, input); };
    if (!gelu) return pack_row(width, to, pair);
    pack_row(width, to, [&](int input) {
        const float2 x = unpack(pair(input));
        return pack(activate(gelu, x.x), activate(gelu, x.y));
    });
}

/* The second reading of the row comes from L1. */
__global__ void pack_normalized_rows(Rows<float> from, int width, const float *weight, float epsilon, PackedRows to) {
    pdl_wait();
    pdl_trigger();
    const float *x = from[blockIdx.x];
    float sum = 0;
#pragma unroll 5
    for (int i = threadIdx.x; i < DIV_UP(width, 4); i += THREADS)
        sum = dot(((const float4 *)x)[i], ((const float4 *)x)[i], sum);
    const float factor = rsqrtf(block_sum(sum) / width + epsilon);
    pack_row(width, to, [&](int input) {
        const float2 values = *(const float2 *)(x + input), weights = __ldg((const float2 *)(weight + input));
        return pack(values.x * factor * weights.x, values.y * factor * weights.y);
    });
}

/* A thread takes half of a row's tile column. The sums are of the rounded inputs, so that the errors
 * of rounding meet the weights themselves, and not their codes. */
__global__ void quantize_packed_rows(PackedRows rows) {
    const int index = blockIdx.x * THREADS + threadIdx.x, row = min(index / 2, rows.n_rows - 1), half = index % 2;
    pdl_wait();
    pdl_trigger();
    float2 x[4][4];       /* by word and piece */
    unsigned largest = 0; /* as integers, a NaN is the largest */
#pragma unroll
    for (int piece = 0; piece < 4; piece++) {
        const uint4 words = rows.column(blockIdx.y)[rows.place(row, 4 * half + piece)];
#pragma unroll
        for (int t = 0; t < 4; t++) {
            const unsigned pair = (&words.x)[t];
            x[t][piece] = unpack(pair), largest = max(largest, max(pair << 16 & 0x7fff0000, pair & 0x7fff0000));
        }
    }
    const float scale = __uint_as_float(__float_as_uint(__uint_as_float(largest) / 127) & ~3);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    const auto code_pair = [&](float2 pair) {
        return permute_bytes(__float_as_uint(fmaf(pair.x, inverse, MAGIC)),
                             __float_as_uint(fmaf(pair.y, inverse, MAGIC)), 0x40);
    };
    const auto word = [&](int t, int j) {
        return permute_bytes(code_pair(x[t][2 * j]), code_pair(x[t][2 * j + 1]), 0x5410);
    };
    uint4 codes[2];
    int sums[2] = {};
#pragma unroll
    for (int n = 0; n < 8; n++) {
        const int four = (&codes[n / 4].x)[n % 4] = word(n % 4, n / 4);
        sums[n % 4 / 2] = __dp4a(four, 0x01010101, sums[n % 4 / 2]);
    }
    const auto other = [](float mine) { return __shfl_xor_sync(ALL_LANES, mine, 1); };
    const float sum = scale * (sums[0] + sums[1]), late_sum = scale * sums[1];
    const float4 first = {scale, other(scale), sum, other(sum)}, second = {other(late_sum), late_sum};
    if (index / 2 != row) return;
    uint4 *to = rows.quantized + (rows.column(blockIdx.y) - rows.first);
    for (int j = 0; j < 2; j++) to[rows.place(row, 2 * half + j)] = codes[j];
    (float4 &)to[rows.place(row, half ? LATE_SUMS_PIECE : SCALES_PIECE)] = half ? second : first;
}

PackedRows quantize_rows(const Gpu &gpu, PackedRows from, int width) {
    gpu.launch_pdl(quantize_packed_rows, {dim3(DIV_UP(2 * from.n_rows, THREADS), DIV_UP(width, TILE_INPUTS)), THREADS},
                   from);
    return {from.quantized, from.n_rows};
}

PackedRows pack_rows(const Gpu &gpu, Operand from, int width, PackedRows to, enum gelu gelu) {
    gpu.launch_pdl(pack_plain_rows, {to.n_rows, THREADS}, from, width, to, gelu);
    return to;
}

PackedRows pack_normalized(const Gpu &gpu, Rows<float> from, int width, const float *weight, float epsilon,
                           PackedRows to) {
    gpu.launch_pdl(pack_normalized_rows, {to.n_rows, THREADS}, from, width, weight, epsilon, to);
    return to;
}
