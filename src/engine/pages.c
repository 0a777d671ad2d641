#include "engine/pages.h"

#include <stdlib.h>

enum { RESERVE_AHEAD = 4096 / PAGE_TOKENS }; /* reserve() may stall the device, so it is called this rarely */

struct page_pool pool_create(struct backend *backend, int limit) {
    return (struct page_pool){.backend = backend, .limit = limit, .free = allocate(limit, sizeof(int))};
}

void pool_free(struct page_pool *pool) {
    free(pool->free);
}

static bool reserve_more(struct page_pool *pool, int n) {
    struct error ignored; /* another program has taken the memory: the scheduler makes do with fewer pages */
    if (!pool->backend->calls->reserve(pool->backend, pool->reserved + n, &ignored)) return false;
    /* The new pages go under those that have been used, with the lowest on top. */
    for (int i = pool->n_free - 1; i >= 0; i--) pool->free[n + i] = pool->free[i];
    pool->reserved += n;
    pool->n_free += n;
    for (int i = 0; i < n; i++) pool->free[i] = pool->reserved - 1 - i;
    return true;
}

void pool_grow(struct page_pool *pool, int n) {
    int more = n - pool->n_free + RESERVE_AHEAD;
    while (pool->n_free < n) {
        more = MIN(more, pool->limit - pool->reserved);
        if (!more) return;
        if (!reserve_more(pool, more)) more /= 2;
    }
}

void pool_resize(struct page_pool *pool, struct page_table *table, int n) {
    assert(n - table->n <= pool->n_free);
    while (table->n > n) pool->free[pool->n_free++] = table->pages[--table->n];
    while (table->n < n) table->pages[table->n++] = pool->free[--pool->n_free];
}
