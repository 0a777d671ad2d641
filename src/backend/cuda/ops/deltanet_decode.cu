/* Gated DeltaNet's recurrent form for decode, in one kernel from the convolution to the gated RMSNorm. A block takes
 * one head of one span. */
#include "backend/cuda/ops/barrier.cuh"
#include "backend/cuda/ops/deltanet.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

/* In a batch, a block has the next head's state copied into shared memory while it works on the present one. Memory
 * would otherwise idle for half of the time. */
struct alignas(TMA_ALIGNMENT) NextHead {
    float matrix[DELTANET_DIM * DELTANET_DIM];
    Update log[LAZY_ROWS]; /* the first rows to be folded in */
    uint64_t barrier;

    __device__ MBarrier arrived() const { return {shared_address(&barrier)}; }

    /* By a warp. */
    __device__ void start(const State &state, const Span &span, int head) const {
        const int log_bytes = min(span.fold.n, LAZY_ROWS) * sizeof(Update);
        const Update *first = head_log(state, span.slot, head) + span.fold.first;
        if (log_bytes) arrived().copy(shared_address(log), (const char *)first, log_bytes);
        arrived().copy(shared_address(matrix), (const char *)head_matrix(state, span.slot, head), sizeof matrix);
        arrived().expect(log_bytes + sizeof matrix);
    }
};

/* A thread's share of a head's state: 16 keys of 4 values. Eight neighbouring lanes cover all the keys. */
struct StateShare {
    float4 s[4][4];

    static __device__ int values() { return threadIdx.x / 8; } /* both in fours */
    static __device__ int keys(int j) { return threadIdx.x % 8 + 8 * j; }

    /* Loads a head's matrix, which does not count at a sequence's start. */
    __device__ StateShare(const float *matrix, const Span &span) {
        const float4 *mine = (const float4 *)matrix + values() * DELTANET_DIM;
#pragma unroll
        for (int n = 0; n < 16; n++) s[n / 4][n % 4] = span.pos ? mine[n / 4 * 32 + keys(n % 4)] : float4{};
    }

    /* By the whole block, which may then overwrite the updates. */
    __device__ void fold(const Update *updates, int n) {
        for (const Update *u = updates; u < updates + n; u++)
            update(u->key, u->decay, ((const float4 *)u->delta)[values()]);
        __syncthreads();
    }

    /* Brings the state up to the span's start. The logged rows past the first `folded` pass through `staged`, `room` at
     * a time. */
    __device__ void catch_up(const State &state, const Span &span, int head, int folded, Update *staged, int room) {
        const Update *log = head_log(state, span.slot, head) + span.fold.first + folded;
        for (int left = span.fold.n - folded; left > 0; left -= room, log += room) {
            for (int i = threadIdx.x; i < min(left, room) * sizeof(Update) / 16; i += THREADS)
                copy_start((uint4 *)staged + i, (const uint4 *)log + i);
            copies_wait_all();
            __syncthreads();
            fold(staged, min(left, room));
        }
        if (span.pos && (!span.fold.n || span.n_logged)) return;
        float4 *mine = (float4 *)head_matrix(state, span.slot, head) + values() * DELTANET_DIM;
#pragma unroll
        for (int n = 0; n < 16; n++) mine[n / 4 * 32 + keys(n % 4)] = s[n / 4][n % 4];
    }

    __device__ void update(const float *key, float decay, float4 delta) {
        const float deltas[4] = {delta.x, delta.y, delta.z, delta.w};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float4 k = ((const float4 *)key)[keys(j)];
#pragma unroll
            for (int i = 0; i < 4; i++) s[i][j] = multiply_add(k, deltas[i], s[i][j] * decay);
        }
    }

    /* S'k and S'q for four values are eight sums over eight lanes. Lane i of them gets sum i. */
    __device__ float multiply(const float *key, const float *query) const {
        float sums[8] = {};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float4 k = ((const float4 *)key)[keys(j)], q = ((const float4 *)query)[keys(j)];
#pragma unroll
            for (int i = 0; i < 4; i++) sums[i] = dot(s[i][j], k, sums[i]), sums[4 + i] = dot(s[i][j], q, sums[4 + i]);
        }
#pragma unroll
        for (int n = 4; n; n /= 2) {
            const bool upper = threadIdx.x & n;
#pragma unroll
            for (int i = 0; i < n; i++)
                sums[i] =
                    (upper ? sums[n + i] : sums[i]) + __shfl_xor_sync(ALL_LANES, upper ? sums[i] : sums[n + i], n);
        }
        return sums[0];
    }
};

