/* Everything that differs between operating systems. */
#pragma once

#include "base/error.h"

double clock_seconds(void); /* monotonic */

/* Physical cores that this process may really use: affinity and a cgroup's CPU quota count. */
int platform_cores(void);

/* Bytes that can still be taken without swapping or passing a cgroup's limit. */
size_t platform_free_memory(void);

size_t platform_peak_memory(void); /* the most that this process has had resident, in bytes */
void platform_cpu_name(char *out, size_t size);

enum arm_feature { ARM_DOT_PRODUCT, ARM_I8MM };
bool platform_has_arm_feature(enum arm_feature feature); /* defined on AArch64 only */

bool platform_has_nvidia_driver(void);
uint64_t platform_entropy(void);

/* Starts this same program with other arguments and `input` as its standard input. The child ignores SIGINT and
 * SIGTERM, and is killed when the calling thread ends. Returns its process id, or 0. */
int platform_spawn_self(char *const *argv, int input, struct error *err);

/* Zeroed, page-aligned address space that takes memory only where it is touched. `what` names it in the error. */
void *memory_map(size_t bytes, const char *what, struct error *err);
void memory_unmap(void *memory, size_t bytes); /* accepts NULL */
void memory_prefer_huge_pages(void *memory, size_t bytes);
