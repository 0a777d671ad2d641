/* Gated DeltaNet, for key and value widths of 128.
 *
 * Generated rows never write the state. Each is logged instead, and the next pass folds in those that were accepted
 * before its own inputs arrive. That makes rollback free, and takes the state's traffic off the critical path. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/pass.cuh"

constexpr int HEAD = 128, CHUNK = 64;

/* What one row does to one head: S = decay * S + key delta'. */
struct alignas(16) Update {
    float key[HEAD], delta[HEAD], decay;
};

/* One layer's part of a slot's state. */
struct DeltanetState {
    deltanet_op op; /* its vectors are in device memory */
    int log_rows;   /* the most generated rows in a span */
    char *first;    /* slot 0's */
    size_t stride;

    /* [HEAD values, HEAD keys] */
    __device__ float *matrix(int slot, int head) const { return (float *)(first + slot * stride) + head * HEAD * HEAD; }

    /* [log_rows] */
    __device__ Update *log(int slot, int head) const {
        return (Update *)matrix(slot, op.value_heads) + head * log_rows;
    }

    /* The convolution's input at a position. The ring is long enough that a span never overwrites what it reads. */
    __device__ float *input(int slot, int position) const {
        return (float *)log(slot, op.value_heads) + position % ring_rows() * deltanet_channels(&op);
    }

    __host__ __device__ int ring_rows() const { return log_rows + CONV_TAPS - 1; }
    size_t bytes() const {
        return op.value_heads * (sizeof(float) * HEAD * HEAD + sizeof(Update) * log_rows) +
               sizeof(float) * ring_rows() * deltanet_channels(&op);
    }
};

/* T is float for generated rows, and bf16 for a prompt's. */
template <class T>
struct Deltanet : DeltanetState {
    float epsilon;
    const Pass *pass;
    Rows<T> qkv, z, a, b;
    Operand out;

    __device__ int key_head(int head) const { return head / (op.value_heads / op.key_heads); }
};

/* How fast a head forgets. */
struct Decay {
    float rate, bias;

    __device__ Decay(const deltanet_op &op, int head) : rate(op.decay[head]), bias(op.dt_bias[head]) {}
    __device__ float logarithm(float a) const { return rate * (a + bias > 20 ? a + bias : log1pf(expf(a + bias))); }
};

/* One channel of the convolution, moving along a span. */
struct Convolution {
    float4 taps, inputs;

    /* `before(n)` is the input n positions before `position`. */
    template <class F>
    __device__ Convolution(const float *all_taps, int channel, int position, F before) {
        taps = ((const float4 *)all_taps)[channel];
        inputs = {0, position > 2 ? before(3) : 0, position > 1 ? before(2) : 0, position > 0 ? before(1) : 0};
    }
    __device__ float next(float input) {
        inputs = {inputs.y, inputs.z, inputs.w, input};
        return silu(dot(taps, inputs));
    }
};

/* What a chunk of a prompt needs, for one head, that does not depend on the state. */
struct ChunkPlan {
    bf16 solve[CHUNK][CHUNK];  /* turns each row's error against the starting state into its delta */
    bf16 attend[CHUNK][CHUNK]; /* the weight of each delta in each output */
    float log_decay[CHUNK];    /* from the chunk's start through each row */
};

struct ChunkScratch {
    Rows<bf16> mixed; /* q, k and v after the convolution, in whole chunks */
    ChunkPlan *plans; /* [chunks, value_heads] */
};

void deltanet_generated(const Gpu &gpu, const Deltanet<float> &d, int most_rows);

/* Only folds in the accepted rows of the pass's first span. */
void deltanet_settle(const Gpu &gpu, const DeltanetState &state, const Pass *pass);

/* The state must be settled. */
void deltanet_prompt(const Gpu &gpu, const Deltanet<bf16> &d, int n_rows, const ChunkScratch &scratch);
