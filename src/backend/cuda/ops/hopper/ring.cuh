/* A ring of stages in shared memory, through which a block's producer warps feed its consumers. */
#pragma once

#include "backend/cuda/ops/barrier.cuh"

template <class Stage, int STAGES>
struct Ring {
    Stage stages[STAGES];
    uint64_t filled[STAGES], emptied[STAGES];

    /* A warp's place in the ring. */
    struct Cursor {
        Ring &ring;
        int index = 0, round = 0;

        __device__ Stage &stage() const { return ring.stages[index]; }
        __device__ MBarrier full() const { return {shared_address(ring.filled + index)}; }
        __device__ MBarrier empty() const { return {shared_address(ring.emptied + index)}; }

        /* These two wait until the next stage can be written or read, return its place, and move on. */
        __device__ Cursor take_empty() {
            if (round) empty().wait(round - 1);
            return advance();
        }
        __device__ Cursor take_full() {
            full().wait(round);
            return advance();
        }

        /* Says that this warp is done reading the stage. */
        __device__ void release() const {
            if (lane_id() == 0) empty().arrive();
        }

        __device__ Cursor advance() {
            const Cursor taken = *this;
            if (++index == STAGES) index = 0, round++;
            return taken;
        }
    };

    /* By the whole block, ahead of a __syncthreads(). */
    __device__ void init(int arrivals_to_fill, int reading_warps) {
        if (threadIdx.x >= STAGES) return;
        const Cursor mine = {*this, (int)threadIdx.x};
        mine.full().init(arrivals_to_fill), mine.empty().init(reading_warps);
    }
};
