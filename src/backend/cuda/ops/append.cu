/* QK-norm, RoPE and the KV cache append, which are the first half of the attention op. A warp takes one head of one
 * row: it normalizes and rotates a query, or puts a key and its value into their page. An indexer's queries and its key
 * count as further heads. */
#include "backend/cuda/ops/attention.cuh"
#include "backend/cuda/ops/device.cuh"

constexpr int WARPS = 4;

constexpr int PREFILL_HEADS = 6; /* queries to a warp, which share their sines and cosines */

/* rope(rms(x) * norm) for a warp, of which a lane has elements lane + 32 j, or if RUNS neighbouring ones. Element i
 * becomes own * x[i] + other * x[its partner], and those factors need no inputs. */
template <int D, bool RUNS = false>
struct Rotation {
    int pairs;
    bool normed;
    float own[D / 32], other[D / 32];

    static __device__ int element(int j) { return RUNS ? lane_id() * (D / 32) + j : lane_id() + 32 * j; }
    __device__ int partner(int i) const { return i < pairs ? i + pairs : i - pairs; }

    __device__ Rotation(const attention_op &op, const float *norm, int3 position) : pairs(op.rope_pairs), normed(norm) {
#pragma unroll
        for (int j = 0; j < D / 32; j++) {
            const int i = element(j);
            own[j] = 1, other[j] = 0;
            if (i < 2 * pairs) {
                const int pair = min(i, partner(i)), axis = rope_axis(&op, pair);
                const int along = axis == 0 ? position.x : axis == 1 ? position.y : position.z;
                sincosf(__fmul_rn(along, op.frequencies[pair]), &other[j], &own[j]);
                other[j] *= (i < pairs ? -1 : 1) * (norm ? norm[partner(i)] : 1);
            }
            if (norm) own[j] *= norm[i];
        }
    }

    /* `x(i)` is an element. */
    template <class F>
    __device__ void apply(F x, float epsilon, float (&out)[D / 32]) const {
#pragma unroll
        for (int j = 0; j < D / 32; j++) out[j] = x(element(j));
        turn(x, epsilon, out);
    }

    /* The same in place, where `out` has the lane's own elements already. */
    template <class F>
    __device__ void turn(F x, float epsilon, float (&out)[D / 32]) const {
        float squares = 0;
#pragma unroll
        for (int j = 0; j < D / 32; j++) {
            const int i = element(j);
            const float mine = out[j], its = i < 2 * pairs ? x(partner(i)) : 0;
            out[j] = fmaf(own[j], mine, other[j] * its);
            squares = fmaf(mine, mine, squares);
        }
        const float factor = normed ? rsqrtf(lanes_sum(squares) / D + epsilon) : 1;
#pragma unroll
        for (int j = 0; j < D / 32; j++) out[j] *= factor;
    }

    template <class F>
    __device__ void apply(F x, float epsilon, bf16 *out) const {
        float values[D / 32];
        apply(x, epsilon, values);
#pragma unroll
        for (int j = 0; j < D / 32; j++) out[lane_id() + 32 * j] = values[j];
    }
};

/* These two write a warp's key or value as row `row` of a block of a page. */
template <int D>
DEVICE void store_bf16(char *block, int row, const float (&x)[D / 32]) {
#pragma unroll
    for (int j = 0; j < D / 32; j++) ((bf16 *)block)[row * D + lane_id() + 32 * j] = x[j];
}

template <int D>
DEVICE void store_q8(char *block, int row, const float (&x)[D / 32]) {
    static_assert(KV_GROUP == 64, "a lane has two values of each group");
#pragma unroll
    for (int j = 0; j < D / 32; j += 2) {
        const auto size = [&](int i) {
            return __float_as_uint(fabsf(x[j + i]));
        }; /* as integers, a NaN is the largest */
        const bf16 scale = __uint_as_float(__reduce_max_sync(ALL_LANES, max(size(0), size(1)))) / 127;
        const float inverse = (float)scale > 0 ? 1 / (float)scale : 0;
        if (lane_id() == 0) ((bf16 *)(block + INDEX_BLOCK * D))[row * (D / KV_GROUP) + j / 2] = scale;
#pragma unroll
        for (int i = j; i < j + 2; i++)
            block[row * D + lane_id() + 32 * i] = 128 + __float2int_rn(fminf(fmaxf(x[i] * inverse, -127), 127));
    }
}

template <int D, bool Q8, class T>
DEVICE void append_head(const Attention<T> &a, int row, int head) {
    const attention_op &op = a.op;
    const Span span = a.pass->span_at(row);
    const int position = span.position(row), kv_head = head - op.heads;
    const bool is_key = kv_head >= 0;
    const Rotation<D> rotation(op, is_key ? op.k_norm : op.q_norm, span.rope_at(position));
    char *block = is_key ? a.keys(span.slot, position / PAGE_TOKENS, kv_head) +
                               position % PAGE_TOKENS / INDEX_BLOCK * a.block_bytes()
                         : (char *)(a.queries[row] + head * D);
    pdl_wait();
    pdl_trigger();
    const T *from = is_key ? a.k[row] + kv_head * D : a.q[row] + head * (D << op.gated);
    float rotated[D / 32], v[D / 32];
#pragma unroll
    for (int j = 0; j < D / 32; j++) v[j] = is_key ? (float)a.v[row][kv_head * D + lane_id() + 32 * j] : 0;
    rotation.apply([&](int i) { return (float)from[i]; }, a.epsilon, rotated);
    if (Q8 && is_key) store_q8<D>(block, position % INDEX_BLOCK, rotated);
    else store_bf16<D>(block, is_key ? position % INDEX_BLOCK : 0, rotated);
    if (is_key) (Q8 ? store_q8<D> : store_bf16<D>)(block + PAGE_BLOCKS * a.block_bytes(), position % INDEX_BLOCK, v);
}