struct alignas(16) RowShared {
    float q[DELTANET_DIM], k[DELTANET_DIM], v[DELTANET_DIM], gate[DELTANET_DIM], out[DELTANET_DIM];
    float decay, beta, q_dot_k;
};

/* One of q, k and v on its way through the convolution, a channel to a thread. */
struct Channel {
    int index;
    bool keeps; /* value heads share q and k, and the first of them keeps their inputs */
    Convolution conv;

    __device__ Channel(const Deltanet<float> &d, const Span &span, int index, bool keeps)
        : index(index), keeps(keeps),
          conv(d.op.conv, index, span.pos, [&](int n) { return d.state.row(span.slot, span.pos - n)[index]; }) {}

    __device__ float next(float input, float *kept) {
        if (keeps) kept[index] = input;
        return conv.next(input);
    }
};

/* The first half of the block convolves q and k. The second convolves v and prepares the gates. Each thread fetches its
 * inputs of all the rows at once. */
DEVICE void read_inputs(const Deltanet<float> &d, const Span &span, int head, RowShared *rows) {
    const int i = threadIdx.x % DELTANET_DIM, key_head = d.key_head(head), keys = d.op.key_heads * DELTANET_DIM;
    float *kept = d.state.row(span.slot, span.pos);
    if (threadIdx.x < DELTANET_DIM) {
        const bool first = d.op.heads_cycle ? head == key_head : head == 0 || d.key_head(head - 1) != key_head;
        Channel q(d, span, key_head * DELTANET_DIM + i, first), k(d, span, keys + key_head * DELTANET_DIM + i, first);
        pdl_wait();
        for (int r = 0; r < span.n_rows; r++) {
            copy_float_start(rows[r].q + i, d.qkv[span.first_row + r] + q.index);
            copy_float_start(rows[r].k + i, d.qkv[span.first_row + r] + k.index);
        }
        copies_wait_all();
        for (int r = 0; r < span.n_rows; kept = d.state.row(span.slot, span.pos + ++r)) {
            rows[r].q[i] = q.next(rows[r].q[i], kept);
            rows[r].k[i] = k.next(rows[r].k[i], kept);
        }
    } else {
        Channel v(d, span, 2 * keys + head * DELTANET_DIM + i, true);
        const float weight = d.op.norm[i];
        const Decay decay(d.op, head);
        pdl_wait();
        for (int r = 0; r < span.n_rows; r++) {
            copy_float_start(rows[r].v + i, d.qkv[span.first_row + r] + v.index);
            copy_float_start(rows[r].gate + i, d.z[span.first_row + r] + head * DELTANET_DIM + i);
        }
        if (const int r = lane_id(); r < span.n_rows) {
            if (i / 32 == 0) rows[r].decay = expf(decay.logarithm(d.a[span.first_row + r][head]));
            if (i / 32 == 1) rows[r].beta = sigmoid(d.b[span.first_row + r][head]);
        }
        copies_wait_all();
        for (int r = 0; r < span.n_rows; kept = d.state.row(span.slot, span.pos + ++r)) {
            rows[r].v[i] = v.next(rows[r].v[i], kept);
            rows[r].gate[i] = weight * d.gate(rows[r].gate[i]);
        }
    }
}

DEVICE void normalize_keys(RowShared &row, Update &logged) {
    float4 &q = ((float4 *)row.q)[lane_id()], &k = ((float4 *)row.k)[lane_id()];
    const float qq = lanes_sum(dot(q, q)), kk = lanes_sum(dot(k, k)), qk = lanes_sum(dot(q, k));
    const float q_factor = rsqrtf((qq + 1e-6f) * DELTANET_DIM), k_factor = rsqrtf(kk + 1e-6f);
    q = q * q_factor;
    ((float4 *)logged.key)[lane_id()] = k = k * k_factor;
    if (lane_id() == 0) row.q_dot_k = qk * q_factor * k_factor, logged.decay = row.decay;
}

/* Advances the state by one row. S'k and S'q both read the state from before the row, so they run side by side and the
 * last row needs no update. */
DEVICE void recur(StateShare &state, RowShared &row, Update &logged, bool last) {
    const int i = threadIdx.x % 4, value = 4 * state.values() + i;
    const float decay = row.decay, q_dot_k = row.q_dot_k, beta = row.beta, v = row.v[value];
    const float read = state.multiply(row.k, row.q), mine = fmaf(read, -decay, v) * beta;
    const auto delta = [&](int n) { return __shfl_sync(ALL_LANES, mine, n, 8); };
    const float out = fmaf(delta(i), q_dot_k, read * decay);
    if (threadIdx.x & 4) row.out[value] = out;
    else logged.delta[value] = mine;
    if (!last) state.update(row.k, decay, {delta(0), delta(1), delta(2), delta(3)});
}

