/* The PTX that kernels share, by readable names: PDL, cp.async, ldmatrix and tensor-core MMA. All inline PTX outside
 * hopper/ is here or in barrier.cuh, since tests/cuda/ simulates a GPU by replacing these two files. */
#pragma once

#include "backend/cuda/ops/warp.cuh"

/* Waits for the kernels ahead of one that was launched with PDL. Some block must call it, or the next kernel could
 * overtake them. */
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Lets the next PDL kernel start, and run as far as its own pdl_wait(). */
DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* A whole warp asks for a range to be brought into L2. Both arguments are multiples of 16. */
DEVICE void prefetch(const void *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0 && bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
    for (int at = lane_id() * 128; at < bytes; at += 32 * 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"((const char *)from + at));
#endif
}

/* Makes the compiler compute a value here, ahead of a wait, and not where it is used. */
DEVICE void materialize(unsigned &x) {
    asm volatile("" : "+r"(x));
}

DEVICE unsigned shared_address(const void *p) {
    return (unsigned)__cvta_generic_to_shared(p);
}

DEVICE char *shared_pointer(unsigned address) {
    return (char *)__cvta_shared_to_generic(address);
}

/* Starts copying 16 bytes into shared memory. */
DEVICE void copy_start(void *to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void copy_float_start(float *to, const float *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void copy_or_zero_start(void *to, const void *from, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(real * 16)
                 : "memory");
}

DEVICE void copies_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most the last PENDING committed groups of this thread are under way. */
template <int PENDING>
DEVICE void copies_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void copies_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* If `real`, stores two floats in global memory, or adds to them without waiting for their old values. */
DEVICE void store_or_add(bool real, bool add, float *to, float2 x) {
    asm volatile("{ .reg .pred s, a; setp.ne.b32 s, %3, 0; setp.ne.b32 a, %4, 0; @s st.global.v2.f32 [%0], {%1, %2};"
#if __CUDA_ARCH__ >= 900
                 "@a red.global.add.v2.f32 [%0], {%1, %2}; }"
#else
                 "@a red.global.add.f32 [%0], %1; @a red.global.add.f32 [%0 + 4], %2; }"
#endif
                 ::"l"(to),
                 "f"(x.x), "f"(x.y), "r"(int(real && !add)), "r"(int(real && add))
                 : "memory");
}

DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Packs two bf16 into a word, the first in its low half. */
DEVICE unsigned pack(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* PRMT as the hardware has it: a selector of 8 or more gives the sign of that byte, spread over eight bits. */
DEVICE unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors) {
    unsigned bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

/* c[16 x 8] += a[16 x 16] b[16 x 8] */
DEVICE void mma(float (&c)[4], const Fragment &a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b0), "r"(b1));
}

/* c[16 x 8] += a[16 x 32] b[32 x 8], in int8 */
DEVICE void mma(int (&c)[4], const Fragment &a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
        : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b0), "r"(b1), "r"(c[0]), "r"(c[1]), "r"(c[2]),
          "r"(c[3]));
}

/* ldmatrix: each lane gives the address of one row of four 8 x 8 matrices. */
template <bool TRANSPOSE>
DEVICE Fragment load_matrices(const bf16 *p) {
    Fragment f;
    if (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(f.r[0]), "=r"(f.r[1]), "=r"(f.r[2]), "=r"(f.r[3])
                     : "r"(shared_address(p))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(f.r[0]), "=r"(f.r[1]), "=r"(f.r[2]), "=r"(f.r[3])
                     : "r"(shared_address(p))
                     : "memory");
    return f;
}

/* movmatrix: transposes an 8 x 8 matrix of bf16, of which each lane has a pair. */
DEVICE unsigned transpose_pairs(unsigned pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* Waits at a named barrier whose number is known only at run time. */
DEVICE void barrier_wait(int id, int threads) {
    asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <class T>
DEVICE T &dynamic_shared() {
    extern __shared__ uint4 shared_memory[];
    return *(T *)shared_memory;
}