/* A prefill row's queries from head `first` on. */
template <int D>
DEVICE void rotate_queries(const Attention<bf16> &a, int row, int first) {
    struct alignas(D / 16) Run {
        unsigned pairs[D / 64];
    } runs[PREFILL_HEADS];
    const Span span = a.pass->span_at(row);
    const auto query = [&](int i) { return a.q[row] + min(first + i, a.op.heads - 1) * (D << a.op.gated); };
    pdl_wait();
    pdl_trigger();
#pragma unroll
    for (int i = 0; i < PREFILL_HEADS; i++) runs[i] = ((const Run *)query(i))[lane_id()];
    const Rotation<D, true> rotation(a.op, a.op.q_norm, span.rope_at(span.position(row)));
#pragma unroll
    for (int i = 0; i < PREFILL_HEADS; i++) {
        float x[D / 32];
#pragma unroll
        for (int j = 0; j < D / 64; j++)
            x[2 * j] = unpack(runs[i].pairs[j]).x, x[2 * j + 1] = unpack(runs[i].pairs[j]).y;
        rotation.turn([&](int at) { return (float)query(i)[at]; }, a.epsilon, x);
#pragma unroll
        for (int j = 0; j < D / 64; j++) runs[i].pairs[j] = pack(x[2 * j], x[2 * j + 1]);
    }
#pragma unroll
    for (int i = 0; i < PREFILL_HEADS; i++)
        if (first + i < a.op.heads) ((Run *)(a.queries[row] + (first + i) * D))[lane_id()] = runs[i];
}

template <class T>
DEVICE void append_index_query(const Attention<T> &a, int row, int head) {
    const Span span = a.pass->span_at(row);
    const Rotation<INDEX_DIM> rotation(a.op, a.op.indexer.q_norm, span.rope_at(span.position(row)));
    pdl_wait();
    pdl_trigger();
    rotation.apply([&](int i) { return (float)a.index_qk[row][head * INDEX_DIM + i]; }, a.epsilon,
                   a.index.queries[row] + head * INDEX_DIM);
}

/* Appends the row's indexer key, and also its block's pooled key if the row completes a block. */
template <class T>
DEVICE void append_index_key(const Attention<T> &a, int row) {
    const Span span = a.pass->span_at(row);
    const int position = span.position(row), first = position - position % INDEX_BLOCK;
    const Rotation<INDEX_DIM> rotation(a.op, a.op.indexer.k_norm, span.rope_at(first));
    bf16 *kept = a.index_key(span.slot, first), *block_key = a.block_key(span.slot, position / INDEX_BLOCK);
    pdl_wait();
    pdl_trigger();
    const auto key = [&](int at, int i) {
        return at < span.pos ? kept[(at - first) * INDEX_DIM + i]
                             : (bf16)a.index_qk[row + at - position][a.op.indexer.heads * INDEX_DIM + i];
    };
    const auto mean = [&](int i) {
        float sum = 0;
#pragma unroll
        for (int n = 0; n < INDEX_BLOCK; n++) sum += (float)key(first + n, i);
        return sum / INDEX_BLOCK;
    };
    bf16 mine[INDEX_DIM / 32];
#pragma unroll
    for (int j = 0; j < INDEX_DIM / 32; j++) mine[j] = key(position, lane_id() + 32 * j);
    if (position == first + INDEX_BLOCK - 1) rotation.apply(mean, a.epsilon, block_key);
#pragma unroll
    for (int j = 0; j < INDEX_DIM / 32; j++) kept[(position - first) * INDEX_DIM + lane_id() + 32 * j] = mine[j];
}

/* These two return how many warps a row's queries take, and how many the whole row does. */
template <class T>
static __host__ __device__ int query_warps(const attention_op &op) {
    return std::is_same_v<T, bf16> ? DIV_UP(op.heads, PREFILL_HEADS) : op.heads;
}

template <class T>
static __host__ __device__ int row_warps(const attention_op &op) {
    return query_warps<T>(op) + op.kv_heads + (op.indexer.heads ? op.indexer.heads + 1 : 0);
}

template <class T, int D, bool Q8>
__global__ void append_heads(const __grid_constant__ Attention<T> a) {
    const int row = blockIdx.x, warp = blockIdx.y * WARPS + warp_id(), kv_head = warp - query_warps<T>(a.op);
    const int index_head = kv_head - a.op.kv_heads;
    if (row >= a.pass->n_rows || warp >= row_warps<T>(a.op)) return pdl_wait();
    if constexpr (std::is_same_v<T, bf16>)
        if (kv_head < 0) return rotate_queries<D>(a, row, warp * PREFILL_HEADS);
    if (index_head < 0) append_head<D, Q8>(a, row, a.op.heads + kv_head);
    else if (index_head < a.op.indexer.heads) append_index_query(a, row, index_head);
    else append_index_key(a, row);
}

template <class T>
void attention_append(const Gpu &gpu, const Attention<T> &a, int rows) {
    with_head_dim(a.op, [&](auto head_dim) {
        gpu.launch_pdl(a.q8 ? append_heads<T, head_dim, true> : append_heads<T, head_dim, false>,
                       {dim3(rows, DIV_UP(row_warps<T>(a.op), WARPS)), 32 * WARPS}, a);
    });
}

template void attention_append(const Gpu &, const Attention<float> &, int);
template void attention_append(const Gpu &, const Attention<bf16> &, int);
