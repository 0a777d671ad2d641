/* Numbers of bytes, as people read them. */
#pragma once

#include "base/common.h"

struct size_text {
    char text[24];
};

struct size_text size_text(int64_t bytes); /* "861 B", "269.1 MB": in powers of 1000, as the hub shows them */
