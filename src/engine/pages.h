/* The pool of KV pages. It hands out their numbers, and has the back end put memory behind them as use grows. */
#pragma once

#include "backend/backend.h"

struct page_pool {
    struct backend *backend;
    int limit;    /* pages that the memory plan allows */
    int reserved; /* pages [0, reserved) are usable */
    int *free;    /* [limit]: a stack, so that memory already touched is used again first */
    int n_free;
};

/* The pages of one sequence, in order of position. */
struct page_table {
    int *pages;
    int n;
};

struct page_pool pool_create(struct backend *backend, int limit);
void pool_free(struct page_pool *pool);

/* Reserves until `n` pages are free, or as near to that as the limit and the back end allow. */
void pool_grow(struct page_pool *pool, int n);

/* Makes the table `n` pages long, giving back its last ones or taking free ones, of which there must be enough. */
void pool_resize(struct page_pool *pool, struct page_table *table, int n);
