/* What every file needs: the basic types, small arithmetic, and allocation of bookkeeping. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (DIV_UP(a, b) * (b))
#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

/* Marks a function in a header that GPU kernels call too, so that host and device share one definition. */
#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif

/* These abort when memory runs out, so they are for sizes that a cap already bounds. Weights, KV and scratch come
 * from memory_map() in platform.h, which fails politely. Release with free(). */
void *allocate(size_t count, size_t size); /* zeroed */
void *reallocate(void *items, size_t count, size_t size);
char *format(const char *pattern, ...) PRINTF_LIKE(1, 2);

/* Makes room for `needed` items in a growing array, doubling its capacity. */
#define RESERVE(items, capacity, needed)                                                                               \
    do {                                                                                                               \
        if ((needed) > (capacity)) {                                                                                   \
            (capacity) = MAX(2 * (capacity), (needed));                                                                \
            (items) = reallocate(items, capacity, sizeof *(items));                                                    \
        }                                                                                                              \
    } while (0)
