#include "backend/cuda/attention.cuh"

#include "backend/cuda/device.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32;
static_assert(PAGE_TOKENS == 16 * WARPS, "each warp scores 16 keys of a page");

/* A warp takes one head of one row: it normalizes and turns q or k, and puts k and v into their page. */
template <class T, int D>
__global__ void prepare(const __grid_constant__ Attention<T> a) {
    const attention_op &op = a.op;
    const int row = blockIdx.x, head = blockIdx.y * WARPS + warp_id(), kv_head = head - op.heads;
    const Span span = a.pass->span_at(row);
    const int position = span.pos + row - span.first_row;
    const bool real = row < a.pass->n_rows && kv_head < op.kv_heads, is_key = kv_head >= 0;
    const float *norm = is_key ? op.k_norm : op.q_norm;

    /* Element i becomes own * x[i] + other * x[its partner]. None of this needs the inputs. */
    const auto partner = [&](int i) { return i < op.rope_pairs ? i + op.rope_pairs : i - op.rope_pairs; };
    float own[D / 32], other[D / 32];
#pragma unroll
    for (int j = 0; j < D / 32; j++) {
        const int i = lane_id() + 32 * j;
        own[j] = 1, other[j] = 0;
        if (real && i < 2 * op.rope_pairs) {
            sincosf(__fmul_rn(position, op.frequencies[min(i, partner(i))]), &other[j], &own[j]);
            other[j] *= (i < op.rope_pairs ? -1 : 1) * (norm ? norm[partner(i)] : 1);
        }
        if (norm) own[j] *= norm[i];
    }
    bf16 *to = !real    ? nullptr
               : is_key ? a.keys(span.slot, position / PAGE_TOKENS, kv_head) + position % PAGE_TOKENS * D
                        : a.queries[row] + head * D;

    await_inputs();
    release_next();
    if (!real) return;
    const T *from = is_key ? a.k[row] + kv_head * D : a.q[row] + head * (D << op.gated);
    float turned[D / 32], v[D / 32], squares = 0;
#pragma unroll
    for (int j = 0; j < D / 32; j++) {
        const int i = lane_id() + 32 * j;
        const float x = from[i], y = i < 2 * op.rope_pairs ? (float)from[partner(i)] : 0;
        v[j] = is_key ? (float)a.v[row][kv_head * D + i] : 0;
        turned[j] = fmaf(own[j], x, other[j] * y);
        squares = fmaf(x, x, squares);
    }
    const float factor = norm ? rsqrtf(lanes_sum(squares) / D + a.epsilon) : 1;
#pragma unroll
    for (int j = 0; j < D / 32; j++) {
        to[lane_id() + 32 * j] = turned[j] * factor;
        if (is_key) to[PAGE_TOKENS * D + lane_id() + 32 * j] = v[j];
    }
}

/* A warp's running softmax for 16 queries, and COLUMNS of their weighted sums of values. Index 0 is about query g and
 * index 1 about query g + 8. A page that is wholly masked for a query leaves its bits as they were. */
template <int D, int COLUMNS>
struct Softmax {
    float best[2] = {-1e30f, -1e30f}; /* in units of log 2 */
    float total[2] = {};              /* this lane's part */
    float sums[COLUMNS / 8][4] = {};

