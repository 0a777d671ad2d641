/* Takes the place of src/backend/cuda/ops/ptx.cuh on the simulated GPU. */
#pragma once

#include "backend/cuda/ops/warp.cuh"

DEVICE void pdl_wait() {}
DEVICE void pdl_trigger() {}
DEVICE void prefetch(const void *, int) {}
DEVICE void materialize(unsigned &) {}

/* Static shared memory lies in the module's image too, so an offset reaches all of it. */
DEVICE unsigned shared_address(const void *p) {
    return (const char *)p - simulator::dynamic_shared();
}
DEVICE char *shared_pointer(unsigned address) {
    return (char *)simulator::dynamic_shared() + (int)address;
}

DEVICE void copy_start(void *to, const void *from) {
    simulator::copy_start(to, from, 16, true);
}
DEVICE void copy_float_start(float *to, const float *from) {
    simulator::copy_start(to, from, 4, true);
}
DEVICE void copy_or_zero_start(void *to, const void *from, bool real) {
    simulator::copy_start(to, from, 16, real);
}
DEVICE void copies_commit() {
    simulator::copies_commit();
}
template <int PENDING>
DEVICE void copies_wait() {
    simulator::copies_wait(PENDING);
}
DEVICE void copies_wait_all() {
    simulator::copies_wait(-1);
}
DEVICE void barrier_wait(int id, int threads) {
    simulator::barrier_wait(id, threads);
}

DEVICE void store_or_add(bool real, bool add, float *to, float2 x) {
    if (real) *(float2 *)to = add ? float2{to[0] + x.x, to[1] + x.y} : x;
}

DEVICE float reciprocal(float x) {
    return 1 / x;
}
DEVICE float power_of_2(float x) {
    return x < -126 ? 0 : exp2f(x);
}
DEVICE unsigned pack(float low, float high) {
    return bf16(low).bits | (unsigned)bf16(high).bits << 16;
}

DEVICE unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors) {
    unsigned bytes = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        const uint8_t byte = ((uint64_t)high << 32 | low) >> 8 * (selectors & 7);
        bytes |= (selectors & 8 ? (byte >> 7) * 255u : byte) << 8 * i;
    }
    return bytes;
}

DEVICE void mma(float (&c)[4], const Fragment &a, unsigned b0, unsigned b1) {
    simulator::Lane mine = {{a.r[0], a.r[1], a.r[2], a.r[3], b0, b1}};
    memcpy(mine.words + 6, c, sizeof c);
    memcpy(c, simulator::exchange(&mine, sizeof mine, simulator::combine_mma) + lane_id(), sizeof c);
}

DEVICE void mma(int (&c)[4], const Fragment &a, unsigned b0, unsigned b1) {
    const simulator::Lane mine = {{a.r[0], a.r[1], a.r[2], a.r[3], b0, b1}};
    const simulator::Lane &products = simulator::exchange(&mine, sizeof mine, simulator::combine_mma_int8)[lane_id()];
    for (int i = 0; i < 4; i++) c[i] += products.words[i];
}

template <bool TRANSPOSE>
DEVICE Fragment load_matrices(const bf16 *p) {
    return bits_as<Fragment>(simulator::exchange(&p, sizeof p, simulator::combine_ldmatrix<TRANSPOSE>)[lane_id()]);
}

DEVICE unsigned transpose_pairs(unsigned pair) {
    return simulator::exchange(&pair, sizeof pair, simulator::combine_movmatrix)[lane_id()].words[0];
}

template <class T>
DEVICE T &dynamic_shared() {
    return *(T *)simulator::dynamic_shared();
}
