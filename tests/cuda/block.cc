/* Runs a block's threads as coroutines, with warp collectives, barriers, mbarriers and cp.async. */
#include <algorithm>
#include <cstring>
#include <ucontext.h>
#include <vector>

#include "simulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simulator {
namespace {
constexpr size_t STACK_BYTES = 128 << 10, MAX_ARGUMENT_BYTES = 32764;
constexpr int BARRIERS = 16;

struct Copy {
    void *to;
    const void *from; /* null for zeros */
    int bytes, group;
};

struct Thread {
    void *jump[5];
    bool created;
    int exchanges, groups;
    std::vector<Copy> copies;
};

struct Warp {
    unsigned live, arrived;
    int exchanges;
    void (*combine)(Lane *);
    Lane lanes[2][32]; /* a lane may be one exchange ahead of the others */
};

struct Barrier {
    int arrived, votes, round, results[2];
};

struct MBarrierState {
    uint16_t count, missing;
    uint32_t round;
};

Thread threads[MAX_THREADS], scheduler, *current;
Warp warps[MAX_THREADS / 32];
Barrier barriers[BARRIERS];
int n_live;
uint64_t progress; /* counts all that could end a wait */
void (*kernel)(const void *);
alignas(64) char kernel_arguments[MAX_ARGUMENT_BYTES];
alignas(1024) char shared_space[SHARED_LIMIT];

[[gnu::noipa, noreturn]] void jump_to(Thread &to) {
    __builtin_longjmp(to.jump, 1);
}

[[gnu::noipa]] void switch_to(Thread &to) {
    if (__builtin_setjmp(current->jump)) return;
    current = &to;
    jump_to(to);
}

int index_of_current() {
    return current - threads;
}

Warp &my_warp() {
    return warps[index_of_current() / 32];
}

void resume(int index) {
    threadIdx.x = index;
    switch_to(threads[index]);
}

/* Goes on with the warp's next lane, or after the last with the scheduler. */
void yield() {
    const int index = index_of_current();
    const unsigned later = my_warp().live & ~1u << index % 32;
    later ? resume(index / 32 * 32 + __builtin_ctz(later)) : switch_to(scheduler);
}

void finish_exchange(Warp &warp) {
    if (!warp.arrived || warp.arrived != warp.live) return;
    if (warp.combine) warp.combine(warp.lanes[warp.exchanges % 2]);
    warp.arrived = 0;
    warp.exchanges++;
}

void finish_barrier(Barrier &b, int threads) {
    if (!b.arrived || b.arrived < (threads ? threads : n_live)) return;
    b.results[b.round++ % 2] = b.votes;
    b.arrived = b.votes = 0;
}

void thread_loop() {
    for (switch_to(scheduler);; yield()) {
        kernel(kernel_arguments);
        current->copies.clear();
        my_warp().live &= ~(1u << index_of_current() % 32);
        n_live--, progress++;
        finish_exchange(my_warp());
        finish_barrier(barriers[0], 0);
    }
}

[[gnu::noipa]] void create(Thread &thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = allocate(Space::THREADS, STACK_BYTES + 256 * ((&thread - threads) % 16)),
                        .ss_size = STACK_BYTES};
    makecontext(&context, thread_loop, 0);
    thread.created = true;
    if (__builtin_setjmp(scheduler.jump)) return;
    current = &thread;
    setcontext(&context);
}

/* Each warp runs for as long as it can. Blocks take turns with the order of their warps. */
void run_block(int n_threads, bool backwards) {
    const int n_warps = (n_threads + 31) / 32;
    for (int i = 0; i < n_threads; i++) threads[i].exchanges = threads[i].groups = 0;
    for (int i = 0; i < n_warps; i++) {
        warps[i].live = ~0u >> (32 - std::min(32, n_threads - 32 * i));
        warps[i].arrived = warps[i].exchanges = 0;
    }
    std::fill_n(barriers, BARRIERS, Barrier{});
    for (n_live = n_threads; n_live;) {
        const uint64_t before_all = progress;
        for (int turn = 0; turn < n_warps; turn++) {
            const int i = backwards ? n_warps - 1 - turn : turn;
            for (uint64_t before = progress - 1; warps[i].live && before != progress;) {
                before = progress;
                resume(32 * i + __builtin_ctz(warps[i].live));
            }
        }
        if (progress == before_all) fault("deadlock");
    }
}

float widen(uint32_t pair, int half) {
    const uint32_t bits = half ? pair & 0xffff0000 : pair << 16;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}
} // namespace

void run_grid(dim3 grid, dim3 block, size_t shared, void (*thread)(const void *), const void *arguments, size_t bytes) {
    if (bytes > MAX_ARGUMENT_BYTES) fault("a kernel's arguments are too large");
    memcpy(kernel_arguments, arguments, bytes);
    kernel = thread, gridDim = grid, blockDim = block, threadIdx = {0, 0, 0};
    current = &scheduler;
    for (unsigned i = 0; i < block.x; i++)
        if (!threads[i].created) create(threads[i]);
    static unsigned n_blocks;
    in_kernel = true;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                const size_t checked = std::min<size_t>(1024, SHARED_LIMIT - shared);
                memset(shared_space, 0xff, shared + checked);
                run_block(block.x, n_blocks++ % 2);
                if (std::count(shared_space + shared, shared_space + shared + checked, '\xff') != (int)checked)
                    fault("a kernel wrote past its dynamic shared memory");
            }
    in_kernel = false;
}

char *dynamic_shared() {
    return shared_space;
}

