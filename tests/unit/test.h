/* cmocka, with the headers that it expects before it, and the assertions that the tests share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>
#undef fail /* the name is base/error.h's */
#undef fail_msg
#define fail_msg(...) (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__), __builtin_trap())

#include "base/error.h"

/* `call` is true or a pointer on success, and is given `&err`, which this declares. */
#define assert_ok(call)                                                                                                \
    do {                                                                                                               \
        struct error err = {0};                                                                                        \
        if (!(call)) fail_msg("%s failed: %s", #call, err.text);                                                       \
    } while (0)

#define assert_fails(call, words)                                                                                      \
    do {                                                                                                               \
        struct error err = {0};                                                                                        \
        if (call) fail_msg("%s should have failed with \"%s\"", #call, words);                                         \
        if (!strstr(err.text, words)) fail_msg("\"%s\" should mention \"%s\"", err.text, words);                       \
    } while (0)
