/* A failure is one line for a person: it names the file, tensor, key or flag, and the remedy where there is one.
 * A function that can fail takes a `struct error *` last, and returns false or NULL after filling it. */
#pragma once

#include "base/common.h"

struct error {
    char text[1024];
};

/* Control characters, which names from files may hold, become spaces. */
void error_set(struct error *err, const char *pattern, ...) PRINTF_LIKE(2, 3);

/* Puts "CONTEXT: " before the text already there. */
void error_prefix(struct error *err, const char *pattern, ...) PRINTF_LIKE(2, 3);

/* For `return fail(err, ...)`. Macros, so that the compiler and the analyzer see the false. */
#define fail(err, ...) (error_set(err, __VA_ARGS__), false)
#define fail_in(err, ...) (error_prefix(err, __VA_ARGS__), false)