    /* Query q sees the first seen[q] keys of the page, and seen[0] is the smaller. */
    __device__ void add_page(float (&scores)[PAGE_TOKENS / 8][4], const int (&seen)[2],
                             const SharedTile<PAGE_TOKENS, D> &values, int first_column) {
        const float scale = 1.44269504f / sqrtf(D);
        if (seen[0] < PAGE_TOKENS) {
#pragma unroll
            for (int i = 0; i < PAGE_TOKENS / 2; i++)
                if (i / 4 * 8 + lane_id() % 4 * 2 + i % 2 >= seen[i / 2 % 2]) scores[i / 4][i % 4] = -INFINITY;
        }
        float fade[2];
#pragma unroll
        for (int q = 0; q < 2; q++) {
            float top = -INFINITY, sum = 0;
#pragma unroll
            for (int n = 0; n < PAGE_TOKENS / 8; n++) top = fmaxf(top, fmaxf(scores[n][2 * q], scores[n][2 * q + 1]));
            top = fmaxf(best[q], lanes_max<4>(top) * scale);
            fade[q] = power_of_2(best[q] - top);
            best[q] = top;
#pragma unroll
            for (int i = 0; i < PAGE_TOKENS / 4; i++) {
                float &score = scores[i / 2][2 * q + i % 2];
                sum += score = power_of_2(fmaf(score, scale, -top));
            }
            total[q] = fmaf(total[q], fade[q], sum);
        }
        if (__any_sync(ALL_LANES, fade[0] * fade[1] != 1)) { /* seldom, in a long context */
#pragma unroll
            for (int i = 0; i < COLUMNS / 2; i++) sums[i / 4][i % 4] *= fade[i / 2 % 2];
        }
#pragma unroll
        for (int key = 0; key < PAGE_TOKENS; key += 16) {
            const Fragment weights = fragment_of(scores[key / 8], scores[key / 8 + 1]);
#pragma unroll
            for (int n = 0; n < COLUMNS; n += 16) mma(sums + n / 8, weights, values.right(key, first_column + n));
        }
    }
};

/* K and V take turns: one loads while the other is used. Positions from `end` on hold anything, so they are zeroed. */
template <int D>
struct PageTiles {
    SharedTile<PAGE_TOKENS, D> keys, values;

    template <class A>
    __device__ void start_keys(const A &a, int slot, int page, int kv_head, int end) {
        if (page * PAGE_TOKENS < end)
            keys.template fill_start<THREADS>(a.keys(slot, page, kv_head), D, end - page * PAGE_TOKENS);
        copies_commit();
    }
    template <class A>
    __device__ void start_values(const A &a, int slot, int page, int kv_head, int end) {
        if (page * PAGE_TOKENS < end)
            values.template fill_start<THREADS>(a.values(slot, page, kv_head), D, end - page * PAGE_TOKENS);
        copies_commit();
    }
};

template <int D>
struct SplitShared : PageTiles<D> {
    SharedTile<16, D> queries;
    float4 scores[PAGE_TOKENS / 8][32];
};

/* One split of one KV head, for the query heads of `n_rows` rows of a span. Each warp scores a quarter of a page's
 * keys, and then sums a quarter of the columns of its values. */
template <int D>
DEVICE void attend_split(const Attention<float> &a, const Partials &out, int slot, int first_row, int position,
                         int n_rows, int kv_head, int split) {
    auto &shared = dynamic_shared<SplitShared<D>>();
    const int group = a.op.heads / a.op.kv_heads, splits = attention_splits(a.op), end = position + n_rows;
    const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
    for (int i = threadIdx.x; i < 16 * D / 8; i += THREADS) {
        const int query = i / (D / 8), column = i % (D / 8) * 8, row = min(query / group, n_rows - 1);
        copy_start(&shared.queries.at[query][column],
                   a.queries[first_row + row] + (kv_head * group + query % group) * D + column);
    }
    shared.start_keys(a, slot, split, kv_head, end);
    shared.start_values(a, slot, split, kv_head, end);

    Softmax<D, D / WARPS> softmax;
    for (int page = split; page * PAGE_TOKENS < end; page += splits) {
        copies_wait<1>();
        __syncthreads();
        float mine[2][4] = {}, scores[PAGE_TOKENS / 8][4];
#pragma unroll
        for (int k = 0; k < D; k += 16)
            mma(mine, shared.queries.left(0, k), shared.keys.right_transposed(16 * warp, k));
#pragma unroll
        for (int n = 0; n < 2; n++) shared.scores[2 * warp + n][lane_id()] = *(float4 *)mine[n];
        __syncthreads();
        shared.start_keys(a, slot, page + splits, kv_head, end);
#pragma unroll
        for (int n = 0; n < PAGE_TOKENS / 8; n++) *(float4 *)scores[n] = shared.scores[n][lane_id()];
        copies_wait<1>();
        __syncthreads();
        const int seen = position + 1 - page * PAGE_TOKENS;
        softmax.add_page(scores, {seen + g / group, seen + (g + 8) / group}, shared.values, warp * D / WARPS);
        __syncthreads();
        shared.start_values(a, slot, page + splits, kv_head, end);
    }
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int query = g + 8 * q, head = kv_head * group + query % group;
        const size_t at = ((size_t)(first_row + query / group) * a.op.heads + head) * splits + split;
        const float total = lanes_sum<4>(softmax.total[q]);
        if (query >= n_rows * group) continue;
        if (warp == 0 && t == 0) out.weights[at] = {softmax.best[q], total};
        float2 *sums = (float2 *)(out.sums + at * D + warp * D / WARPS) + t;
#pragma unroll
        for (int n = 0; n < D / WARPS / 8; n++) sums[4 * n] = {softmax.sums[n][2 * q], softmax.sums[n][2 * q + 1]};
    }
}

