/* The patterns of spans that the checks run. workloads.c says what each is after. */
#pragma once

#include "backend/check/driver.h"

extern const struct workload row_counts, page_borders, long_context, chunk_sizes, ragged, every_draft, chained, moved;

/* The same sequences in different ways: these must give the same bits. */
extern const struct workload one_by_one, batched, drafted, rechunked;
extern const struct workload long_one_by_one, long_drafted;

extern const struct workload many_draws, few_draws;
