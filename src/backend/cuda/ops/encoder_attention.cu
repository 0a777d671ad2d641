/* Non-causal attention within one text: RoPE in place, then FlashAttention-2 with mma.sync and cp.async. Keys and
 * values come straight from their projection, since an encoder has no KV cache. */
#include "backend/cuda/ops/encoder.cuh"
#include "backend/cuda/ops/encoder_parts.cuh"
#include "backend/cuda/ops/softmax.cuh"
#include "backend/cuda/ops/tiles.cuh"

/* A block takes TILE_ROWS queries, 16 to a warp, and goes through the keys as many at a time. */
constexpr int TILE_ROWS = PAGE_TOKENS, THREADS = TILE_ROWS / 16 * 32;

/* A block takes a row, and a thread one pair of one head at a time, in both q and k. */
__global__ void rotate_rows(const __grid_constant__ EncoderAttention a) {
    const int row = blockIdx.x, pairs = a.op.rope_pairs;
    const int3 position = a.span.rope_at(row);
    for (int i = threadIdx.x; i < a.op.heads * pairs; i += THREADS) {
        const int pair = i % pairs, axis = rope_axis(&a.op, pair), column = i / pairs * a.op.head_dim + pair;
        const int along = axis == 0 ? position.x : axis == 1 ? position.y : position.z;
        float sine, cosine;
        sincosf(along * a.op.frequencies[pair], &sine, &cosine);
        const auto rotate = [&](bf16 *x) {
            const float first = x[0], second = x[pairs];
            x[0] = fmaf(first, cosine, -second * sine);
            x[pairs] = fmaf(second, cosine, first * sine);
        };
        rotate(a.q[row] + column);
        rotate(a.k[row] + column);
    }
}

/* An MMA sums 16 columns, so a head of 72 is padded with zeros to 80. */
template <int D>
struct HeadTiles {
    static constexpr int PADDED = ROUND_UP(D, 16);

    SharedTile<TILE_ROWS, PADDED> queries, keys, values;
};

static_assert(sizeof(HeadTiles<72>) <= RTX_SHARED_LIMIT);

/* A block takes TILE_ROWS queries of one head. The values load while the keys are used, and the reverse. */
template <int D>
__global__ __launch_bounds__(THREADS) void attend_text(const __grid_constant__ EncoderAttention a) {
    constexpr int PADDED = HeadTiles<D>::PADDED;
    auto &shared = dynamic_shared<HeadTiles<D>>();
    const int n_rows = a.span.n_rows, first_query = blockIdx.x * TILE_ROWS, head = blockIdx.y;
    start_tile<D, THREADS>(shared.queries, a.q, head, first_query, n_rows);
    start_tile<D, THREADS>(shared.keys, a.k, head, 0, n_rows);

    Softmax<PADDED, PADDED> softmax;
    for (int first = 0; first < n_rows; first += TILE_ROWS) {
        copies_wait_all();
        __syncthreads();
        start_tile<D, THREADS>(shared.values, a.v, head, first, n_rows);
        float scores[TILE_ROWS / 8][4] = {};
#pragma unroll
        for (int k = 0; k < PADDED; k += 16) {
            const Fragment queries = shared.queries.left(16 * warp_id(), k);
#pragma unroll
            for (int n = 0; n < TILE_ROWS; n += 16) mma(scores + n / 8, queries, shared.keys.right_transposed(n, k));
        }
        if (PADDED != D) { /* Softmax divides by the square root of the padded width */
#pragma unroll
            for (int i = 0; i < TILE_ROWS / 2; i++) scores[i / 4][i % 4] *= sqrtf((float)PADDED / D);
        }
        copies_wait_all();
        __syncthreads();
        if (first + TILE_ROWS < n_rows) start_tile<D, THREADS>(shared.keys, a.k, head, first + TILE_ROWS, n_rows);
        softmax.rescale(softmax.weigh(scores, {n_rows - first, n_rows - first}));
        add_weighted(softmax.sums, scores, shared.values, 0);
    }

    const int width = a.op.heads * D, padding = head == a.op.heads - 1 ? ROUND_UP(width, TILE_INPUTS) - width : 0;
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int row = first_query + 16 * warp_id() + lane_id() / 4 + 8 * q;
        const float factor = 1 / lanes_sum<4>(softmax.total[q]);
        if (row >= n_rows) continue;
        unsigned *to = (unsigned *)a.out.at(row, head * D) + lane_id() % 4;
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            to[4 * n] = pack(softmax.sums[n][2 * q] * factor, softmax.sums[n][2 * q + 1] * factor);
        for (int n = D / 8; n < (D + padding) / 8; n++) to[4 * n] = 0; /* the next GEMM reads whole tiles */
    }
}

template <int D>
static void attend(const Gpu &gpu, const EncoderAttention &a) {
    gpu.launch(attend_text<D>, {dim3(DIV_UP(a.span.n_rows, TILE_ROWS), a.op.heads), THREADS, sizeof(HeadTiles<D>)}, a);
}

void encoder_attention(const Gpu &gpu, const EncoderAttention &a) {
    if (a.op.rope_pairs) gpu.launch(rotate_rows, {a.span.n_rows, THREADS}, a);
    if (a.op.head_dim == 32) attend<32>(gpu, a);
    else if (a.op.head_dim == 64) attend<64>(gpu, a);
    else attend<72>(gpu, a);
}
