/* The paged KV cache on MLX: one pool of pages, which all sequences share and all attention reads.
 *
 * The pool is a few arrays for each layer, called planes, with a row for each position. They are updated in place, and
 * grow as pages are reserved. A page has the same place in every plane. That is at first its own number, but line_up()
 * may move it.
 *
 * The paged attention kernel reads the planes directly. MLX's attention needs a sequence's KV as one array: read()
 * gives a view if its pages are consecutive and hold floats, and otherwise a temporary copy of that one layer. */
#pragma once

#include "backend/mlx/arrays.h"

/* A layer's planes, each [positions, heads, 1, width] with these heads and widths. It may lack the last two. */
enum PlaneKind {
    PLANE_KV,     /* [2 * kv_heads, head_dim]: the keys and then the values, as floats or as 8-bit codes */
    PLANE_SCALES, /* [2 * kv_heads, groups], for those codes */
    PLANE_INDEX,  /* [1, dim]: an indexer's keys */
};

/* Some positions of one sequence in one layer, each [1, heads, positions, dim]. */
struct KvArrays {
    array keys, values;
    std::optional<array> index_keys;
    int first; /* the position that they start at */
};

class Kv {
  public:
    using Layers = std::vector<const attention_op *>;

    Kv(const Layers &layers, const ComputeMode &mode, const limits &bounds);

    /* These three give sizes, for which no page needs to be reserved. */
    size_t page_bytes() const;
    size_t growth_bytes() const;                  /* the most that reserve() takes for a moment, beyond the pages */
    size_t copy_budget() const { return budget; } /* for all the copies of read() that are alive at once */

    void reserve(int n);
    void save(int page, void *out);
    void load(int page, const void *in);
    void copy(int from, int to);

    /* Call it before building a batch's graph. `queued` tells whether the batch before may still be running. */
    void prepare(Spans spans, bool queued);

    /* Makes the span's pages consecutive, by swapping them with those that are in the way. */
    void line_up(const span &s);
    bool is_lined_up(const span &s) const;

    /* Returns where the spans' rows go in every plane. */
    array positions_of(Spans spans) const;

    /* Writes rows there, each [rows, heads, 1, dim]. */
    void append(int layer, const array &positions, const array &keys, const array &values,
                const std::optional<array> &index_keys);

    /* Returns a sequence's KV from the page of position `first` to the end of the span. */
    KvArrays read(int layer, const span &s, int first) const;

    /* Counts the copy that such a read() would make. Returns false if it does not fit beside the earlier ones. The
     * caller must then wait for all that reads those. */
    bool admit_copy(int layer, const span &s, int first);

    int place_of(int page) const { return places[page]; }
    const array &plane(int layer, PlaneKind kind) const { return planes.at({layer, kind}); }
    Arrays all_planes() const;

  private:
    /* How far into a page the rows of a batch have read. */
    struct LastRead {
        uint64_t batch;
        int positions;
    };

    const Layers layers;
    const ComputeMode mode;
    const limits bounds;
    std::map<std::pair<int, PlaneKind>, array> planes; /* a saved page has its rows of each, in this order */
    std::vector<int> places, occupants;                /* the place of each page, and the page in each place */
    std::vector<LastRead> last_reads;                  /* by page */
    uint64_t batches = 0;
    size_t budget, copied = 0, copied_before = 0; /* the bytes of live copies: at most, this batch's and the last's */

    size_t copy_bytes(int layer, int pages, bool gathers) const;
    void write(int layer, PlaneKind kind, const array &positions, const array &rows);
    bool are_consecutive(std::span<const int> pages) const;
    array gathered(int layer, PlaneKind kind, std::span<const int> pages) const;
    void move(const std::vector<int> &from, const std::vector<int> &to);
};
