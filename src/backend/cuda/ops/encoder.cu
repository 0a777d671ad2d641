/* An encoder's row-wise kernels: position and type embeddings, LayerNorm and GELU. */
#include "backend/cuda/ops/encoder.cuh"

#include "backend/cuda/ops/encoder_parts.cuh"

constexpr int THREADS = 256;

/* A block takes THREADS columns of one row. */
__global__ void add_embedding_rows(AddedEmbeddings tables, int second_text, int width, Rows<float> stream) {
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= width) return;
    float x = stream[row][column];
    if (tables.positions.first) x += tables.positions[row][column];
    if (tables.types.first) x += tables.types[second_text && row >= second_text][column];
    stream[row][column] = x;
}

/* A warp takes a row. The variance is summed around the mean, in a second reading, so a large mean cancels nothing. */
__global__ void layer_norm_rows(LayerNorm n, int n_rows) {
    const int row = blockIdx.x * (THREADS / 32) + warp_id();
    if (row >= n_rows) return;
    const float *x = n.in[row];
    float sum = 0, squares = 0;
    for (int i = lane_id(); i < n.width; i += 32) sum += x[i];
    const float mean = lanes_sum(sum) / n.width;
    for (int i = lane_id(); i < n.width; i += 32) squares = fmaf(x[i] - mean, x[i] - mean, squares);
    const float factor = rsqrtf(lanes_sum(squares) / n.width + n.epsilon);
    for (int i = lane_id(); i < n.width; i += 32) {
        const float y = fmaf((x[i] - mean) * factor, n.weight[i], n.bias[i]);
        n.out[row][i] = y;
        *n.operand.at(row, i) = y;
    }
}

/* A block takes THREADS columns of one row. */
__global__ void gelu_rows(enum gelu gelu, Rows<float> in, int width, Operand out) {
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column < width) *out.at(row, column) = activate(gelu, in[row][column]);
}

void add_embeddings(const Gpu &gpu, const AddedEmbeddings &tables, int second_text, int n_rows, int width,
                    Rows<float> stream) {
    gpu.launch(add_embedding_rows, {dim3(n_rows, DIV_UP(width, THREADS)), THREADS}, tables, second_text, width, stream);
}

void layer_norm(const Gpu &gpu, const LayerNorm &norm, int n_rows) {
    gpu.launch(layer_norm_rows, {DIV_UP(n_rows, THREADS / 32), THREADS}, norm, n_rows);
}

void apply_gelu(const Gpu &gpu, enum gelu gelu, Rows<float> in, int n_rows, int width, Operand out) {
    gpu.launch(gelu_rows, {dim3(n_rows, DIV_UP(width, THREADS)), THREADS}, gelu, in, width, out);
}