template <int D>
__global__ __launch_bounds__(THREADS) void attend_splits(const __grid_constant__ Attention<float> a, Partials out) {
    const int splits = attention_splits(a.op), per_row = splits * a.op.kv_heads;
    const int together = MAX_QUERY_GROUP / (a.op.heads / a.op.kv_heads); /* rows whose queries fit one operand */
    for (int item = blockIdx.x; item < a.pass->n_rows * per_row; item += gridDim.x) {
        const int row = item / per_row, kv_head = item % a.op.kv_heads, split = item % per_row / a.op.kv_heads;
        const Span span = a.pass->span_at(row);
        const int within = row - span.first_row, n_rows = min(together, span.n_rows - within);
        if (within % together || split * PAGE_TOKENS >= span.pos + within + n_rows) continue;
        constexpr int PART = 2 * PAGE_TOKENS * D / WARPS;
        prefetch(a.keys(span.slot, split, kv_head) + warp_id() * PART, PART * sizeof(bf16));
        await_inputs();
        release_next();
        attend_split<D>(a, out, span.slot, row, span.pos + within, n_rows, kv_head, split);
    }
    await_inputs();
}

/* Four columns of a softmax-weighted sum over some of the keys. */
struct Mixture {
    float4 sums = {};
    float best = -1e30f, total = 0;

    __device__ void add(const Mixture &other) {
        const float top = fmaxf(best, other.best), mine = power_of_2(best - top), its = power_of_2(other.best - top);
        *this = {multiply_add(other.sums, its, sums * mine), top, fmaf(other.total, its, total * mine)};
    }
};

constexpr int MERGE_PARTS = 8;

/* A block takes one head of one row. MERGE_PARTS groups of threads each merge some splits, and the first merges those.
 */
template <int D>
__global__ void merge_splits(const __grid_constant__ Attention<float> a, Partials in) {
    __shared__ float4 sums[MERGE_PARTS][D / 4];
    __shared__ float2 weights[MERGE_PARTS];
    const int row = blockIdx.y, head = blockIdx.x, part = threadIdx.x / (D / 4), column = threadIdx.x % (D / 4);
    const Span span = a.pass->span_at(row);
    const bool real = row < a.pass->n_rows;
    const int splits = attention_splits(a.op), used = min(splits, (span.pos + row - span.first_row) / PAGE_TOKENS + 1);
    if (real || blockIdx.x == 0) await_inputs();
    release_next();
    if (!real) return;

    float gates[4];
#pragma unroll
    for (int i = 0; i < 4; i++) gates[i] = a.op.gated ? a.q[row][(2 * head + 1) * D + 4 * column + i] : INFINITY;
    Mixture mixture;
#pragma unroll 4
    for (int split = part; split < used; split += MERGE_PARTS) {
        const size_t at = ((size_t)row * a.op.heads + head) * splits + split;
        mixture.add({((const float4 *)in.sums)[at * (D / 4) + column], in.weights[at].x, in.weights[at].y});
    }
    sums[part][column] = mixture.sums;
    if (column == 0) weights[part] = {mixture.best, mixture.total};
    __syncthreads();
    if (part) return;
#pragma unroll
    for (int i = 1; i < MERGE_PARTS; i++) mixture.add({sums[i][column], weights[i].x, weights[i].y});
    const float4 y = mixture.sums * (1 / mixture.total);
    ((uint2 *)a.out.at(row, head * D))[column] = {pack(y.x * sigmoid(gates[0]), y.y * sigmoid(gates[1])),
                                                  pack(y.z * sigmoid(gates[2]), y.w * sigmoid(gates[3]))};
}