const Lane *exchange(const void *mine, size_t bytes, void (*combine)(Lane *)) {
    Warp &warp = my_warp();
    const int number = current->exchanges++, lane = index_of_current() % 32;
    if (warp.arrived && warp.combine != combine) fault("the lanes of a warp diverged at a collective");
    memcpy(&warp.lanes[number % 2][lane], mine, bytes);
    warp.arrived |= 1u << lane, warp.combine = combine, progress++;
    finish_exchange(warp);
    while (warp.exchanges == number) yield();
    return warp.lanes[number % 2];
}

void barrier_arrive(int id, int threads, int vote) {
    if (id >= BARRIERS || threads % 32) fault("a barrier's number or count is not valid");
    barriers[id].arrived++, barriers[id].votes += vote, progress++;
    finish_barrier(barriers[id], threads);
}

int barrier_wait(int id, int threads, int vote) {
    const int round = barriers[id].round;
    barrier_arrive(id, threads, vote);
    while (barriers[id].round == round) yield();
    return barriers[id].results[round % 2];
}

void mbarrier_init(void *barrier, int count) {
    *(MBarrierState *)barrier = {(uint16_t)count, (uint16_t)count, 0};
}

void mbarrier_arrive(void *barrier) {
    MBarrierState &b = *(MBarrierState *)barrier;
    progress++;
    if (!--b.missing) b.missing = b.count, b.round++;
}

void mbarrier_wait(const void *barrier, int parity) {
    while (((const MBarrierState *)barrier)->round % 2 == (unsigned)parity) yield();
}

void copy_start(void *to, const void *from, int bytes, bool real) {
    if (((uintptr_t)to | (uintptr_t)from) % bytes) fault("cp.async is misaligned", from);
    if (real) check_global(from);
    current->copies.push_back({to, real ? from : nullptr, bytes, current->groups});
}

void copies_commit() {
    current->groups++;
}

void copies_wait(int pending_groups) {
    std::vector<Copy> &copies = current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group < current->groups - pending_groups; ++copy)
        copy->from ? memcpy(copy->to, copy->from, copy->bytes) : memset(copy->to, 0, copy->bytes);
    copies.erase(copies.begin(), copy);
}

void combine_ballot(Lane *lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= (lanes[lane].words[0] & 1) << lane;
    lanes->words[0] = votes & my_warp().live;
}

void combine_max(Lane *lanes) {
    if (my_warp().live != ~0u) fault("a reduction lacks some lanes");
    for (int lane = 1; lane < 32; lane++) lanes->words[0] = std::max(lanes->words[0], lanes[lane].words[0]);
}

void combine_mma(Lane *lanes) {
    float a[16][16], b[16][8], c[16][8];
    for (int lane = 0; lane < 32; lane++) {
        const int g = lane / 4, t = lane % 4;
        const uint32_t *w = lanes[lane].words;
        for (int half = 0; half < 2; half++) {
            for (int r = 0; r < 4; r++) a[g + r % 2 * 8][2 * t + half + r / 2 * 8] = widen(w[r], half);
            for (int r = 0; r < 2; r++) b[2 * t + half + 8 * r][g] = widen(w[4 + r], half);
            memcpy(&c[g + 8 * half][2 * t], w + 6 + 2 * half, 2 * sizeof(float));
        }
    }
    for (int k = 0; k < 16; k++)
        for (int m = 0; m < 16; m++)
            for (int n = 0; n < 8; n++) c[m][n] += a[m][k] * b[k][n];
    for (int lane = 0; lane < 32; lane++)
        for (int half = 0; half < 2; half++)
            memcpy(lanes[lane].words + 2 * half, &c[lane / 4 + 8 * half][lane % 4 * 2], 2 * sizeof(float));
}

void combine_mma_int8(Lane *lanes) {
    int8_t a[16][32], b[8][32];
    for (int lane = 0; lane < 32; lane++) {
        const int g = lane / 4, t = lane % 4;
        for (int r = 0; r < 4; r++) memcpy(&a[g + r % 2 * 8][4 * t + r / 2 * 16], lanes[lane].words + r, 4);
        for (int r = 0; r < 2; r++) memcpy(&b[g][4 * t + 16 * r], lanes[lane].words + 4 + r, 4);
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 4; i++) {
            int sum = 0;
            for (int k = 0; k < 32; k++) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
            lanes[lane].words[i] = sum;
        }
    }
}

template <bool TRANSPOSE>
void combine_ldmatrix(Lane *lanes) {
    const uint16_t *rows[32];
    for (int lane = 0; lane < 32; lane++) {
        memcpy(&rows[lane], lanes[lane].words, sizeof *rows);
        if ((uintptr_t)rows[lane] % 16) fault("ldmatrix is misaligned", rows[lane]);
    }
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) {
            const int g = lane / 4, t = lane % 4;
            const auto at = [&](int half) -> uint32_t {
                return TRANSPOSE ? rows[8 * i + 2 * t + half][g] : rows[8 * i + g][2 * t + half];
            };
            lanes[lane].words[i] = at(0) | at(1) << 16;
        }
}

template void combine_ldmatrix<false>(Lane *);
template void combine_ldmatrix<true>(Lane *);

void combine_movmatrix(Lane *lanes) {
    uint16_t rows[8][8];
    for (int lane = 0; lane < 32; lane++) memcpy(&rows[lane / 4][lane % 4 * 2], lanes[lane].words, 4);
    for (int lane = 0; lane < 32; lane++)
        lanes[lane].words[0] = rows[lane % 4 * 2][lane / 4] | (uint32_t)rows[lane % 4 * 2 + 1][lane / 4] << 16;
}
} // namespace simulator
