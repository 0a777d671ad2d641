/* Memory that the first of several processes fills and the others only read. It lives in a file from
 * platform_memory_file(), so it outlasts them all, and one that dies while filling it leaves the job to the next. */
#pragma once

#include "base/error.h"

/* Waits for any process that is filling it. Then either it is `filled`, and what this process writes stays its own; or
 * it is zeroed, and the others wait until shared_publish(). Release it with memory_unmap(). */
void *shared_map(int file, size_t bytes, bool *filled, struct error *err);

bool shared_publish(int file, void *memory, size_t bytes, struct error *err); /* it is read-only from here on */

size_t shared_bytes(int file); /* the memory that it holds */
