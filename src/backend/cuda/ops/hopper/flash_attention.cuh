/* The loop of FlashAttention-3, for a consumer warpgroup with 64 queries. While it works out one tile's softmax, the
 * tensor cores add up the values of the tile before. So its ring carries the first keys, and from then on each tile's
 * keys ahead of the values of the tile before. */
#pragma once

#include "backend/cuda/ops/hopper/ring.cuh"
#include "backend/cuda/ops/hopper/wgmma.cuh"
#include "backend/cuda/ops/softmax.cuh"

/* FlashAttention-3's ping-pong: the consumers take turns at starting their multiplies, so that one's softmax falls
 * into another's time on the tensor cores. It gains 3% for heads of 72, and nothing for heads of 256. Turns<1> is
 * no ping-pong. */
template <int CONSUMERS>
struct Turns {
    static constexpr int FIRST_BARRIER = 8;

    int consumer;

    __device__ void begin() const {
        if (consumer == CONSUMERS - 1) pass();
    }
    __device__ void take() const {
        if (CONSUMERS > 1) barrier_wait(FIRST_BARRIER + consumer, 2 * WARPGROUP_THREADS);
    }
    __device__ void pass() const {
        const int next = FIRST_BARRIER + (consumer == CONSUMERS - 1 ? 0 : consumer + 1);
        if (CONSUMERS > 1) asm volatile("bar.arrive %0, %1;" ::"r"(next), "n"(2 * WARPGROUP_THREADS) : "memory");
    }
};

/* Attends to `n_tiles` tiles of KEYS keys. `score(scores, keys)` issues the wgmmas for a tile's scores, `weigh(scores,
 * nth)` is Softmax::weigh() for it, and `after_scores()` is called once the queries have been read for the last time.
 */
template <int KEYS, class Cursor, class Turns, class Softmax, class Score, class Weigh, class After>
DEVICE void attend_tiles(Cursor &cursor, int n_tiles, Turns turns, Softmax &softmax, Score score, Weigh weigh,
                         After after_scores) {
    float scores[KEYS / 8][4];
    Fragment weights[KEYS / 16];
    const auto start_scores = [&](const Cursor &keys) INLINED {
        wgmma_fence();
        score(scores, keys.stage());
        wgmma_commit();
    };
    const auto start_sums = [&](const Cursor &values) INLINED {
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < KEYS; key += 16)
            wgmma(softmax.sums, weights[key / 16], values.stage().descriptor(key, 0));
        wgmma_commit();
    };
    const auto keep_weights = [&]() INLINED {
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) weights[key / 16] = fragment_of(scores[key / 8], scores[key / 8 + 1]);
    };

    turns.begin();
    const Cursor first_keys = cursor.take_full();
    start_scores(first_keys);
    wgmma_wait<0>(scores);
    first_keys.release();
    weigh(scores, 0);
    keep_weights();
#pragma unroll 1
    for (int nth = 1; nth < n_tiles; nth++) {
        const Cursor keys = cursor.take_full();
        turns.take();
        start_scores(keys);
        const Cursor values = cursor.take_full();
        start_sums(values);
        turns.pass();
        wgmma_wait<1>(scores);
        keys.release();
        const float2 fade = weigh(scores, nth);
        wgmma_wait<0>(softmax.sums);
        values.release();
        softmax.rescale(fade);
        keep_weights();
    }
    after_scores();
    const Cursor last_values = cursor.take_full();
    start_sums(last_values);
    wgmma_wait<0>(softmax.sums);
    last_values.release();
}
