/* Rounding weights to one of MLX's formats, with a search for each group's factors. */
#pragma once

#include "weights/matrix.h"

/* Writes `n` weights, which are whole groups. Affine factors are 16-bit floats. */
void search_groups(struct layout layout, const float *weights, int n, struct plain_rows out);
