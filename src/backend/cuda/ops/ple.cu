/* The kernels of PLE (the n-gram embedding): its gates, and its dilated causal convolution. */
#include "backend/cuda/ops/ple.cuh"

constexpr int THREADS = 256;

/* Computes the gates. A block takes one hyper-connection stream of one row. */
template <class T>
__global__ void find_gates(const __grid_constant__ Ple<T> r) {
    const int row = blockIdx.x, hc_stream = blockIdx.y;
    pdl_wait();
    pdl_trigger();
    float keys = 0, queries = 0, values = 0, agreement = 0;
#pragma unroll 5
    for (int i = threadIdx.x; i < r.width; i += THREADS) {
        const int at = hc_stream * r.width + i;
        const float key = r.key[row][at], query = r.stream.values[row][at], value = r.value[row][i];
        keys = fmaf(key, key, keys), queries = fmaf(query, query, queries), values = fmaf(value, value, values);
        agreement = fmaf(key * r.op.key_norm[at], query * r.op.query_norm[at], agreement);
    }
    const auto factor = [&](float squares) { return rsqrtf(block_sum(squares) / r.width + r.epsilon); };
    const float a = block_sum(agreement) * factor(keys) * factor(queries) * rsqrtf(r.width);
    const float gate = sigmoid(a == 0 ? 0 : copysignf(sqrtf(MAX(1e-6f, fabsf(a))), a));
    const float normed = gate * factor(values * gate * gate);
    if (threadIdx.x == 0) ((float2 *)r.factors[row])[hc_stream] = {gate, normed};
}

template <class T>
DEVICE float y_of(const Ple<T> &r, int row, int column) {
    return (float)r.value[row][column % r.width] * r.factors[row][column / r.width * 2 + 1] * r.op.conv_norm[column];
}

/* Adds U and the convolution of Y to the residual. A block takes THREADS columns of one row. */
template <class T>
__global__ void add_ple(const __grid_constant__ Ple<T> r) {
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    pdl_wait();
    pdl_trigger();
    if (row >= r.pass->n_rows || column >= r.hc_streams * r.width) return;
    const Span span = r.pass->span_at(row);
    const auto y = [&](int taps_back) {
        const int earlier = row - taps_back * PLE_NGRAM_TOKENS, position = span.position(earlier);
        return earlier >= span.first_row ? y_of(r, earlier, column)
               : position >= 0           ? r.state.row(span.slot, position)[column]
                                         : 0;
    };
    const float4 inputs = {y(3), y(2), y(1), y(0)};
    const float u = (float)r.value[row][column % r.width] * r.factors[row][column / r.width * 2];
    const float sum = r.stream.values[row][column] + u + silu(dot(((const float4 *)r.op.conv)[column], inputs));
    if constexpr (std::is_same_v<T, float>) {
        r.state.row(span.slot, span.position(row))[column] = inputs.w;
        r.stream.store(true, row, column, sum, r.norm ? r.norm[column] : 0);
    } else {
        r.stream.values[row][column] = sum;
    }
}

__global__ void store_history(const __grid_constant__ Ple<bf16> r, Span span, int end) {
    const int row = span.first_row + end - 1 - blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column < r.hc_streams * r.width) r.state.row(span.slot, span.position(row))[column] = y_of(r, row, column);
}

template <class T>
static Shape thread_for_each_value(const Ple<T> &r, int rows) {
    return {dim3(rows, DIV_UP(r.hc_streams * r.width, THREADS)), THREADS};
}

template <class T>
static void ple(const Gpu &gpu, const Ple<T> &r, int rows) {
    gpu.launch_pdl(find_gates<T>, {dim3(rows, r.hc_streams), THREADS}, r);
    gpu.launch_pdl(add_ple<T>, thread_for_each_value(r, rows), r);
}

void ple_decode(const Gpu &gpu, const Ple<float> &r, int most_rows) {
    ple(gpu, r, most_rows);
}

void ple_prefill(const Gpu &gpu, const Ple<bf16> &r, int n_rows) {
    ple(gpu, r, n_rows);
}

void ple_store_history(const Gpu &gpu, const Ple<bf16> &r, const Span &span, int end) {
    gpu.launch(store_history, thread_for_each_value(r, std::min<int>(end, PLE_HISTORY)), r, span, end);
}
