/* Everything that differs between operating systems: platform_linux.c and platform_macos.c. The rest of Ridge calls
 * only what both have. */
#pragma once

#include <pthread.h>

#include "base/error.h"

double clock_seconds(void);      /* monotonic */
double clock_date(void);         /* seconds since 1970 */
double thread_cpu_seconds(void); /* that the calling thread has used */

/* Physical cores that this process may really use: affinity and a cgroup's CPU quota count. Efficiency cores are left
 * out, since a team is as slow as its slowest thread. */
int platform_cores(void);

/* Bytes that can still be taken without swapping or passing a cgroup's limit. */
size_t platform_free_memory(void);

/* Gives the heap's free pages back to the system. Otherwise each thread's arena keeps the most that it ever held. */
void platform_trim_heap(void);

enum { HEAP_TRIM_BYTES = 4 << 20 }; /* freeing more than this is worth that call */

size_t platform_installed_memory(void);
size_t platform_peak_memory(void); /* the most that this process has had resident, in bytes */
void platform_cpu_name(char *out, size_t size);
double platform_cpu_celsius(void);  /* of its hottest sensor; NaN if none can be read */
double platform_busy_seconds(void); /* CPU time that all processes have used since boot, or NaN */

/* What may slow a machine down. NULL and NaN are unknown. */
struct system_state {
    const char *power_source;     /* "battery" or "mains" */
    const char *power_mode;       /* "low power" or "normal" */
    const char *thermal_pressure; /* macOS's "nominal", "moderate", "heavy" or "critical" */
    double swap_bytes;            /* in use */
};

struct system_state platform_system_state(void);

enum arm_feature { ARM_DOT_PRODUCT, ARM_I8MM };
bool platform_has_arm_feature(enum arm_feature feature); /* defined on AArch64 only */

/* Asks the system to let all threads of this process use AMX, and returns whether they may. From then on a signal's
 * frame has room for the tiles, so sigaltstack() refuses a stack of less than about 12 KB. It fails if a thread already
 * has so small a one. Defined for Linux on x86-64 only. */
bool platform_enable_amx(void);

const char *platform_gpu(void); /* the --device for the kind of GPU that this machine has, "cuda" or "mlx"; or NULL */
int platform_count_gpus(void);  /* starts the driver, so it is not for a process that forks */
uint64_t platform_entropy(void);

/* Starts this same program with other arguments, `input` as its standard input and `kept` open under the same number.
 * The child ignores SIGINT, SIGTERM and SIGHUP, and does not outlive the caller, which is to be the main thread.
 * Returns its process id, or 0. */
int platform_spawn_self(char *const *argv, int input, int kept, struct error *err);
void platform_become_child(const char *name); /* that child's first call; `name` is for top and debuggers */

/* An empty file with no name, for processes to share memory through. It is closed on exec. Returns it, or -1. */
int platform_memory_file(struct error *err);

/* dlopen() of a file in the run path of this binary or library. */
void *platform_load_module(const char *file);

/* pthread_create(), with a stack as large as the main thread's. macOS would give 512 KB. */
int thread_start(pthread_t *thread, void *(*body)(void *context), void *context);

/* Has the calling thread give way to others on a busy core, for good. */
void thread_lower_priority(void);

size_t memory_allocation_size(void *memory); /* of a block from malloc() */

enum { HUGE_PAGE = 2 << 20 };

/* mmap() of a file's start, at a multiple of HUGE_PAGE, without which it could not be mapped with such pages. */
void *memory_map_file(int file, size_t bytes, int protection, int flags);

/* Zeroed, page-aligned address space that takes memory only where it is touched. `what` names it in the error. */
void *memory_map(size_t bytes, const char *what, struct error *err);
void memory_unmap(void *memory, size_t bytes); /* accepts NULL */
void memory_prefer_huge_pages(void *memory, size_t bytes);
void memory_gather_huge_pages(void *memory, size_t bytes); /* for a mapped memory file, once it is written */

/* Returns a bit for each NUMA node with a processor that this process may run on, or 0 if the system does not say. */
uint64_t platform_numa_nodes(void);

/* Has untouched memory take its pages from those nodes in turn. It does nothing for fewer than two nodes, or if the
 * process has a memory policy of its own, as from numactl. */
void memory_interleave(void *memory, size_t bytes, uint64_t nodes);
