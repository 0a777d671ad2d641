/* The kernels of the MTP drafter's input op, which normalize the embedding and the previous hidden state. */
#include "backend/cuda/ops/mtp_input.cuh"

constexpr int THREADS = 1024;

enum class After { PREFILL, DECODE, DRAFT };

/* By a whole block: calls take(column, value) with rms(h) * hidden_norm, where h = rms(x) * norm, or x without one. */
template <class F>
DEVICE void each_hidden(const MtpInput &j, const float *x, const float *norm, F take) {
    const int width = j.state.width;
    float plain = 0, weighted = 0;
    for (int i = threadIdx.x; i < width; i += THREADS) {
        const float y = norm ? x[i] * norm[i] : x[i];
        plain = fmaf(x[i], x[i], plain), weighted = fmaf(y, y, weighted);
    }
    const float first = norm ? rsqrtf(block_sum(plain) / width + j.epsilon) : 1;
    const float both = first * rsqrtf(block_sum(weighted) * first * first / width + j.epsilon);
    for (int i = threadIdx.x; i < width; i += THREADS)
        take(i, (norm ? x[i] * norm[i] : x[i]) * both * j.op.hidden_norm[i]);
}

template <class F>
DEVICE void write_embedding(const MtpInput &j, int row, int token) {
    float *values = &dynamic_shared<float>(), squares = 0;
    const Tiles &table = j.embedding.table;
    for (int i = threadIdx.x; i - lane_id() < table.inputs; i += THREADS) {
        const float value = dequantize_inputs<F>(table, token, i - lane_id()); /* zero past the last input */
        if (i < table.inputs) values[i] = value;
        squares = fmaf(value, value, squares);
    }
    const float factor = rsqrtf(block_sum(squares) / table.inputs + j.epsilon);
    pdl_wait();
    for (int i = threadIdx.x; i < table.inputs; i += THREADS)
        for (int hc_stream = 0; hc_stream < j.embedding.hc_streams; hc_stream++)
            *j.out[hc_stream].at(row, i) = values[i] * factor * j.op.embedding_norm[i];
}

/* Writes the hidden half of the operands. A row's own hidden state goes to the next row, and the first row of a span
 * gets that of the position before. */
DEVICE void write_hidden(const MtpInput &j, const Span &span, int row, After after) {
    const int width = j.embedding.table.inputs;
    const auto put = [&](int to, int i, float value) { *j.out[i / width].at(to, width + i % width) = value; };
    pdl_wait();
    if (j.pass->deeper) each_hidden(j, j.stream[row], j.op.draft_norm, [&](int i, float value) { put(row, i, value); });
    for (int i = threadIdx.x; !j.pass->deeper && row == span.first_row && i < j.state.width; i += THREADS)
        put(row, i, span.pos ? j.state.row(span.slot, span.pos - 1)[i] : 0);
    if (after != After::DRAFT)
        each_hidden(j, j.stream[row], j.op.trunk_norm, [&](int i, float value) {
            if (row + 1 < span.first_row + span.n_rows) put(row + 1, i, value);
            if (after == After::DECODE) j.state.row(span.slot, span.position(row))[i] = value;
        });
    for (int i = threadIdx.x; after != After::PREFILL && i < j.state.width; i += THREADS) j.stream[row][i] = 0;
}

/* Two blocks take a row: one writes its embedding, and the other its hidden state. */
template <class F>
__global__ __launch_bounds__(THREADS) void mtp_input_rows(const __grid_constant__ MtpInput j, After after) {
    const int row = blockIdx.x;
    pdl_trigger();
    if (row >= j.pass->n_rows) return;
    const Span span = j.pass->span_at(row);
    if (blockIdx.y) write_hidden(j, span, row, after);
    else write_embedding<F>(j, row, j.tokens[span.slot][span.position(row)]);
}

__global__ __launch_bounds__(THREADS) void store_hidden(const __grid_constant__ MtpInput j, Span span, int row) {
    float *kept = j.state.row(span.slot, span.position(row));
    each_hidden(j, j.stream[row], j.op.trunk_norm, [&](int i, float value) { kept[i] = value; });
}

static Shape two_blocks_a_row(const MtpInput &mtp_input, int rows) {
    return {dim3(rows, 2), THREADS, sizeof(float) * mtp_input.embedding.table.inputs};
}

void mtp_input_decode(const Gpu &gpu, const MtpInput &mtp_input, int most_rows, bool drafting) {
    with_formats(is_default(mtp_input.embedding.table), [&](auto format) {
        gpu.launch_pdl(mtp_input_rows<decltype(format)>, two_blocks_a_row(mtp_input, most_rows), mtp_input,
                       drafting ? After::DRAFT : After::DECODE);
    });
}

void mtp_input_prefill(const Gpu &gpu, const MtpInput &mtp_input, int n_rows) {
    with_formats(is_default(mtp_input.embedding.table), [&](auto format) {
        gpu.launch(mtp_input_rows<decltype(format)>, two_blocks_a_row(mtp_input, n_rows), mtp_input, After::PREFILL);
    });
}

void mtp_input_store_hidden(const Gpu &gpu, const MtpInput &mtp_input, const Span &span, int end) {
    gpu.launch(store_hidden, {1, THREADS}, mtp_input, span, span.first_row + end - 1);
}
