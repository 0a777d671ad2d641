/* Latency-bound GEMV of up to MAX_DECODE_ROWS rows, for a matrix with so few outputs that the time goes in waiting, not
 * in reading. A block loads one tile row before the PDL wait, and then multiplies an octet of rows by it. */
#pragma once

#include "backend/cuda/ops/stream.cuh"

struct SmallGemv {
    Tiles weights;
    Operand in;
    int most_rows; /* all are computed, whether the pass has them or not */
    Tiles next;    /* weights to be fetched into L2 meanwhile, or none */
};

/* Each hyper-connection stream of the inputs is multiplied on its own. */
struct SmallGemvProjection : SmallGemv {
    int hc_streams;
    Rows<float> squares; /* null, or those of the DecodeStream that `in` belongs to: results are divided by its rms */
    float epsilon;
    Rows<float> out;     /* by stream, weights.rows() * TILE_OUTPUTS apart */
    Rows<float> factors; /* gets each stream's 1 / rms */
};

void small_gemv_project(const Gpu &gpu, const SmallGemvProjection &p);

/* Whether small_gemv_add() beats gemv(). */
bool is_small_gemv(const Gpu &gpu, const Tiles &m);

/* The next kernel may start at once if `eager`, and otherwise when this one's inputs exist. */
void small_gemv_add(const Gpu &gpu, const SmallGemv &p, const Residual &to, bool eager);
