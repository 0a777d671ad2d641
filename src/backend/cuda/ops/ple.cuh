/* The PLE op, which adds an n-gram embedding to the residual (program.h). The slot's ring holds Y. A span's own Y is
 * never stored whole: it is the value times a factor. */
#pragma once

#include "backend/cuda/ops/state.cuh"
#include "backend/cuda/ops/stream.cuh"

inline State ple_state(int stream_width, int log_rows) {
    return {0, stream_width, PLE_HISTORY, log_rows};
}

/* T is float in decode, and bf16 in prefill. */
template <class T>
struct Ple {
    ple_op op; /* its vectors are in device memory */
    State state;
    int hc_streams, width;
    float epsilon;
    const Pass *pass;
    Rows<T> key, value;
    DecodeStream stream; /* in prefill, only its values */
    const float *norm;   /* of the stream's next reader, or null */
    Rows<float> factors; /* scratch: for each stream, what turns the value into U and into Y */
};

void ple_decode(const Gpu &gpu, const Ple<float> &r, int most_rows);
void ple_prefill(const Gpu &gpu, const Ple<bf16> &r, int n_rows);

/* Brings the ring up to just before row `end`. Call it after ple_prefill(). */
void ple_store_history(const Gpu &gpu, const Ple<bf16> &r, const Span &span, int end);
