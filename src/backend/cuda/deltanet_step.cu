/* DeltaNet for generated rows, fused from the convolution to the gated norm. A block takes one head of one span. */
#include "backend/cuda/deltanet.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

/* A thread's share of a head's state: 16 keys of 4 values. Eight neighbouring lanes cover all the keys. */
struct StateShare {
    float4 s[4][4];

    static __device__ int values() { return threadIdx.x / 8; } /* both in fours */
    static __device__ int keys(int j) { return threadIdx.x % 8 + 8 * j; }

    /* Loads the state as of the span's start, and leaves it so in memory too. */
    __device__ StateShare(const DeltanetState &state, const Span &span, int head) {
        float4 *matrix = (float4 *)state.matrix(span.slot, head) + values() * HEAD;
#pragma unroll
        for (int n = 0; n < 16; n++) s[n / 4][n % 4] = span.pos ? matrix[n / 4 * 32 + keys(n % 4)] : float4{};
        for (int row = 0; row < span.n_accepted; row++) {
            const Update &u = state.log(span.slot, head)[row];
            update(u.key, u.decay, ((const float4 *)u.delta)[values()]);
        }
        if (span.pos && !span.n_accepted) return;
#pragma unroll
        for (int n = 0; n < 16; n++) matrix[n / 4 * 32 + keys(n % 4)] = s[n / 4][n % 4];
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

    /* S'x, for this thread's values. */
    __device__ float4 recall(const float *x) const {
        float sums[4] = {};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const float4 four = ((const float4 *)x)[keys(j)];
#pragma unroll
            for (int i = 0; i < 4; i++) sums[i] = dot(s[i][j], four, sums[i]);
        }
        return {lanes_sum<8>(sums[0]), lanes_sum<8>(sums[1]), lanes_sum<8>(sums[2]), lanes_sum<8>(sums[3])};
    }
};

struct alignas(16) RowShared {
    float q[HEAD], k[HEAD], v[HEAD], gate[HEAD], out[HEAD];
    float decay, beta, q_dot_k;
};

/* One of q, k and v on its way through the convolution, a channel to a thread. */
struct Channel {
    int index;
    bool keeps; /* value heads share q and k, and the first of them keeps their inputs */
    Convolution conv;

    __device__ Channel(const Deltanet<float> &d, const Span &span, int index, bool keeps)
        : index(index), keeps(keeps),
          conv(d.op.conv, index, span.pos, [&](int n) { return d.input(span.slot, span.pos - n)[index]; }) {}

    __device__ float next(float input, float *kept) {
        if (keeps) kept[index] = input;
        return conv.next(input);
    }
};

/* The first half of the block convolves q and k. The second convolves v and prepares the gates. */
DEVICE void read_inputs(const Deltanet<float> &d, const Span &span, int head, RowShared *rows) {
    const int i = threadIdx.x % HEAD, key_head = d.key_head(head), keys = d.op.key_heads * HEAD;
    float *kept = d.input(span.slot, span.pos);
    if (threadIdx.x < HEAD) {
        const bool first = head == 0 || d.key_head(head - 1) != key_head;
        Channel q(d, span, key_head * HEAD + i, first), k(d, span, keys + key_head * HEAD + i, first);
        await_inputs();
        for (int r = 0; r < span.n_rows; kept = d.input(span.slot, span.pos + ++r)) {
            const float q_in = d.qkv[span.first_row + r][q.index], k_in = d.qkv[span.first_row + r][k.index];
            rows[r].q[i] = q.next(q_in, kept);
            rows[r].k[i] = k.next(k_in, kept);
        }
    } else {
        Channel v(d, span, 2 * keys + head * HEAD + i, true);
        const float weight = d.op.norm[i];
        const Decay decay(d.op, head);
        await_inputs();
        for (int r = 0; r < span.n_rows; kept = d.input(span.slot, span.pos + ++r)) {
            const int row = span.first_row + r;
            const float v_in = d.qkv[row][v.index], z = d.z[row][head * HEAD + i], a = d.a[row][head],
                        b = d.b[row][head];
            rows[r].v[i] = v.next(v_in, kept);
            rows[r].gate[i] = weight * silu(z);
            if (i == 0) rows[r].decay = expf(decay.logarithm(a));
            if (i == 32) rows[r].beta = sigmoid(b);
        }
    }
}