template <int D>
struct PromptShared : PageTiles<D> {
    SharedTile<16 * WARPS, D> queries;
};

static_assert(sizeof(PromptShared<256>) <= RTX_SHARED_LIMIT);

/* A block takes one head of 64 rows, 16 to a warp. The last rows see the most keys, so their blocks start first. */
template <int D>
__global__ __launch_bounds__(THREADS) void attend_rows(const __grid_constant__ Attention<bf16> a) {
    auto &shared = dynamic_shared<PromptShared<D>>();
    const Span span = a.pass->spans[0];
    const int head = blockIdx.x, kv_head = head / (a.op.heads / a.op.kv_heads);
    const int first = (gridDim.y - 1 - blockIdx.y) * 16 * WARPS, end = span.pos + min(first + 16 * WARPS, span.n_rows);
    const int row = first + 16 * warp_id() + lane_id() / 4; /* and row + 8 */
    shared.queries.template fill_start<THREADS>(a.queries[first] + head * D, a.queries.stride, span.n_rows - first);
    shared.start_keys(a, span.slot, 0, kv_head, end);

    Softmax<D, D> softmax;
    for (int page = 0; page * PAGE_TOKENS < end; page++) {
        copies_wait<0>();
        __syncthreads();
        shared.start_values(a, span.slot, page, kv_head, end);
        float scores[PAGE_TOKENS / 8][4] = {};
#pragma unroll
        for (int k = 0; k < D; k += 16) {
            const Fragment queries = shared.queries.left(16 * warp_id(), k);
#pragma unroll
            for (int n = 0; n < PAGE_TOKENS; n += 16) mma(scores + n / 8, queries, shared.keys.right_transposed(n, k));
        }
        copies_wait<0>();
        __syncthreads();
        shared.start_keys(a, span.slot, page + 1, kv_head, end);
        const int seen = span.pos + row + 1 - page * PAGE_TOKENS;
        softmax.add_page(scores, {seen, seen + 8}, shared.values, 0);
    }
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const float factor = 1 / lanes_sum<4>(softmax.total[q]);
        if (row + 8 * q >= span.n_rows) continue;
        const bf16 *gates = a.q[row + 8 * q] + (2 * head + 1) * D + lane_id() % 4 * 2;
        unsigned *to = (unsigned *)a.out.at(row + 8 * q, head * D) + lane_id() % 4;
        const auto result = [&](int n, int i) {
            return softmax.sums[n][2 * q + i] * factor * (a.op.gated ? sigmoid(__ldg(gates + 8 * n + i)) : 1);
        };
#pragma unroll
        for (int n = 0; n < D / 8; n++) to[4 * n] = pack(result(n, 0), result(n, 1));
    }
}

template <class F>
static void with_head_dim(const attention_op &op, F f) {
    if (op.head_dim == 256) f(std::integral_constant<int, 256>{});
    else if (op.head_dim == 128) f(std::integral_constant<int, 128>{});
    else f(std::integral_constant<int, 64>{});
}

static Shape warp_for_each_head(const attention_op &op, int rows) {
    return {dim3(rows, DIV_UP(op.heads + op.kv_heads, WARPS)), THREADS};
}

void attend_generated(const Gpu &gpu, const Attention<float> &a, int most_rows, const Partials &partials) {
    with_head_dim(a.op, [&](auto head_dim) {
        constexpr int D = head_dim;
        gpu.chain(prepare<float, D>, warp_for_each_head(a.op, most_rows), a);
        gpu.chain(attend_splits<D>, {2 * gpu.processors, THREADS, sizeof(SplitShared<D>)}, a, partials);
        gpu.chain(merge_splits<D>, {dim3(a.op.heads, most_rows), MERGE_PARTS * D / 4}, a, partials);
    });
}

void attend_prompt(const Gpu &gpu, const Attention<bf16> &a, int n_rows) {
    with_head_dim(a.op, [&](auto head_dim) {
        constexpr int D = head_dim;
        gpu.launch(prepare<bf16, D>, warp_for_each_head(a.op, n_rows), a);
        gpu.launch(attend_rows<D>, {dim3(a.op.heads, DIV_UP(n_rows, 16 * WARPS)), THREADS, sizeof(PromptShared<D>)}, a);
    });
}
