/* The prefix cache. It owns all of the device's KV pages and state snapshots, a radix tree of the prefixes that they
 * hold, and the lower tiers (host memory and disk). Sequences allocate their pages here, since allocating is what
 * evicts. See docs/cache.md.
 *
 * A running sequence has its own reference to each of its pages and pins no node. So any leaf can be evicted at any
 * time, and a sequence passes its whole prefix whenever it adds to the tree.
 *
 * Calls that take an `err` move state on the device, so no step may be in flight. They fail only if the device does. */
#pragma once

#include "engine/cache/snapshot_points.h"
#include "engine/cache/tree.h"
#include "engine/cache/writer.h"
#include "engine/memory_plan.h"

/* The scratch snapshot. No node owns it, and it is not read from one call to the next. It takes a state that is in
 * transit, or one that the cache has no place for. */
enum { SPARE_SNAPSHOT = 0 };

enum { CACHE_LEAST_GAIN = 32 }; /* a hit of no more tokens than this is computed, not loaded or waited for */

struct cache {
    struct backend *backend;
    struct footprint size;
    bool off;
    struct page_pool pool;
    int idle_pages;     /* beyond this many, the pool grows for running sequences alone */
    int *snapshot_refs; /* [n_snapshots] */
    int n_snapshots;
    struct tree tree;
    int *scratch;        /* a page table */
    struct tiers *tiers; /* `tiers` and `writer` are both NULL, or neither is */
    struct writer *writer;
    struct wait_notice before_waiting;
    char *blank_page; /* [size.page] of zeros, with the tiers */
    int64_t clock;    /* counts the requests that have started */
    int n_running;    /* kept by the caller */
};

/* The cache's view of a running sequence. */
struct cached_sequence {
    int slot;
    struct page_table *table;
    struct cache_key key;
};

struct cache *cache_create(struct backend *backend, const struct program *program, const struct memory_plan *plan,
                           const struct cache_options *options, struct error *err);

/* Accepts NULL. It first finishes what is being written to the lower tiers, if the device still `works`. */
void cache_free(struct cache *c, bool works);

bool cache_write_back(struct cache *c); /* see writer_step() */

/* ---- Allocation and eviction: eviction.c ---- */

bool cache_has_pages(struct cache *c, int n); /* whether sequences could get this many more */
void cache_grow_table(struct cache *c, struct page_table *table, int n); /* to `n` pages, which must be possible */

/* Copy-on-write: gives the table a private last page with the same KV. One more page must be available, unless no
 * other sequence uses this one. */
bool cache_own_last_page(struct cache *c, struct page_table *table, struct error *err);

/* Allocates a snapshot for a snapshot point, with one reference for the caller. Returns SPARE_SNAPSHOT if all cached
 * snapshots are worth more, or if the model has no recurrent state. */
int cache_take_snapshot(struct cache *c, bool major, int worth);
void cache_drop_snapshot(struct cache *c, int snapshot);

int cache_worth(const struct cache *c, const struct node *node); /* the tokens that the node saves, for eviction */
void cache_evict_subtree(struct cache *c, struct node *top);
void cache_evict_all(struct cache *c);
void cache_limit_nodes(struct cache *c);
bool cache_reclaim_write(struct cache *c, enum urgency urgency); /* returns whether a write job was reclaimed */
void cache_reclaim_writes(struct cache *c, enum urgency urgency);

/* ---- Adding: cache.c ---- */

/* As cache_take_snapshot(), but allocates nothing for a state that the tree already has. `gap` is the distance in
 * tokens from the previous snapshot point. */
int cache_snapshot_for(struct cache *c, struct cache_key key, struct planned_snapshot_point point, int gap);

/* Inserts the first `point.pos` tokens, whose KV has been computed. It takes over the reference to `snapshot`. */
struct node *cache_add(struct cache *c, struct cached_sequence s, struct planned_snapshot_point point, int snapshot);

/* Caches a sequence that ends after `n` tokens. It snapshots the final state, makes the sequence's major points the
 * only major nodes on its path, and queues them for the lower tiers, unless the table is no_store. */
bool cache_finish(struct cache *c, struct cached_sequence s, int n, const struct snapshot_points *snapshot_points,
                  struct error *err);

/* Takes back what a sequence of `n` tokens has added: the states after `hit`, and the KV after `matched`. */
void cache_retract(struct cache *c, struct cache_key key, int n, int hit, int matched);

/* The lower tiers store whole pages, so a prefix that ends inside one takes the rest of it along. A sequence that may
 * be stored therefore zeroes a tainted page before it computes a part of it. The first call says whether rows from
 * `pos` to `end` need that, and the second does it for the page of `end`. */
bool cache_needs_scrub(const struct cache *c, const struct page_table *table, int pos, int end);
bool cache_scrub(struct cache *c, const struct page_table *table, int end, struct error *err);

/* ---- Reusing: resume.c. `n` is the length of a prompt, whose last token is always computed ---- */

/* A prefix cache hit: the part of a prompt that is on the device. */
struct hit {
    struct match match;
    struct node *node; /* holds the token before `pos` */
    int pos;           /* where computing could start */
};

struct hit cache_find(struct cache *c, struct cache_key key, int n);

/* Returns how many pages the prompt needs besides those that running sequences already use. */
int cache_pages_needed(struct cache *c, int n, struct hit hit);

/* Loads a longer prefix of the prompt from the lower tiers into the tree, if they have one and it fits. The page
 * table is empty before and after. */
bool cache_fetch(struct cache *c, struct cached_sequence s, int n, enum tier *tier, struct error *err);

/* Restores the slot's state at the hit, and fills its empty page table for the whole prompt. */
bool cache_resume(struct cache *c, struct cached_sequence s, int n, struct hit hit, struct error *err);
