/* Adds to the prefix cache: inserts sequences into the radix tree, keeps their snapshots, and queues them for
 * write-back to host memory and disk. */
#include "engine/cache/cache.h"

#include <stdlib.h>

enum { MAX_JOBS = 32 }; /* queued writes; when the disk falls further behind, the least valuable are dropped */

struct cache *cache_create(struct backend *backend, const struct program *program, const struct memory_plan *plan,
                           const struct cache_options *options, struct error *err) {
    struct cache *c = allocate(1, sizeof *c);
    *c = (struct cache){.backend = backend,
                        .size = backend->calls->footprint(backend, program, &plan->limits),
                        .off = options->off,
                        .pool = pages_create(backend, plan->limits.pages),
                        .idle_pages = plan->idle_pages,
                        .snapshot_refs = allocate(plan->limits.snapshots, sizeof(int)),
                        .n_snapshots = plan->limits.snapshots,
                        .tree.pool = &c->pool,
                        .before_waiting = options->before_waiting,
                        .scratch = allocate(DIV_UP(plan->limits.context, PAGE_TOKENS), sizeof(int))};
    if (!tiers_wanted(backend, options)) return c;
    c->blank_page = allocate(1, c->size.page);
    c->tiers = tiers_open(backend, c->size, plan->limits.kv, options, err);
    c->writer = c->tiers ? writer_create(c->tiers, err) : NULL;
    if (c->writer) return c;
    cache_free(c, true);
    return NULL;
}

void cache_free(struct cache *c, bool works) {
    if (!c) return;
    cache_reclaim_writes(c, works ? WHEN_DONE : AT_ONCE);
    writer_free(c->writer);
    tiers_close(c->tiers);
    cache_evict_all(c);
    for (int i = 0; i < c->n_snapshots; i++) assert(!c->snapshot_refs[i]);
    pages_free(&c->pool);
    free(c->snapshot_refs);
    free(c->scratch);
    free(c->blank_page);
    free(c);
}

bool cache_write_back(struct cache *c) {
    return c->writer && writer_step(c->writer);
}

int cache_snapshot_for(struct cache *c, struct cache_key key, struct planned_snapshot_point point, int gap) {
    struct match m = tree_match(&c->tree, key, point.pos);
    if (m.n < point.pos || m.node->end > point.pos || !m.node->snapshot)
        return cache_take_snapshot(c, point.major, gap);
    m.node->used = c->clock;
    return SPARE_SNAPSHOT;
}

struct node *cache_add(struct cache *c, struct cached_sequence s, struct planned_snapshot_point point, int snapshot) {
    cache_limit_nodes(c);
    struct node *node = tree_insert(&c->tree, s.key, point.pos, s.table->pages);
    if (node->snapshot) cache_drop_snapshot(c, snapshot);
    else node->snapshot = snapshot;
    node->major |= point.major;
    node->used = c->clock;
    return node;
}

/* Queues a prefix for the lower tiers. A recurrent state is large, so the prefix is stored only if the KV that it
 * saves is at least a sixteenth of the state's size. */
static void store(struct cache *c, struct cached_sequence s, int n, int snapshot, int worth) {
    if (!c->writer || n <= CACHE_LEAST_GAIN || 16 * c->size.page * worth < c->size.snapshot * PAGE_TOKENS) return;
    if (writer_count(c->writer) == MAX_JOBS) cache_reclaim_write(c, AT_ONCE);
    int n_pages = DIV_UP(n, PAGE_TOKENS);
    struct write_job *job = allocate(1, sizeof *job);
    struct image_keys images = image_keys_copy(image_keys_within(s.key.images, 0, n));
    *job =
        (struct write_job){copy_ints(s.key.tokens, n), n, images, copy_ints(s.table->pages, n_pages), snapshot, worth};
    pages_ref(&c->pool, job->pages, n_pages, BY_WRITER);
    if (snapshot) c->snapshot_refs[snapshot]++;
    writer_add(c->writer, job);
}

