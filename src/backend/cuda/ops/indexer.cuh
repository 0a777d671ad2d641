/* Sparse attention's choice of blocks. */
#pragma once

#include "backend/cuda/ops/attention.cuh"

/* Puts the rows' keys, and those of the blocks that they complete, into their pages, and prepares the queries. */
template <class T>
void index_append(const Gpu &gpu, const Attention<T> &a, int rows);

/* Fills the first rows of index.chosen, for those of the pass from `first_row` on. */
void index_choose(const Gpu &gpu, const PagedAttention &a, int first_row, int most_rows, bool prompt);
