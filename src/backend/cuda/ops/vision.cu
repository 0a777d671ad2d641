/* A vision tower's row-wise kernels: interpolated position embeddings, patches, and LayerNorm with the merge of
 * patches. Each reads and writes its rows once. */
#include "backend/cuda/ops/vision.cuh"

#include "backend/cuda/ops/encoder_parts.cuh"

constexpr int THREADS = 128;

/* The two lines of the grid that a patch lies between on one axis, and its share of the second. */
struct Between {
    int lines[2];
    float share;

    DEVICE Between of(int place, int patches, int grid_side) {
        const int scaled = place * (grid_side - 1), unit = max(patches - 1, 1);
        return {{scaled / unit, min(scaled / unit + 1, grid_side - 1)}, (float)(scaled % unit) / unit};
    }
    __device__ float weight(int line) const { return line ? share : 1 - share; }
};

/* In this kernel and the next two, a block takes a row. */
__global__ void interpolate_positions(Image image, Rows<float> grid, int grid_side, int width, Rows<float> stream) {
    const int3 place = image.places[blockIdx.x];
    const Between y = Between::of(place.y, image.rows, grid_side), x = Between::of(place.z, image.cols, grid_side);
    for (int i = threadIdx.x; i < width / 4; i += THREADS) {
        float4 sum = {};
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
            const float4 *row = (const float4 *)grid[y.lines[corner / 2] * grid_side + x.lines[corner % 2]];
            sum = multiply_add(__ldg(row + i), y.weight(corner / 2) * x.weight(corner % 2), sum);
        }
        ((float4 *)stream[blockIdx.x])[i] = sum;
    }
}

__global__ void normalize_pixels(Image image, patches_op op, Operand out) {
    const int3 place = image.places[blockIdx.x];
    const size_t line = 3 * op.side * image.cols;
    const uint8_t *corner = image.pixels + op.side * (place.y * line + place.z * 3);
    for (int i = threadIdx.x; i < op.side * op.side; i += THREADS) {
        const uint8_t *pixel = corner + i / op.side * line + i % op.side * 3;
#pragma unroll
        for (int c = 0; c < 3; c++)
            *out.at(blockIdx.x, 3 * i + c) = (pixel[c] - 255 * op.mean[c]) / (255 * op.deviation[c]);
    }
}

/* A thread keeps four columns in registers. The variance is summed around the mean, so a large mean cancels nothing. */
__global__ __launch_bounds__(VisionNorm::MAX_WIDTH / 4) void normalize_patches(VisionNorm n) {
    const int row = blockIdx.x, column = 4 * threadIdx.x;
    const bool real = column < n.width;
    float4 x = real ? *(const float4 *)(n.stream[row] + column) : float4{};
    const float mean = block_sum(x.x + x.y + x.z + x.w) / n.width;
    if (real) x = {x.x - mean, x.y - mean, x.z - mean, x.w - mean};
    x = x * rsqrtf(block_sum(dot(x, x)) / n.width + n.epsilon);
    if (!real) return;
    const float4 w = __ldg((const float4 *)(n.weight + column)), b = __ldg((const float4 *)(n.bias + column));
    *(uint2 *)n.out.at(row / n.merges, row % n.merges * n.width + column) =
        pack_four({x.x * w.x + b.x, x.y * w.y + b.y, x.z * w.z + b.z, x.w * w.w + b.w});
}

void embed_positions(const Gpu &gpu, const Image &image, Rows<float> grid, int grid_side, int width,
                     Rows<float> stream) {
    gpu.launch(interpolate_positions, {image.rows * image.cols, THREADS}, image, grid, grid_side, width, stream);
}

void cut_patches(const Gpu &gpu, const Image &image, const patches_op &op, Operand out) {
    gpu.launch(normalize_pixels, {image.rows * image.cols, THREADS}, image, op, out);
}

void vision_norm(const Gpu &gpu, const VisionNorm &norm, int n_rows) {
    gpu.launch(normalize_patches, {n_rows, ROUND_UP(norm.width / 4, 32)}, norm);
}
