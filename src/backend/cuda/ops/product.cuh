/* A linear op on up to FEW_ROWS rows, at the speed at which its weights can be read. A row's bits do not depend on how
 * many others there are. */
#pragma once

#include "backend/cuda/ops/stream.cuh"

struct Product {
    Tiles weights;
    Operand in;        /* in blocks */
    const int *n_rows; /* in device memory; if null, all `most_rows` are computed */
    int most_rows;

    Rows<float> squares; /* null, or those of the FewStream that `in` belongs to: results are divided by its rms */
    float epsilon;

    /* One of these four takes the results. */
    Rows<float> projection;
    Rows<bf16> narrow_projection;
    Operand swiglu;
    FewStream stream; /* they are added to its values; with no `norm` the rest of it is left alone */
    Gains gains;      /* if the stream has several lanes */

    const float *bias; /* or null */
    const float *norm; /* of the stream's next reader, or null */
    Tiles next;        /* the weights that the next product reads, to be fetched into L2 meanwhile; or none */
    bool small; /* it takes no more shared memory than it can fill, so that the next kernel can start beside it */
};

void multiply_few(const Gpu &gpu, const Product &product);