/* Clears `major` on a node that the conversation has moved past, and on its leaves off the path: those are replies
 * that ended there and were then rewritten. */
static void demote(struct node *node, const struct node *on_path) {
    node->major = false;
    for (struct node *child = LIST_FIRST(&node->children); child; child = LIST_NEXT(child, sibling))
        if (child != on_path && LIST_EMPTY(&child->children)) child->major = false;
}

static void update_path(struct cache *c, struct cached_sequence s, struct node *tip,
                        const struct snapshot_points *snapshot_points) {
    for (struct node *child = tip, *node = tip->parent; node->parent; child = node, node = node->parent) {
        if (node->end % PAGE_TOKENS) tree_replace_last_page(&c->tree, node, s.table->pages[node->end / PAGE_TOKENS]);
        if (!snapshot_points_has_major(snapshot_points, node->end)) {
            demote(node, child);
            continue;
        }
        node->major = true;
        node->used = c->clock;
    }
}

/* Queues the sequence's end and its snapshot points for the lower tiers. A partly filled last page that is tainted,
 * as a copy of a no_store request's page is, stays on the device. */
static void store_snapshot_points(struct cache *c, struct cached_sequence s, const struct node *tip,
                                  const struct snapshot_points *snapshot_points) {
    const struct node *node = tip;
    int in_last_page = tip->end % PAGE_TOKENS;
    int end = tip->end - (in_last_page && c->pool.tainted[s.table->pages[tip->end / PAGE_TOKENS]] ? in_last_page : 0);
    store(c, s, end, end == tip->end ? tip->snapshot : 0, end);
    for (int i = snapshot_points->n - 1; i >= 0; i--) {
        struct planned_snapshot_point point = snapshot_points->at[i];
        if (point.pos >= tip->end || point.pos > end) continue;
        while (node->start >= point.pos) node = node->parent;
        int snapshot = node->end == point.pos ? node->snapshot : 0;
        if (point.major) store(c, s, point.pos, snapshot, point.pos);
        else if (snapshot) store(c, s, point.pos, snapshot, cache_worth(c, node));
    }
}

bool cache_finish(struct cache *c, struct cached_sequence s, int n, const struct snapshot_points *snapshot_points,
                  struct error *err) {
    if (c->off) return true;
    struct planned_snapshot_point end = {n, true};
    int snapshot = cache_snapshot_for(c, s.key, end, n);
    if (snapshot && !c->backend->calls->snapshot_take(c->backend, s.slot, n, snapshot, err)) {
        cache_drop_snapshot(c, snapshot);
        return false;
    }
    struct node *tip = cache_add(c, s, end, snapshot);
    update_path(c, s, tip, snapshot_points);
    cache_reclaim_writes(c, IF_DONE);
    if (!s.table->no_store) store_snapshot_points(c, s, tip, snapshot_points);
    return true;
}

void cache_retract(struct cache *c, struct cache_key key, int n, int hit, int matched) {
    struct match m = tree_match(&c->tree, key, n);
    for (struct node *node = m.node, *parent; node->end > hit; node = parent) {
        parent = node->parent;
        if (node->start >= matched) {
            cache_evict_subtree(c, node);
        } else if (node->end <= m.n) {
            cache_drop_snapshot(c, node->snapshot);
            node->snapshot = 0;
        }
    }
}

bool cache_needs_scrub(const struct cache *c, const struct page_table *table, int pos, int end) {
    int in_page = end % PAGE_TOKENS;
    return c->tiers && !table->no_store && in_page && pos <= end - in_page &&
           c->pool.tainted[table->pages[end / PAGE_TOKENS]];
}

bool cache_scrub(struct cache *c, const struct page_table *table, int end, struct error *err) {
    int page = table->pages[end / PAGE_TOKENS];
    c->pool.tainted[page] = false;
    return c->backend->calls->page_load(c->backend, page, c->blank_page, err);
}