DEVICE void normalize_keys(RowShared &row, Update &logged) {
    float4 &q = ((float4 *)row.q)[lane_id()], &k = ((float4 *)row.k)[lane_id()];
    const float qq = lanes_sum(dot(q, q)), kk = lanes_sum(dot(k, k)), qk = lanes_sum(dot(q, k));
    const float q_factor = rsqrtf((qq + 1e-6f) * HEAD), k_factor = rsqrtf(kk + 1e-6f);
    q = q * q_factor;
    ((float4 *)logged.key)[lane_id()] = k = k * k_factor;
    if (lane_id() == 0) row.q_dot_k = qk * q_factor * k_factor, logged.decay = row.decay;
}

/* Both products read the state from before the row, so they run side by side and the last row needs no update. */
DEVICE void recur(StateShare &state, RowShared &row, Update &logged, bool last) {
    const float4 from_k = state.recall(row.k), from_q = state.recall(row.q);
    const float4 delta = multiply_add(from_k, -row.decay, ((float4 *)row.v)[state.values()]) * row.beta;
    if (threadIdx.x % 8 == 0) {
        ((float4 *)logged.delta)[state.values()] = delta;
        ((float4 *)row.out)[state.values()] = multiply_add(delta, row.q_dot_k, from_q * row.decay);
    }
    if (!last) state.update(row.k, row.decay, delta);
}

DEVICE void write_output(const RowShared &row, float epsilon, bf16 *out) {
    const float4 o = ((const float4 *)row.out)[lane_id()], gate = ((const float4 *)row.gate)[lane_id()];
    const float4 y = o * rsqrtf(lanes_sum(dot(o, o)) / HEAD + epsilon);
    ((uint2 *)out)[lane_id()] = {pack(y.x * gate.x, y.y * gate.y), pack(y.z * gate.z, y.w * gate.w)};
}

__global__ __launch_bounds__(THREADS, 2) void step_heads(const __grid_constant__ Deltanet<float> d) {
    RowShared *rows = &dynamic_shared<RowShared>();
    release_next(); /* here and not after the wait: 2% faster from the 4B up, 3% slower on the 0.8B */
    for (int item = blockIdx.x; item < d.pass->n_spans * d.op.value_heads; item += gridDim.x) {
        const Span span = d.pass->spans[item / d.op.value_heads];
        const int head = item % d.op.value_heads;
        Update *log = d.log(span.slot, head);
        StateShare state(d, span, head);
        if (item != blockIdx.x) __syncthreads();
        read_inputs(d, span, head, rows);
        __syncthreads();
        for (int r = warp_id(); r < span.n_rows; r += WARPS) normalize_keys(rows[r], log[r]);
        __syncthreads();
        for (int r = 0; r < span.n_rows; r++) recur(state, rows[r], log[r], r == span.n_rows - 1);
        __syncthreads();
        for (int r = warp_id(); r < span.n_rows; r += WARPS)
            write_output(rows[r], d.epsilon, d.out.at(span.first_row + r, head * HEAD));
    }
}

__global__ __launch_bounds__(THREADS) void settle_heads(DeltanetState state, const Pass *pass) {
    StateShare(state, pass->spans[0], blockIdx.x);
}

void deltanet_generated(const Gpu &gpu, const Deltanet<float> &d, int most_rows) {
    gpu.chain(step_heads,
              {std::min(most_rows * d.op.value_heads, 2 * gpu.processors), THREADS, d.log_rows * sizeof(RowShared)}, d);
}

void deltanet_settle(const Gpu &gpu, const DeltanetState &state, const Pass *pass) {
    gpu.launch(settle_heads, {state.op.value_heads, THREADS}, state, pass);
}
