/* Attention over paged bf16 KV. One layer's part of a page is [kv_heads][K, then V][PAGE_TOKENS][head_dim]. */
#pragma once

#include "backend/cuda/pass.cuh"

constexpr int MAX_QUERY_GROUP = 16; /* query heads to a KV head: they share one tensor-core operand */

/* Generated rows divide their context among this many blocks for each KV head: split s takes pages s, s + splits and
 * so on. That depends on positions alone, so a row's bits are the same in any batch. */
__host__ __device__ inline int attention_splits(const attention_op &op) {
    return MAX(8, MIN(64, 256 / op.kv_heads));
}

inline size_t attention_page_bytes(const attention_op &op) {
    return sizeof(bf16) * op.kv_heads * 2 * PAGE_TOKENS * op.head_dim;
}

/* T is float for generated rows, and bf16 for a prompt's. */
template <class T>
struct Attention {
    attention_op op; /* its vectors are in device memory */
    float epsilon;
    const Pass *pass;
    Rows<char *> pages; /* by slot */
    size_t page_offset; /* of this layer */
    Rows<T> q, k, v;
    Rows<bf16> queries; /* scratch: [heads, head_dim] after norm and rope */
    Operand out;

    __device__ bf16 *keys(int slot, int page, int kv_head) const {
        return (bf16 *)(pages[slot][page] + page_offset) + (size_t)kv_head * 2 * PAGE_TOKENS * op.head_dim;
    }
    __device__ bf16 *values(int slot, int page, int kv_head) const {
        return keys(slot, page, kv_head) + PAGE_TOKENS * op.head_dim;
    }
};

/* What the splits hand to their merge, by [row, head, split]. */
struct Partials {
    float2 *weights; /* the highest score, and the sum of weights relative to it */
    float *sums;     /* [head_dim] each */
};

void attend_generated(const Gpu &gpu, const Attention<float> &a, int most_rows, const Partials &partials);
void attend_prompt(const Gpu &gpu, const Attention<bf16> &a, int n_rows);
