/* Workloads are the patterns of spans that the checks run. Each one's definition says what it is meant to reach. */
#pragma once

#include "backend/check/driver.h"

extern const struct workload row_counts, few_rows, many_rows, page_borders, long_context, past_2048, chunk_sizes;
extern const struct workload deep_short_prompts;
extern const struct workload ragged, draft_counts, short_rounds, chained;

/* From snapshots.c. */
extern const struct workload moved, reopened, snapshot_points_in_spans, snapshot_points_in_long_span, kept, offloaded;

/* The same sequences in different ways: these must give the same bits. From replies.c. */
extern const struct workload one_by_one, batched, drafted, rechunked;
extern const struct workload long_one_by_one, long_drafted, deep_one_by_one, deep_batched;
extern const struct workload chunks_alone, chunks_merged;
extern const struct workload plain_decode, random_drafts;
extern const struct workload crowd_one_by_one, crowded, large_crowd_one_by_one, large_crowd;

extern const struct workload mixed_passes; /* from host_weights.c */

/* From draws.c. The last two need NARROW_TOKENS + 1000 tokens, and must draft the same ones. */
enum { NARROW_TOKENS = 2048 };
extern const struct workload many_draws, few_draws, like_draws, narrow_drafts, banned_drafts;

/* Whole texts, for encoders. The first two must give the same bits. From encoder.c. */
extern const struct workload texts_alone, texts_packed, long_texts;
extern const struct workload whole_images, large_image; /* for vision towers */

/* These two run a span in a batch of its own, with every row sampled. */
void prompt_step(struct driver *d, int sequence, int n_rows);
void verify_step(struct driver *d, int sequence, int n_draft, int n_accepted);

void verify_at_random(struct driver *d, int sequence, int max_draft); /* only adds the span */
