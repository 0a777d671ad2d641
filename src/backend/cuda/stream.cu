#include "backend/cuda/stream.cuh"

constexpr int THREADS = 256;

DEVICE void publish(const Pass &pass, Pass *on_device) {
    if (blockIdx.x || blockIdx.y) return;
    const int words = (offsetof(Pass, draws) + pass.n_draws * sizeof(Draw)) / sizeof(int);
    for (int i = threadIdx.x; i < words; i += blockDim.x) ((int *)on_device)[i] = ((const int *)&pass)[i];
}

template <class F>
DEVICE float table_at(const Tiles &table, int token, int column) {
    const typename F::Share share(F::tile(table, token / TILE_OUTPUTS, column / TILE_INPUTS),
                                  token % TILE_OUTPUTS / 2 * 4 + column % 32 / 8);
    const bool odd = token % 2;
    const uint4 eight = column % 64 < 32 ? (odd ? share.weights(1, 0) : share.weights(0, 0))
                                         : (odd ? share.weights(1, 1) : share.weights(0, 1));
    const float2 pair = unpack(column & 4 ? (column & 2 ? eight.w : eight.z) : (column & 2 ? eight.y : eight.x));
    return column % 2 ? pair.y : pair.x;
}

/* In these three, a block takes THREADS columns of one row. */
template <class F>
__global__ void embed_few(const __grid_constant__ Pass pass, Pass *on_device, Slots slots, Tiles table, FewStream out,
                          const float *norm) {
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    const Span &span = pass.span_at(row);
    const int token = pass.tokens[row] < 0 ? slots.last_sampled[span.slot] : pass.tokens[row];
    publish(pass, on_device);
    if (column == 0) slots.tokens[span.slot][span.pos + row - span.first_row] = token;
    if (column < out.values.stride)
        out.store(true, row, column, table_at<F>(table, token, column), norm ? norm[column] : 0);
}

template <class F>
__global__ void embed_many(const __grid_constant__ Pass pass, Pass *on_device, Slots slots, Tiles table,
                           Rows<float> out) {
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    const int token = slots.tokens[pass.spans[0].slot][pass.spans[0].pos + row];
    publish(pass, on_device);
    if (column < out.stride) out[row][column] = table_at<F>(table, token, column);
}

__global__ void select_few(const __grid_constant__ Pass pass, Pass *on_device, Rows<float> in, FewStream out,
                           const float *norm) {
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    publish(pass, on_device);
    if (column < in.stride) out.store(true, row, column, in[row][column], norm[column]);
}

/* A warp takes a row. Its second reading comes from the cache. */
__global__ void normalize_rows(Rows<float> in, int rows, int width, const float *weight, float epsilon,
                               Rows<bf16> out) {
    const int row = blockIdx.x * (THREADS / 32) + warp_id();
    if (row >= rows) return;
    const float4 *x = (const float4 *)in[row];
    float sum = 0;
#pragma unroll 8
    for (int i = lane_id(); i < in.stride / 4; i += 32) sum = dot(x[i], x[i], sum);
    const float factor = rsqrtf(lanes_sum(sum) / width + epsilon);
#pragma unroll 4
    for (int i = lane_id(); i < in.stride / 4; i += 32) {
        const float4 v = __ldca(x + i) * factor, w = __ldg((const float4 *)weight + i);
        ((uint2 *)out[row])[i] = {pack(v.x * w.x, v.y * w.y), pack(v.z * w.z, v.w * w.w)};
    }
}

static Shape thread_for_each_value(int rows, int stride) {
    return {dim3(rows, DIV_UP(stride, THREADS)), THREADS};
}

void embed_generated(const Gpu &gpu, const Pass &pass, Pass *on_device, const Slots &slots, const Tiles &table,
                     const FewStream &out, const float *norm) {
    with_format(table, [&](auto format) {
        gpu.launch(embed_few<decltype(format)>, thread_for_each_value(pass.n_rows, out.values.stride), pass, on_device,
                   slots, table, out, norm);
    });
}

void embed_prompt(const Gpu &gpu, const Pass &pass, Pass *on_device, const Slots &slots, const Tiles &table,
                  Rows<float> out) {
    with_format(table, [&](auto format) {
        gpu.launch(embed_many<decltype(format)>, thread_for_each_value(pass.n_rows, out.stride), pass, on_device, slots,
                   table, out);
    });
}

void select_rows(const Gpu &gpu, const Pass &pass, Pass *on_device, Rows<float> in, const FewStream &out,
                 const float *norm) {
    gpu.launch(select_few, thread_for_each_value(pass.n_rows, in.stride), pass, on_device, in, out, norm);
}

void normalize(const Gpu &gpu, Rows<float> in, int rows, int width, const float *weight, float epsilon,
               Rows<bf16> out) {
    gpu.launch(normalize_rows, {DIV_UP(rows, THREADS / 32), THREADS}, in, rows, width, weight, epsilon, out);
}
