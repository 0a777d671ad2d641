/* The residual stream: where rows enter it, and how it is handed to the products that read it. */
#pragma once

#include "backend/cuda/pass.cuh"
#include "backend/cuda/tiles.cuh"

/* The stream of a few rows. Whoever writes it also prepares the next product's operand, so a norm needs no kernel:
 * the reader multiplies its results by 1 / rms, which it gets from `squares`. */
struct FewStream {
    Rows<float> values;
    Operand weighted;    /* values times the norm's weight */
    Rows<float> squares; /* the sum of squares of each 16 columns */

    /* A whole warp calls it, each half with 16 aligned columns of one row. Halves that are not `real` store nothing. */
    __device__ void store(bool real, int row, int column, float value, float weight) const {
        const float sum = lanes_sum<16>(value * value);
        if (!real) return;
        values[row][column] = value;
        *weighted.at(row, column) = value * weight;
        if (column % 16 == 0) squares[row][column / 16] = sum;
    }
};

/* These start a pass: each leaves a copy of it at `on_device`. `norm` is that of the stream's next reader, or null. */
void embed_generated(const Gpu &gpu, const Pass &pass, Pass *on_device, const Slots &slots, const Tiles &table,
                     const FewStream &out, const float *norm);
void embed_prompt(const Gpu &gpu, const Pass &pass, Pass *on_device, const Slots &slots, const Tiles &table,
                  Rows<float> out);
void select_rows(const Gpu &gpu, const Pass &pass, Pass *on_device, Rows<float> in, const FewStream &out,
                 const float *norm);

/* out = rms(in) * weight, for a prompt's rows. */
void normalize(const Gpu &gpu, Rows<float> in, int rows, int width, const float *weight, float epsilon, Rows<bf16> out);
