/* A hash table from text to a number, on json-c's. Start from {0}. */
#pragma once

#include "base/json.h"

struct index {
    json *table;
};

/* The number under `key`, or -1. */
static inline int index_find(const struct index *index, const char *key) {
    json *found = json_get(index->table, key);
    return found ? json_object_get_int(found) : -1;
}

/* The same, but a key that is new gets `number`. */
static inline int index_claim(struct index *index, const char *key, int number) {
    int found = index_find(index, key);
    if (found >= 0) return found;
    if (!index->table) index->table = json_object_new_object();
    json_object_object_add(index->table, key, json_object_new_int(number));
    return number;
}

static inline void index_free(struct index *index) {
    json_object_put(index->table);
}
