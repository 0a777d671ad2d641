/* The MTP drafter's input op, up to its matmul: one operand for each hyper-connection stream. The slot's ring holds
 * rms(h) * hidden_norm. The drafter takes over the trunk's residual stream, which must be zero for the matmuls to add
 * to. */
#pragma once

#include "backend/cuda/ops/state.cuh"
#include "backend/cuda/ops/stream.cuh"

inline State mtp_input_state(int stream_width, int log_rows) {
    return {0, stream_width, 1, log_rows};
}

struct MtpInput {
    mtp_input_op op; /* its vectors are in device memory */
    State state;
    Embedding embedding;
    float epsilon;
    const Pass *pass;
    Rows<int> tokens; /* by slot */
    Rows<float> stream;
    Operand out[MAX_HC_STREAMS];
};

/* Runs after the trunk's decode pass or, if `drafting`, at the start of a draft pass. It clears the residual stream. */
void mtp_input_decode(const Gpu &gpu, const MtpInput &mtp_input, int most_rows, bool drafting);

/* The first leaves the residual stream as it is, so that the second can bring the ring up to just before row `end`. */
void mtp_input_prefill(const Gpu &gpu, const MtpInput &mtp_input, int n_rows);
void mtp_input_store_hidden(const Gpu &gpu, const MtpInput &mtp_input, const Span &span, int end);
