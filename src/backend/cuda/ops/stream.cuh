/* The residual stream: how rows enter it, and how RMSNorm hands it to the matmuls that read it. */
#pragma once

#include "backend/cuda/ops/dequantize.cuh"
#include "backend/cuda/pass.cuh"

/* The residual stream in decode, with RMSNorm fused away. Whoever writes it also prepares the next GEMV's operand, and
 * that GEMV multiplies its results by 1 / rms, which it gets from `squares`. */
struct DecodeStream {
    Rows<float> values;
    Operand weighted;    /* values times the norm's weight */
    Rows<float> squares; /* the sum of squares of each 16 columns */

    /* Stores a value. A whole warp calls it, each half with 16 aligned columns of one row. Halves that are not `real`
     * store nothing. */
    __device__ void store(bool real, int row, int column, float value, float weight) const {
        const float sum = lanes_sum<16>(value * value);
        if (!real) return;
        values[row][column] = value;
        *weighted.at(row, column) = value * weight;
        if (column % 16 == 0) squares[row][column / 16] = sum;
    }
};

/* The gains with which a block's result is added to each hyper-connection stream. */
struct Gains {
    Rows<float> by_row; /* null without hyper-connections */
    int hc_streams, width;

    __device__ float of(int row, int hc_stream) const { return by_row.first ? __ldcg(by_row[row] + hc_stream) : 1; }
};

/* The residual that a decode kernel adds its results to. */
struct Residual {
    DecodeStream stream;
    Gains gains;
    const float *norm; /* of the stream's next reader, or null */
};

/* A thread's element of the residual, in a block that adds the results of tile row blockIdx.x to rows [first, end).
 * Elements are counted by row, hyper-connection stream and column. */
class Addition {
    int index, row, hc_stream, column;
    bool real;
    float value = 0, gain = 0, weight = 0;

  public:
    __device__ Addition(const Residual &to, int index, int first, int end) : index(index) {
        hc_stream = index / TILE_OUTPUTS % to.gains.hc_streams,
        row = first + index / TILE_OUTPUTS / to.gains.hc_streams;
        column = hc_stream * to.gains.width + blockIdx.x * TILE_OUTPUTS + index % TILE_OUTPUTS;
        real = row < end;
        if (real && to.norm) weight = to.norm[column];
    }

    /* Loads the element and its gain. Call it after pdl_wait(). */
    __device__ void fetch(const Residual &to) {
        if (real) value = __ldcg(to.stream.values[row] + column), gain = to.gains.of(row, hc_stream);
    }

    /* Finishes this value, and any more that fall to the thread. `result(row, output)` is the block's. */
    template <class F>
    __device__ void finish_all(const Residual &to, int first, int end, F result) {
        while (__any_sync(ALL_LANES, real)) {
            const float y = real ? result(row, index % TILE_OUTPUTS) : 0;
            to.stream.store(real, row, column, fmaf(y, gain, value), weight);
            if (blockDim.x >= (end - first) * to.gains.hc_streams * TILE_OUTPUTS) return;
            *this = Addition(to, index + blockDim.x, first, end);
            fetch(to);
        }
    }
};

struct Embedding {
    Tiles table;
    int hc_streams;
};

/* These start a pass: each leaves a copy of it at `on_device`. `norm` is that of the stream's next reader, or null. */
void embed_decode(const Gpu &gpu, const Pass &pass, Pass *on_device, const Slots &slots, const Embedding &embedding,
                  const DecodeStream &out, const float *norm);
void embed_prefill(const Gpu &gpu, const Pass &pass, Pass *on_device, const Slots &slots, const Embedding &embedding,
                   Rows<float> out);
void embed_blocks(const Gpu &gpu, const Pass &pass, Pass *on_device, const Tiles &table, const float *mask,
                  const DecodeStream &out, const float *norm); /* DFlash's block_input op */
void select_rows(const Gpu &gpu, const Pass &pass, Pass *on_device, Rows<float> in, const DecodeStream &out,
                 const float *norm);
void publish_pass(const Gpu &gpu, const Pass &pass, Pass *on_device, const Slots &slots, int n_decode);

/* A hyper-connection's RMSNorm in prefill: out = hc_rms(in) * weight, where `width` is that of one hyper-connection
 * stream. */
void normalize(const Gpu &gpu, Rows<float> in, int rows, int hc_streams, int width, const float *weight, float epsilon,
               Rows<bf16> out);

/* Adds a block's results to each hyper-connection stream, times its gain. */
void add_results(const Gpu &gpu, Rows<float> stream, int rows, const Gains &gains, Rows<bf16> results);

/* Copies rows from one layout of an operand to another. */
void copy_rows(const Gpu &gpu, Operand from, int rows, int width, Operand to);

/* Converts rows of a bf16 operand to f32. */
void widen_rows(const Gpu &gpu, Operand from, int rows, int width, Rows<float> to);
