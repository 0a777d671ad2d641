/* Allocation and eviction in the prefix cache, by cost-weighted LRU. The victim is the node that has been idle
 * longest per token that it saves. So a long conversation survives many short requests, and yet nothing stays for
 * ever. */
#include <stdlib.h>

#include "engine/cache/cache.h"

enum { MAX_NODES = 4096 }; /* choosing a victim scans all nodes */

/* A major node is worth its whole prefix. Any other is worth only the tokens from where a prompt would resume
 * without it. */
int cache_worth(const struct cache *c, const struct node *node) {
    if (node->major) return node->end;
    const struct node *before = node->parent;
    while (c->size.snapshot && before->parent && !before->snapshot) before = before->parent;
    return node->end - before->end;
}

/* Returns the eviction score: age per token saved. The latest request's major nodes score almost zero, so that even
 * a short conversation keeps its end. */
static double staleness(int64_t age, bool major, int worth) {
    return ((double)age + (major ? 0x1p-20 : 1)) / worth;
}

static double staleness_of(const struct cache *c, const struct node *node) {
    return staleness(c->clock - node->used, node->major, cache_worth(c, node));
}

void cache_drop_snapshot(struct cache *c, int snapshot) {
    if (snapshot != SPARE_SNAPSHOT) c->snapshot_refs[snapshot]--;
}

bool cache_reclaim_write(struct cache *c, enum urgency urgency) {
    struct write_job *job = c->writer ? writer_give_back(c->writer, urgency) : NULL;
    if (!job) return false;
    pages_unref(&c->pool, job->pages, DIV_UP(job->n, PAGE_TOKENS), BY_WRITER);
    cache_drop_snapshot(c, job->snapshot);
    free(job->tokens);
    image_keys_free(job->images);
    free(job->pages);
    free(job);
    return true;
}

void cache_reclaim_writes(struct cache *c, enum urgency urgency) {
    while (cache_reclaim_write(c, urgency)) continue;
}

/* Gets pages and a snapshot back from the writer. It waits for the disk only if at most one request is running, and
 * otherwise drops the write. */
static bool reclaim_from_writer(struct cache *c) {
    bool waits = c->n_running <= 1 && c->backend->saves_concurrently;
    if (waits && c->before_waiting.call) c->before_waiting.call(c->before_waiting.context);
    return cache_reclaim_write(c, waits ? WHEN_DONE : AT_ONCE);
}

static void evict(struct cache *c, struct node *leaf) {
    cache_drop_snapshot(c, leaf->snapshot);
    tree_remove_leaf(&c->tree, leaf);
}

void cache_evict_subtree(struct cache *c, struct node *top) {
    struct node *node = top;
    while (!LIST_EMPTY(&top->children)) {
        while (!LIST_EMPTY(&node->children)) node = LIST_FIRST(&node->children);
        struct node *leaf = node;
        node = leaf->parent;
        evict(c, leaf);
    }
    evict(c, top);
}

void cache_evict_all(struct cache *c) {
    while (!LIST_EMPTY(&c->tree.root.children)) cache_evict_subtree(c, LIST_FIRST(&c->tree.root.children));
}

/* Returns the leaf to evict. A leaf whose last page a running sequence uses would free nothing, so it comes last. */
static struct node *stalest_leaf(const struct cache *c) {
    struct node *stalest = NULL;
    double most = -1;
    for (struct node *node = LIST_FIRST(&c->tree.nodes); node; node = LIST_NEXT(node, link)) {
        if (!LIST_EMPTY(&node->children)) continue;
        double score = c->pool.refs[node_last_page(node)][BY_SEQUENCE] ? 0 : staleness_of(c, node);
        if (score <= most) continue;
        stalest = node;
        most = score;
    }
    return stalest;
}

void cache_limit_nodes(struct cache *c) {
    while (c->tree.n_nodes > MAX_NODES) evict(c, stalest_leaf(c));
}

/* Takes one step towards a free page: reclaims a finished write, evicts a leaf, or reclaims a pending write. */
static void free_some_pages(struct cache *c) {
    if (cache_reclaim_write(c, IF_DONE)) return;
    struct node *leaf = stalest_leaf(c);
    if (leaf && !c->pool.refs[node_last_page(leaf)][BY_WRITER]) evict(c, leaf);
    else if (!reclaim_from_writer(c)) assert(!"every page is held by a sequence");
}

bool cache_has_pages(struct cache *c, int n) {
    int all = c->pool.n_owned[BY_SEQUENCE] + n;
    pages_grow(&c->pool, all, MAX(all, c->idle_pages));
    return c->pool.reserved >= all;
}

/* Reserves new memory for `n` free pages, so that the cache evicts only when the pool cannot grow. */
static void grow_pool_for(struct cache *c, int n) {
    pages_grow(&c->pool, c->pool.reserved - c->pool.n_free + n, c->idle_pages);
}

void cache_grow_table(struct cache *c, struct page_table *table, int n) {
    grow_pool_for(c, n - table->n);
    while (c->pool.n_free < n - table->n) free_some_pages(c);
    while (table->n < n) {
        int page = table->pages[table->n++] = pages_take(&c->pool);
        c->pool.tainted[page] |= table->no_store;
    }
}

bool cache_own_last_page(struct cache *c, struct page_table *table, struct error *err) {
    int *last = &table->pages[table->n - 1], shared = *last;
    grow_pool_for(c, 1);
    while (!c->pool.n_free && pages_refcount(&c->pool, shared) > 1) free_some_pages(c);
    if (pages_refcount(&c->pool, shared) > 1) *last = pages_take(&c->pool);
    c->pool.tainted[*last] = c->pool.tainted[shared] || table->no_store;
    if (*last == shared) return true;
    pages_unref(&c->pool, &shared, 1, BY_SEQUENCE);
    return c->backend->calls->page_copy(c->backend, shared, *last, err);
}

/* Returns the lowest unused snapshot, since memory that has never been touched may cost nothing. */
static int free_snapshot(const struct cache *c) {
    for (int i = SPARE_SNAPSHOT + 1; i < c->n_snapshots; i++)
        if (!c->snapshot_refs[i]) return i;
    return SPARE_SNAPSHOT;
}

static struct node *stalest_snapshot(const struct cache *c, double above) {
    struct node *stalest = NULL;
    for (struct node *node = LIST_FIRST(&c->tree.nodes); node; node = LIST_NEXT(node, link)) {
        double score = node->snapshot ? staleness_of(c, node) : 0;
        if (score <= above) continue;
        stalest = node;
        above = score;
    }
    return stalest;
}

/* A node whose snapshot is evicted keeps its pages, since the lower tiers may still have its state. */
int cache_take_snapshot(struct cache *c, bool major, int worth) {
    if (!c->size.snapshot) return SPARE_SNAPSHOT;
    cache_reclaim_writes(c, IF_DONE);
    int snapshot;
    while ((snapshot = free_snapshot(c)) == SPARE_SNAPSHOT) {
        struct node *victim = stalest_snapshot(c, major ? 0 : staleness(0, false, worth));
        if (victim && c->snapshot_refs[victim->snapshot] == 1) {
            cache_drop_snapshot(c, victim->snapshot);
            victim->snapshot = 0;
        } else if (!major || !reclaim_from_writer(c)) {
            return SPARE_SNAPSHOT;
        }
    }
    c->snapshot_refs[snapshot] = 1;
    return snapshot;
}
