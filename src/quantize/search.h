/* Rounding weights to one of MLX's formats, with a search for each group's factors. */
#pragma once

#include "weights/matrix.h"

/* Writes a row of `n` weights, which are whole groups, for the least sum of costs[i] * error[i]^2. NULL stands for
 * equal costs. Affine factors are 16-bit floats. */
void search_row(struct layout layout, const float *weights, const float *costs, int n, struct plain_rows out);
