/* Gated DeltaNet (linear attention), for key and value widths of 128.
 *
 * Decode rows never write the state. Each one's update is logged instead, and the next pass folds in those that were
 * accepted while it waits for its inputs. That makes rollback of drafts free, and takes the state's traffic off the
 * critical path. Folding a few rows again costs less than storing the result, so plain decoding stores it only every
 * LAZY_ROWS steps. */
#pragma once

#include "backend/cuda/ops/device.cuh"
#include "backend/cuda/ops/state.cuh"

constexpr int DELTANET_DIM = 128, CHUNK = 64;

/* What one row does to one head: S = decay * S + key delta'. */
struct alignas(16) Update {
    float key[DELTANET_DIM], delta[DELTANET_DIM], decay;
};

/* Returns the shape of DeltaNet's state. Its ring holds the convolution's inputs. */
inline State deltanet_state(const deltanet_op &op, int log_rows) {
    return {op.value_heads * DELTANET_DIM * DELTANET_DIM, deltanet_channels(&op), CONV_TAPS - 1, log_rows,
            op.value_heads * (int)sizeof(Update)};
}

/* Returns a head's state matrix: [DELTANET_DIM values, DELTANET_DIM keys]. */
DEVICE float *head_matrix(const State &state, int slot, int head) {
    return state.matrices(slot) + head * DELTANET_DIM * DELTANET_DIM;
}

DEVICE Update *head_log(const State &state, int slot, int head) {
    return (Update *)state.log(slot) + head * state.log_rows;
}

/* T is float in decode, and bf16 in prefill. */
template <class T>
struct Deltanet {
    deltanet_op op; /* its vectors are in device memory */
    State state;
    float epsilon;
    Rows<T> qkv, z, a, b;
    Operand out;

    __device__ int key_head(int head) const { return deltanet_key_head(&op, head); }
    __device__ float gate(float x) const { return (op.sigmoid_gate ? 1 : x) * sigmoid(x); }
};

/* The op on one span of a prefill pass. Chunks start at multiples of CHUNK in the sequence, wherever the span does, so
 * cutting a prompt at such a position changes no bit. */
struct DeltanetPrefill : Deltanet<bf16> {
    Span span;

    __host__ __device__ int padding() const { return span.pos % CHUNK; } /* ahead of the span, in its first chunk */
    __host__ __device__ int chunks() const { return DIV_UP(padding() + span.n_rows, CHUNK); }

    /* Returns the row of the pass at which a chunk starts. For the first, that can lie before the span. */
    __device__ int first_row(int chunk) const { return span.first_row - padding() + chunk * CHUNK; }
    __device__ bool holds(int row) const { return unsigned(row - span.first_row) < span.n_rows; }
};

constexpr size_t most_chunks(int n_rows) {
    return DIV_UP(n_rows + CHUNK - 1, CHUNK);
}

/* A head's decay gate, which says how fast it forgets. */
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

/* By row of a chunk. */
struct alignas(16) ChunkDecays {
    float from_start[CHUNK]; /* from the chunk's start through the row */
    float log2[CHUNK];       /* of that */
    float to_end[CHUNK];     /* from after the row through the chunk's end */
};

/* The part of a chunk's work, for one head, that does not depend on the state (the WY representation). */
struct ChunkPlan {
    bf16 solve[CHUNK][CHUNK];  /* turns each row's error against the starting state into its delta */
    bf16 attend[CHUNK][CHUNK]; /* the weight of each delta in each output */
    ChunkDecays decays;
};

struct ChunkScratch {
    Rows<bf16> mixed; /* q, k and v after the convolution, in whole chunks */
    ChunkPlan *plans; /* [chunks, value_heads] */
};

void deltanet_decode(const Gpu &gpu, const Deltanet<float> &d, const Pass *pass, int most_rows, int most_in_span);

/* Folds the logged updates of the span's accepted rows into the state, and runs no new row. */
void deltanet_commit(const Gpu &gpu, const State &state, const Span &span);

/* The states to write out on the way through a prefill span, in order. */
struct DeltanetSnapshots {
    int n;
    int rows[SPAN_MAX_SNAPSHOT_POINTS]; /* of the span that lie before each */
    float *matrices[SPAN_MAX_SNAPSHOT_POINTS];
};

/* The slot's log must have been committed. This leaves the convolution's history to deltanet_store_history(). */
void deltanet_prefill(const Gpu &gpu, const DeltanetPrefill &d, const ChunkScratch &scratch,
                      const DeltanetSnapshots &snapshots);

/* Puts the convolution's inputs of the span's rows just before its row `end` into the slot's ring. */
void deltanet_store_history(const Gpu &gpu, const DeltanetPrefill &d, int end);
