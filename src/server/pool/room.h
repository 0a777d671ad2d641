/* The pool's memory: what the loaded models hold of a device, and whether another fits beside them. */
#pragma once

#include "server/pool/pool.h"

enum verdict {
    ROOM_FREE,    /* `share` and `budget` are set */
    ROOM_SOON,    /* once the models that are being unloaded have gone */
    ROOM_TAKEN,   /* by idle models, of which `victim` was used least recently */
    ROOM_CROWDED, /* by models that may not be unloaded now; see `why` */
    ROOM_NONE,    /* even without those; see `why` */
};

struct room {
    enum verdict verdict;
    size_t share, budget;
    struct served *victim;
    struct error why;
};

/* Judges the claim of one of a model's instances. It changes nothing. */
struct room room_find(const struct pool *pool, const struct served *served, const struct claim *claim);
