/* The memory plan: the context, KV type, slots and cache that fit beside a program's weights. It allocates nothing.
 *
 * An engine's plan is made in three steps. The first two depend only on the program, the device, its budget and what
 * the user has set, so every command finds the same context.
 *
 *     1. The KV type: 8 bits only if 16 would not hold the wanted context.
 *     2. The context: what fits beside the fewest slots, snapshots, drafts and chunk rows. A vision tower's memory is
 *        set aside first, if the wanted context still fits. A card that is short of it offloads to the host,
 *        and then keeps weights there too.
 *     3. Those get their defaults, which are halved until that context fits, and then raised as far as it still
 *        does. The rest goes to those weights, and then to KV pages.
 *
 * Several cards have one budget and one plan; see split_plan.h. */
#pragma once

#include "engine/engine.h"

struct memory_plan {
    int chunk_rows;       /* prompts are cut at multiples of this */
    int prefill_rows;     /* the most of all prompts in one step: chunk_rows, or more if chunks may follow load */
    struct limits limits; /* its rows size the scratch: those, a decode row for each other slot, and drafts */
    int idle_pages;       /* the most that the pool grows to for the cache's sake */
    enum encoder_room encoder_room;
};

/* If the program does not fit, `plan` is the smallest that was tried. */
bool plan_engine(struct backend *backend, const struct program *program, const struct engine_options *options,
                 struct memory_plan *plan, struct error *err);

/* Budgets, in bytes, that an engine needs, whatever is free. The last two include the weights. */
struct memory_needs {
    size_t weights;
    size_t least;   /* to run at all, which on a card that can keep weights on the host is less than those */
    size_t context; /* for plan_engine() to give the context that was asked about, in 16 bits unless 8 were chosen */
    size_t most;    /* for that context in every slot */
};

struct memory_needs plan_needs(struct backend *backend, const struct program *program,
                               const struct engine_options *options, int context);

/* Returns the bytes that the weights of another build of the model may take, if it is to have this context. */
size_t plan_room_for_weights(struct backend *backend, const struct program *program,
                             const struct engine_options *options, int context);

/* For running a program without an engine. `limits` comes with all but its pages set, and this gives it those of its
 * context. It fails if they do not fit in what is free. */
bool plan_memory(struct backend *backend, const struct program *program, struct limits *limits, struct error *err);

/* Returns the bytes that a compiled program takes once all its pages are in use. */
size_t plan_bytes(struct backend *backend, const struct program *program, struct limits limits);

/* Returns what the device's driver takes on top of that. Most of it is gone before free memory is read, and the
 * budget's margin covers the rest. */
size_t plan_driver_bytes(const struct backend *backend, struct footprint size);

size_t plan_budget(size_t free_bytes, size_t memory); /* what may be used; `memory` is as in struct engine_options */

/* Returns an `earlier` reading of the free memory if the budget's margin covers the difference, and otherwise `now`.
 * So a context that has been announced does not change with every page that another program takes. */
size_t plan_steady_free(size_t now, size_t earlier);

/* Sets the error for a model that needs more memory than is `there`. `as` describes that memory: "free" or
 * "allowed". */
void plan_refuse(const char *device, size_t needed, size_t there, const char *as, struct error *err);