DEVICE void write_output(const RowShared &row, float epsilon, bf16 *out) {
    const float4 o = ((const float4 *)row.out)[lane_id()], gate = ((const float4 *)row.gate)[lane_id()];
    const float4 y = o * rsqrtf(lanes_sum(dot(o, o)) / DELTANET_DIM + epsilon);
    ((uint2 *)out)[lane_id()] = {pack(y.x * gate.x, y.y * gate.y), pack(y.z * gate.z, y.w * gate.w)};
}

/* If it works AHEAD, shared memory starts with a NextHead. */
template <bool AHEAD>
__global__ __launch_bounds__(THREADS, 2) void step_heads(const __grid_constant__ Deltanet<float> d, const Pass *pass,
                                                         int room) {
    const NextHead &next = dynamic_shared<NextHead>();
    RowShared *rows = (RowShared *)(&next + AHEAD);
    const int heads = d.op.value_heads, n_items = pass->n_spans * heads;
    const auto start = [&](int item) {
        if (warp_id() == WARPS - 1 && item < n_items) next.start(d.state, pass->spans[item / heads], item % heads);
    };
    pdl_trigger(); /* here and not after the wait: 2% faster from the 4B up, 3% slower on the 0.8B */
    if (AHEAD) {
        if (threadIdx.x == 0) next.arrived().init(MBarrier::COPIERS);
        __syncthreads();
        start(blockIdx.x);
    }
    for (int item = blockIdx.x, round = 0; item < n_items; item += gridDim.x, round++) {
        const Span span = pass->spans[item / heads];
        const int head = item % heads, folded = AHEAD ? min(span.fold.n, LAZY_ROWS) : 0;
        Update *log = head_log(d.state, span.slot, head) + span.n_logged;
        if (AHEAD) next.arrived().wait(round);
        else if (round) __syncthreads();
        StateShare state(AHEAD ? next.matrix : head_matrix(d.state, span.slot, head), span);
        if (AHEAD) state.fold(next.log, folded), start(item + gridDim.x);
        state.catch_up(d.state, span, head, folded, (Update *)rows, room);
        read_inputs(d, span, head, rows);
        __syncthreads();
        for (int r = warp_id(); r < span.n_rows; r += WARPS) normalize_keys(rows[r], log[r]);
        __syncthreads();
        for (int r = 0; r < span.n_rows; r++) recur(state, rows[r], log[r], r == span.n_rows - 1);
        __syncthreads();
        for (int r = warp_id(); r < span.n_rows; r += WARPS)
            write_output(rows[r], d.epsilon, d.out.at(span.first_row + r, head * DELTANET_DIM));
    }
}

__global__ __launch_bounds__(THREADS) void commit_heads(State state, Span span) {
    __shared__ Update staged[16];
    StateShare(head_matrix(state, span.slot, blockIdx.x), span)
        .catch_up(state, span, blockIdx.x, 0, staged, COUNT(staged));
}

/* Beyond eight rows no block fits beside a GEMV's. Under PDL, the blocks of a long span would then pile up on the SMs
 * that finish first. */
void deltanet_decode(const Gpu &gpu, const Deltanet<float> &d, const Pass *pass, int most_rows, int most_in_span) {
    constexpr size_t TWO_BLOCKS_BYTES = 113 << 10; /* the most with which Hopper runs two on an SM */
    const int span_rows = std::max(most_in_span, LAZY_ROWS);
    const size_t shared = span_rows * sizeof(RowShared);
    const bool ahead = most_rows > 8 && shared + sizeof(NextHead) <= std::min(TWO_BLOCKS_BYTES, gpu.shared_limit);
    const auto kernel = ahead ? step_heads<true> : step_heads<false>;
    const Shape shape = {std::min(most_rows * d.op.value_heads, 2 * gpu.n_sms), THREADS,
                         shared + ahead * sizeof(NextHead)};
    const int room = shared / sizeof(Update);
    span_rows <= 8 ? gpu.launch_pdl(kernel, shape, d, pass, room) : gpu.launch(kernel, shape, d, pass, room);
}

void deltanet_commit(const Gpu &gpu, const State &state, const Span &span) {
    gpu.launch(commit_heads, {state.matrix_floats / (DELTANET_DIM * DELTANET_DIM), THREADS}, state, span);
}
