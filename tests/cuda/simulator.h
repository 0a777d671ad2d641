/* Simulated NVIDIA GPUs of compute capability 8.6, on which the CUDA back end's own sources run, compiled as C++.
 *
 * Blocks run one after another. A block's threads are coroutines, and each runs until it has to wait, so a missing
 * barrier shows. cp.async copies happen only when they are waited for, and a stream's work only when something waits
 * for it. A kernel that touches the host's memory, a host that touches the device's, a misaligned access and a deadlock
 * all abort. It says nothing of speed, registers, PDL, TMA or races between blocks.
 *
 * There is one card of 8 GiB, or one for each size in RIDGE_SIMULATED_GPU_MIB, such as 8192,4096. They have no peer
 * access. Allocations, streams, events, graphs and kernel attributes each belong to the device that was
 * current when they were made, and using one on another aborts. As in the multi-device rules of CUDA's programming
 * guide, copies and waits may be issued whatever device is current, and pinned memory serves all of them. */
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simulator {
constexpr int MAX_THREADS = 1024, MAX_DEVICES = 8;
constexpr size_t SHARED_LIMIT = 99 << 10;

[[noreturn]] void fault(const char *what, const void *address = nullptr);

/* ---- memory.cc ---- */

enum class Space { DEVICE, PINNED, THREADS };

int count_devices();

void *allocate(Space space, size_t bytes, int device = 0); /* null if there is no room */
void release(void *memory);
size_t free_bytes(int device);
size_t total_bytes(int device);
int device_of(const void *memory);                           /* which must be device memory */
bool lies_in(Space space, const void *memory, size_t bytes); /* in one allocation */
void check_global(const void *address);                      /* that a kernel may read it */
[[gnu::tls_model("initial-exec")]] extern thread_local bool in_kernel;
extern int kernel_device; /* where the running kernel is */

/* ---- block.cc ---- */

/* Runs `thread` as each thread of a grid. */
void run_grid(dim3 grid, dim3 block, size_t shared, void (*thread)(const void *), const void *arguments, size_t bytes);

char *dynamic_shared();

/* Every lane that has not exited calls this. The last to come runs `combine`, if there is one, on all lanes' values.
 * Returns all lanes' values, which stay valid until the lane's next call. */
struct alignas(16) Lane {
    uint32_t words[12];
};
const Lane *exchange(const void *mine, size_t bytes, void (*combine)(Lane *lanes) = nullptr);

/* `threads` is 0 for all that have not exited. Waiting returns the sum of their votes. */
void barrier_arrive(int id, int threads, int vote = 0);
int barrier_wait(int id, int threads, int vote = 0);

void mbarrier_init(void *barrier, int count);
void mbarrier_arrive(void *barrier);
void mbarrier_wait(const void *barrier, int parity);

void copy_start(void *to, const void *from, int bytes, bool real);
void copies_commit();
void copies_wait(int pending_groups); /* -1 also waits for copies that are in no group yet */

/* These are for exchange(). For an MMA a lane gives A's four words, B's two and C's four; for ldmatrix, an address; and
 * otherwise one word. The first two leave their result in lane 0. */
void combine_ballot(Lane *lanes);
void combine_max(Lane *lanes);
void combine_mma(Lane *lanes);
void combine_mma_int8(Lane *lanes);
template <bool TRANSPOSE>
void combine_ldmatrix(Lane *lanes);
void combine_movmatrix(Lane *lanes);
} // namespace simulator
