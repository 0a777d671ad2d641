/* Paged attention with GQA. One layer's part of a page is [kv_heads][K, then V][PAGE_BLOCKS], where a block holds
 * INDEX_BLOCK positions: [position][head_dim] in bf16, or with 8-bit KV those codes plus 128, a byte each, and then
 * [position][head_dim / KV_GROUP] bf16 scales. With an indexer, its bf16 keys follow: each position's, then each
 * complete block's. */
#pragma once

#include "backend/cuda/pass.cuh"

constexpr int MAX_QUERY_GROUP = 16; /* query heads to a KV head: they share one tensor-core operand */

constexpr int INDEX_DIM = 128, MAX_INDEX_HEADS = 4, PAGE_BLOCKS = PAGE_TOKENS / INDEX_BLOCK;
constexpr int INDEX_ROWS = 512; /* so many prefill rows choose their blocks at a time */

/* Returns the number of split-KV blocks for each KV head in decode. Split s takes pages s, s + splits and so on. That
 * depends on positions alone, so a row's bits are the same in any batch. */
__host__ __device__ inline int attention_splits(const attention_op &op) {
    return MAX(8, MIN(64, 256 / op.kv_heads));
}

enum KvPart { KEYS, VALUES };

constexpr __host__ __device__ int kv_block_bytes(int head_dim, bool q8) {
    return INDEX_BLOCK * (q8 ? head_dim + head_dim / KV_GROUP * sizeof(bf16) : head_dim * sizeof(bf16));
}

inline size_t attention_page_bytes(const attention_op &op, kv_type type) {
    const int index = op.indexer.heads ? (PAGE_TOKENS + PAGE_BLOCKS) * INDEX_DIM : 0;
    return op.kv_heads * 2 * PAGE_BLOCKS * kv_block_bytes(op.head_dim, type == KV_Q8) + index * sizeof(bf16);
}

/* Returns how many keys the row at a position attends to. */
__device__ inline int keys_seen(const attention_op &op, int position) {
    const int n = position + 1;
    return op.indexer.heads ? min(n / INDEX_BLOCK, op.indexer.budget) * INDEX_BLOCK + n % INDEX_BLOCK : n;
}

struct IndexScratch {
    Rows<bf16> queries; /* [MAX_INDEX_HEADS, INDEX_DIM] after norm and rope */
    Rows<float> scores; /* by block */
    Rows<const char *>
        chosen; /* each chosen block of the first KV head's K, in order of position, then the incomplete block's */
};

struct PagedAttention {
    attention_op op; /* its vectors are in device memory */
    float epsilon;
    const Pass *pass;
    Rows<char *> pages; /* by slot */
    size_t page_offset; /* of this layer */
    Rows<bf16> queries; /* scratch: [heads, head_dim] after norm and rope */
    IndexScratch index;
    bool q8;

    __device__ int block_bytes() const { return kv_block_bytes(op.head_dim, q8); }
    __device__ char *keys(int slot, int page, int kv_head) const {
        return pages[slot][page] + page_offset + kv_head * 2 * PAGE_BLOCKS * block_bytes();
    }
    __device__ bf16 *index_key(int slot, int position) const {
        return (bf16 *)keys(slot, position / PAGE_TOKENS, op.kv_heads) + position % PAGE_TOKENS * INDEX_DIM;
    }
    __device__ bf16 *block_key(int slot, int block) const {
        return (bf16 *)keys(slot, block / PAGE_BLOCKS, op.kv_heads) + (PAGE_TOKENS + block % PAGE_BLOCKS) * INDEX_DIM;
    }
};

/* T is float in decode, and bf16 in prefill. */
template <class T>
struct Attention : PagedAttention {
    Rows<T> q, k, v, index_qk;
    Operand out;
};

/* The partial results of split-KV, for the merge kernel, by [row, head, split]. */
struct Partials {
    float2 *weights; /* the highest score, and the sum of weights relative to it */
    float *sums;     /* [head_dim] each */
};

template <class F>
void with_head_dim(const attention_op &op, F f) {
    if (op.head_dim == 256) f(std::integral_constant<int, 256>{});
    else if (op.head_dim == 128) f(std::integral_constant<int, 128>{});
    else f(std::integral_constant<int, 64>{});
}

/* Calls f(head_dim, q8), each a compile-time constant. */
template <class F>
void with_kv_shape(const PagedAttention &a, F f) {
    with_head_dim(a.op, [&](auto head_dim) { a.q8 ? f(head_dim, std::true_type{}) : f(head_dim, std::false_type{}); });
}

/* The first half of the op: puts keys and values into their pages, and prepares the queries. */
template <class T>
void attention_append(const Gpu &gpu, const Attention<T> &a, int rows);

void attend_decode(const Gpu &gpu, const Attention<float> &a, int most_rows, int most_in_span,
                   const Partials &partials);

/* The second half for one span of a prefill pass. Cutting a prompt at multiples of CUDA_CHUNK_GRAIN changes no bit. */
void attend_prefill(const Gpu &gpu, const Attention<bf16> &a, Span span, const Partials &partials);

/* Merges the `splits` partials of each decode row into its output. */
void merge_partials(const Gpu &gpu, const Attention<float> &a, int rows, const Partials &partials, int splits);

/* Dense attention with Hopper's own instructions. A block takes HOPPER_QUERIES of a KV head's queries. */
constexpr int HOPPER_QUERIES = 128;
void attend_prefill_hopper(const Gpu &gpu, const Attention<bf16> &a, Span span, const Partials &partials, int splits);
void attend_decode_hopper(const Gpu &gpu, const PagedAttention &a, const Partials &partials);
