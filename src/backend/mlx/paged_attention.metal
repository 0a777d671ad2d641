/* Paged attention over 16- or 8-bit KV, for all the rows of a decode or a verify, with the keys divided into splits as in
 * flash-decoding. This is the body of a kernel. MLX writes its signature from the names that paged_attention.cc gives
 * and the attributes used here.
 *
 * A SIMD group has one tile, which is 8 queries of one sequence that share a KV head, and one split of their keys. It
 * writes their attention over that split, and its log-sum-exp. It needs no barrier and no threadgroup memory.
 *
 * Of each 8 x 8 matrix, a lane holds the two elements at `row` from `column` on. The channels of a dot product may come
 * in any order, so matrix j of a group of 64 channels takes channels j, 8 + j, 16 + j and so on. Then all that a lane
 * needs of a key, a value or a query lies side by side in memory, under one scale. */
constexpr int GROUP = 64, GROUPS = HEAD_DIM / GROUP, BLOCKS = 4, STRIDE = 8 * BLOCKS;
constexpr float LOWEST = -1e30f;
const int lane = thread_index_in_simdgroup;
const int row = (lane >> 2 & 4) + (lane >> 1 & 3), column = (lane >> 1 & 4) + 2 * (lane & 1);
const int item = threadgroup_position_in_grid.x * SIMD_GROUPS + simdgroup_index_in_threadgroup, n_tiles = tiles_shape[0];
const int kv_head = item / n_tiles % KV_HEADS, split = item / n_tiles / KV_HEADS;
if (split >= n_splits) return;

/* A tile lists for each query: its index under KV head 0, the positions that it sees from and up to, and where its
 * sequence starts in `places`. Neither position falls from one query to the next. */
const device int *tile = tiles + item % n_tiles * 8 * 4;
const int query = tile[4 * row] + kv_head * QUERY_GROUP, seen_from = tile[4 * row + 1], seen_to = tile[4 * row + 2];
const int tile_from = tile[1] / STRIDE * STRIDE, tile_to = tile[4 * 7 + 2];
const int share = ((tile_to - tile_from - 1) / STRIDE / n_splits + 1) * STRIDE;
const int begin = tile_from + split * share, end = metal::min(begin + share, tile_to);

#ifndef UNROLL /* CUDA spells them in another way */
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#endif
#define AT(matrix, i) matrix.thread_elements()[i]
#define WIDEN(to, n, Element, from, factor)                                                                            \
    UNROLL for (int i = 0; i < (n); i += 4) {                                                                          \
        const metal::vec<Element, 4> four = *(const device metal::vec<Element, 4> *)((from) + i);                      \
        UNROLL for (int c = 0; c < 4; c++) to[i + c] = float(four[c]) * (factor);                                      \
    }

/* Loads channels of a key or a value. Those past the end may hold anything, so the last one stands in for them. */
#define LOAD_KV(to, n, key, head, g, channel)                                                                          \
    {                                                                                                                  \
        const size_t group = ((base + metal::min(key, end - 1 - start)) * (2 * KV_HEADS) + (head)) * GROUPS + (g);     \
        const float factor = QUANTIZED ? float(scales[group]) : 1.0f;                                                  \
        WIDEN(to, n, KV, kv + group * GROUP + (channel), factor)                                                       \
    }

metal::simdgroup_matrix<float, 8, 8> sums[8 * GROUPS], scores[BLOCKS], left, right;
UNROLL for (int m = 0; m < 8 * GROUPS; m++) sums[m] = metal::simdgroup_matrix<float, 8, 8>(0.0f);
float highest = LOWEST, total = 0.0f; /* of the row's scores, and of the lane's weights */

for (int start = begin; start < end; start += STRIDE) {
    const size_t base = size_t(places[tile[3] + start / PAGE_TOKENS]) * PAGE_TOKENS + start % PAGE_TOKENS;

    UNROLL for (int b = 0; b < BLOCKS; b++) scores[b] = metal::simdgroup_matrix<float, 8, 8>(0.0f);
    NO_UNROLL /* or the whole query would stay in registers, beside the sums */
    for (int g = 0; g < GROUPS; g++) {
        float q[16], k0[8], k1[8];
        WIDEN(q, 16, T, queries + query * HEAD_DIM + g * GROUP + 8 * column, scale)
        UNROLL for (int b = 0; b < BLOCKS; b++) {
            LOAD_KV(k0, 8, 8 * b + column, kv_head, g, 8 * row)
            LOAD_KV(k1, 8, 8 * b + column + 1, kv_head, g, 8 * row)
            UNROLL for (int j = 0; j < 8; j++) {
                AT(left, 0) = q[j];
                AT(left, 1) = q[8 + j];
                AT(right, 0) = k0[j];
                AT(right, 1) = k1[j];
                simdgroup_multiply_accumulate(scores[b], left, right, scores[b]);
            }
        }
    }

    /* The online softmax. The four lanes of a row differ in bits 0 and 3. */
#define IS_SEEN(b, i) (start + 8 * b + column + i >= seen_from && start + 8 * b + column + i < seen_to)
    float best = highest;
    UNROLL for (int b = 0; b < BLOCKS; b++)
        UNROLL for (int i = 0; i < 2; i++) best = metal::max(best, IS_SEEN(b, i) ? float(AT(scores[b], i)) : LOWEST);
    best = metal::max(best, simd_shuffle_xor(best, ushort(1)));
    best = metal::max(best, simd_shuffle_xor(best, ushort(8)));
    const float kept = metal::fast::exp(highest - best);
    highest = best;
    total *= kept;
    UNROLL for (int m = 0; m < 8 * GROUPS; m++)
        UNROLL for (int i = 0; i < 2; i++) AT(sums[m], i) = AT(sums[m], i) * kept;

    UNROLL for (int b = 0; b < BLOCKS; b++) {
        UNROLL for (int i = 0; i < 2; i++) {
            const float weight = IS_SEEN(b, i) ? metal::fast::exp(float(AT(scores[b], i)) - best) : 0.0f;
            AT(left, i) = weight;
            total += weight;
        }
        UNROLL for (int g = 0; g < GROUPS; g++) {
            float v[16];
            LOAD_KV(v, 16, 8 * b + row, KV_HEADS + kv_head, g, 8 * column)
            UNROLL for (int j = 0; j < 8; j++) {
                AT(right, 0) = v[j];
                AT(right, 1) = v[8 + j];
                simdgroup_multiply_accumulate(sums[8 * g + j], left, right, sums[8 * g + j]);
            }
        }
    }
}

total += simd_shuffle_xor(total, ushort(1));
total += simd_shuffle_xor(total, ushort(8));
if (row > 0 && tile[4 * row] == tile[4 * row - 4]) return; /* a short tile repeats its last query */
const int part = query * n_splits + split;
const float inverse = total == 0.0f ? 0.0f : 1.0f / total;
if (column == 0) log_sums[part] = total == 0.0f ? LOWEST : highest + metal::log(total);
UNROLL for (int m = 0; m < 8 * GROUPS; m++)
    UNROLL for (int i = 0; i < 2; i++)
        parts[part * HEAD_DIM + m / 8 * GROUP + 8 * (column + i) + m % 8] = AT(sums[m], i) * inverse;
