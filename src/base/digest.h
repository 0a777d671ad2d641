/* A quick 128-bit hash (XXH3), for names and checksums. It stands up to accidents, not to attacks. */
#pragma once

#include "base/common.h"

struct digest {
    uint64_t low, high;
};

struct digest digest_of(const void *bytes, size_t n);
struct digest digest_after(struct digest before, const void *bytes, size_t n); /* of both, in order */

static inline bool digest_equal(struct digest a, struct digest b) {
    return a.low == b.low && a.high == b.high;
}

enum { DIGEST_DIGITS = 32 };

struct digest_text {
    char text[DIGEST_DIGITS + 1];
};

struct digest_text digest_text(struct digest d); /* in hexadecimal */
