/* As much of Metal as deltanet.metal uses, in C++. Each GPU thread is a coroutine. A SIMD group runs on alone until it
 * meets a barrier, so a missing barrier gives a wrong answer here too. */
#undef _FORTIFY_SOURCE /* it forbids a jump to another stack */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include "base/half.h"

#define threadgroup static
typedef unsigned short ushort;

struct bfloat {
    uint16_t bits;
    explicit bfloat(float value) : bits(bf16_narrow(value)) {}
    operator float() const { return bf16_widen(bits); }
};

namespace metal {
enum class mem_flags { mem_threadgroup };

static float exp(float x) {
    return expf(x);
}

static float rsqrt(float x) {
    return 1 / sqrtf(x);
}
} // namespace metal

enum { LANES = 32, MAX_THREADS = 1024, STACK_BYTES = 16 << 10 };
enum Stop { AT_EXCHANGE, AT_BARRIER, AT_END };

static struct { unsigned x, y, z; } threadgroup_position_in_grid;
static unsigned simdgroup_index_in_threadgroup, thread_index_in_simdgroup;
static jmp_buf scheduler, threads[MAX_THREADS]; /* swapcontext() would make a system call each time */
static Stop stop;
static float offered[LANES], exchanged[LANES];

static jmp_buf &current_thread() {
    return threads[simdgroup_index_in_threadgroup * LANES + thread_index_in_simdgroup];
}

static void pause_thread(Stop why) {
    stop = why;
    if (!_setjmp(current_thread())) _longjmp(scheduler, 1);
}

static float simd_shuffle(float value, ushort lane) {
    offered[thread_index_in_simdgroup] = value;
    pause_thread(AT_EXCHANGE);
    return exchanged[lane];
}

static float simd_sum(float value) {
    float sum = simd_shuffle(value, 0);
    for (int lane = 1; lane < LANES; lane++) sum += exchanged[lane];
    return sum;
}

static void threadgroup_barrier(metal::mem_flags) {
    pause_thread(AT_BARRIER);
}

static void *const *arguments;
static void kernel_body();

static void run_thread() {
    for (;;) pause_thread(AT_END), kernel_body();
}

static void start_thread(unsigned i) {
    static char stacks[MAX_THREADS][STACK_BYTES];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[i], .ss_size = STACK_BYTES};
    makecontext(&context, run_thread, 0);
    simdgroup_index_in_threadgroup = i / LANES;
    thread_index_in_simdgroup = i % LANES;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void run_simd_group() {
    do {
        for (thread_index_in_simdgroup = 0; thread_index_in_simdgroup < LANES; thread_index_in_simdgroup++)
            if (!_setjmp(scheduler)) _longjmp(current_thread(), 1);
        memcpy(exchanged, offered, sizeof offered);
    } while (stop == AT_EXCHANGE);
}

extern "C" void run_threadgroup(void *const *pointers, unsigned y, unsigned n_threads) {
    for (static unsigned started; started < n_threads; started++) start_thread(started);
    arguments = pointers;
    threadgroup_position_in_grid.y = y;
    do
        for (unsigned group = 0; group < n_threads / LANES; group++)
            simdgroup_index_in_threadgroup = group, run_simd_group();
    while (stop == AT_BARRIER);
}
