/* Packs rows for a GEMM, perhaps after RMSNorm or GELU. A block takes a row, and a thread one piece at a time. */
#include "backend/cuda/ops/encoder_parts.cuh"
#include "backend/cuda/ops/gemm.cuh"

constexpr int THREADS = 256;

/* `pair(input)` is two of the row's inputs, as bf16. */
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

PackedRows pack_rows(const Gpu &gpu, Operand from, int width, PackedRows to, enum gelu gelu) {
    gpu.launch_pdl(pack_plain_rows, {to.n_rows, THREADS}, from, width, to, gelu);
    return to;
}

PackedRows pack_normalized(const Gpu &gpu, Rows<float> from, int width, const float *weight, float epsilon,
                           PackedRows to) {
    gpu.launch_pdl(pack_normalized_rows, {to.n_rows, THREADS}, from, width, weight, epsilon, to);
    return to;
}
