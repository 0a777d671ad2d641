/* A vision tower's attention: 2D RoPE in place, then non-causal FlashAttention-2 with
 * mma.sync and cp.async. For a screenshot it is over half of the tower's arithmetic. A warp takes 32 queries, twice as
 * many as in encoder_attention.cu, so that each key and value that it reads from shared memory serves two MMAs. */
#include "backend/cuda/ops/vision_attention.cuh"

#include "backend/cuda/ops/encoder_parts.cuh"

constexpr int THREADS = 128, STAGE_KEYS = PAGE_TOKENS;
constexpr int WARP_TILES = 2; /* of 16 queries */
constexpr int QUERIES = THREADS / 32 * WARP_TILES * 16;

/* A block takes a row, and a thread four pairs of one head at a time. The heads share the row's sines and cosines. */
template <int D>
__global__ void rotate_patches(const __grid_constant__ VisionAttention a) {
    constexpr int PAIRS = D / 2, PER_HEAD = PAIRS / 4;
    __shared__ float4 sines[PER_HEAD], cosines[PER_HEAD];
    const int row = blockIdx.x;
    if (threadIdx.x < PAIRS) {
        const int along = threadIdx.x < PAIRS / 2 ? a.places[row].y : a.places[row].z;
        sincosf(along * a.op.frequencies[threadIdx.x], (float *)sines + threadIdx.x, (float *)cosines + threadIdx.x);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < 2 * a.op.heads * PER_HEAD; i += THREADS) {
        const bool is_key = i >= a.op.heads * PER_HEAD;
        const Rows<bf16> &from = is_key ? a.k : a.q;
        const int column = (i / PER_HEAD - is_key * a.op.heads) * D + i % PER_HEAD * 4;
        uint2 *first = (uint2 *)(from[row] + column), *second = first + PER_HEAD;
        const float4 x = unpack_four(*first), y = unpack_four(*second);
        const float4 c = cosines[i % PER_HEAD], s = sines[i % PER_HEAD];
        const auto turned = [&](float4 own, float4 other) {
            return pack_four({fmaf(own.x, c.x, other.x * s.x), fmaf(own.y, c.y, other.y * s.y),
                              fmaf(own.z, c.z, other.z * s.z), fmaf(own.w, c.w, other.w * s.w)});
        };
        *first = turned(x, y * -1);
        *second = turned(y, x);
    }
}

/* Two stages of keys and values, of which one loads while the other is used. The queries pass through the second on
 * their way to registers. An MMA sums 16 columns, so a head of 72 is padded with zeros to 80. */
template <int D>
struct Stages {
    static constexpr int PADDED = ROUND_UP(D, 16);
    using Tile = SharedTile<STAGE_KEYS, PADDED>;

    Tile keys[2], values[2];

    __device__ Tile &queries(int half) { return half ? values[1] : keys[1]; }
};

static_assert(2 * sizeof(Stages<72>) <= RTX_SHARED_LIMIT && QUERIES == 2 * STAGE_KEYS);

/* A warp's queries, and their running softmax. */
template <int D>
struct WarpQueries {
    using Tile = typename Stages<D>::Tile;
    static constexpr int STEPS = Stages<D>::PADDED / 16;

    Fragment queries[WARP_TILES][STEPS];
    Softmax<D, D> softmax[WARP_TILES];

    __device__ __forceinline__ void load(const Tile &tile, int first) {
#pragma unroll
        for (int i = 0; i < WARP_TILES * STEPS; i++)
            queries[i / STEPS][i % STEPS] = tile.left(first + i / STEPS * 16, i % STEPS * 16);
    }

    /* Attends to the first `n_keys` of a stage. */
    __device__ __forceinline__ void attend(const Tile &keys, const Tile &values, int n_keys) {
        PageScores scores[WARP_TILES] = {};
#pragma unroll
        for (int i = 0; i < STEPS * STAGE_KEYS / 16; i++) {
            const int step = i / (STAGE_KEYS / 16), key = i % (STAGE_KEYS / 16) * 16;
            const Fragment some = keys.right_transposed(key, 16 * step);
#pragma unroll
            for (int t = 0; t < WARP_TILES; t++) mma(scores[t] + key / 8, queries[t][step], some);
        }
#pragma unroll
        for (int t = 0; t < WARP_TILES; t++) softmax[t].rescale(softmax[t].weigh(scores[t], {n_keys, n_keys}));
#pragma unroll
        for (int i = 0; i < STAGE_KEYS / 16 * STEPS; i++) {
            const int key = i / STEPS * 16, column = i % STEPS * 16;
            const Fragment some = values.right(key, column);
#pragma unroll
            for (int t = 0; t < WARP_TILES; t++) {
                const Fragment weights = fragment_of(scores[t][key / 8], scores[t][key / 8 + 1]);
                if (column + 16 <= D) mma(softmax[t].sums + column / 8, weights, some);
                else mma(softmax[t].sums[column / 8], weights, some.r[0], some.r[1]);
            }
        }
    }
};

/* A block takes QUERIES of one head. */
template <int D>
__global__ __launch_bounds__(THREADS, 2) void attend_image(const __grid_constant__ VisionAttention a) {
    auto &shared = dynamic_shared<Stages<D>>();
    const int first_query = blockIdx.x * QUERIES, mine = warp_id() * WARP_TILES * 16, head = blockIdx.y;
    const auto start_stage = [&](int first) INLINED {
        start_tile<D, THREADS>(shared.keys[first / STAGE_KEYS % 2], a.k, head, first, a.n_rows);
        start_tile<D, THREADS>(shared.values[first / STAGE_KEYS % 2], a.v, head, first, a.n_rows);
    };
    for (int half = 0; half < 2; half++)
        start_tile<D, THREADS>(shared.queries(half), a.q, head, first_query + half * STAGE_KEYS, a.n_rows);
    start_stage(0);
    copies_wait_all();
    __syncthreads();
    WarpQueries<D> warp;
    warp.load(shared.queries(mine / STAGE_KEYS), mine % STAGE_KEYS);

    for (int first = 0; first < a.n_rows; first += STAGE_KEYS) {
        copies_wait_all();
        __syncthreads();
        if (first + STAGE_KEYS < a.n_rows) start_stage(first + STAGE_KEYS);
        warp.attend(shared.keys[first / STAGE_KEYS % 2], shared.values[first / STAGE_KEYS % 2], a.n_rows - first);
    }
#pragma unroll
    for (int t = 0; t < WARP_TILES; t++) store_head(a, warp.softmax[t], first_query + mine + 16 * t, head);
}

template <int D>
static void attend(const Gpu &gpu, const VisionAttention &a) {
    gpu.launch(rotate_patches<D>, {a.n_rows, THREADS}, a);
    if (gpu.has_wgmma && D >= 64) attend_image_hopper(gpu, a);
    else gpu.launch(attend_image<D>, {dim3(DIV_UP(a.n_rows, QUERIES), a.op.heads), THREADS, sizeof(Stages<D>)}, a);
}

void vision_attention(const Gpu &gpu, const VisionAttention &a) {
    assert(a.op.axial_rope && 2 * a.op.rope_pairs == a.op.head_dim);
    if (a.op.head_dim == 32) attend<32>(gpu, a);
    else if (a.op.head_dim == 64) attend<64>(gpu, a);
    else attend<72>(gpu, a);
}
