/* Workloads for batch invariance: the same sequences, in other spans and batches, must give the same bits. */
#include "backend/check/workloads.h"

enum { MAX_VERIFY = 1 + BACKEND_MAX_DRAFT };

/* Sequences that take a prompt in chunks of CHUNK, and then generate REPLY rows. */
enum { CHUNK = 150, REPLY = 24 };

struct prompts {
    int n;
    int lengths[10];
};

static const struct prompts short_prompts = {10, {1, 5, 61, 120, 250, 2, 3, 9, 17, 1}};
static const struct prompts long_prompts = {3, {2040, 7, 500}};
static const struct prompts few_prompts = {3, {55, 1, 18}};

/* Adds the sequence's next span, if it has one. */
static bool advance(struct driver *d, int sequence, int prompt, int max_draft) {
    int pos = drive_position(d, sequence), chunk = MIN(CHUNK, prompt - pos);
    if (pos >= prompt + REPLY) return false;
    if (pos < prompt) drive_prompt(d, sequence, chunk, pos + chunk == prompt);
    else verify_at_random(d, sequence, max_draft);
    return true;
}

static void run_apart(struct driver *d, const struct prompts *prompts) {
    for (int i = 0; i < prompts->n; i++)
        while (advance(d, i, prompts->lengths[i], 0)) drive_step(d);
}

static void run_together(struct driver *d, const struct prompts *prompts, bool drafts) {
    for (int step = 0, running = 1; running; step++) {
        int max_draft = !drafts ? 0 : step % 4 == 2 ? BACKEND_MAX_DRAFT : 3;
        running = 0;
        for (int i = 0; i < prompts->n; i++) running += advance(d, i, prompts->lengths[i], max_draft);
        drive_step(d);
    }
}

static void run_one_by_one(struct driver *d) {
    run_apart(d, &short_prompts);
}

static void run_batched(struct driver *d) {
    run_together(d, &short_prompts, false);
}

static void run_drafted(struct driver *d) {
    run_together(d, &short_prompts, true);
}

/* Runs prompt and reply alike as prefill chunks of random sizes. */
static void run_rechunked(struct driver *d) {
    for (int i = 0; i < short_prompts.n; i++)
        while (drive_position(d, i) < short_prompts.lengths[i] + REPLY) prompt_step(d, i, 1 + drive_random(d, 32));
}

static void run_long_one_by_one(struct driver *d) {
    run_apart(d, &long_prompts);
}

static void run_long_drafted(struct driver *d) {
    run_together(d, &long_prompts, true);
}

/* CUDA picks another attention kernel for so many sequences than for one. The first is so deep that a split of its KV
 * has two pages. */
enum { DEEP_BATCH = 20, DEEP_PROMPT = 4200, DEEP_REPLY = 2 };

static void run_deep(struct driver *d, bool together) {
    while (drive_position(d, 0) < DEEP_PROMPT) drive_prompt(d, 0, CHUNK, 0), drive_step(d);
    for (int i = 1; i < DEEP_BATCH; i++) drive_prompt(d, i, 7 * i, 0), drive_step(d);
    for (int i = 0; i < DEEP_REPLY * DEEP_BATCH; i++) {
        drive_verify(d, i % DEEP_BATCH, 0, 0);
        if (!together || i % DEEP_BATCH == DEEP_BATCH - 1) drive_step(d);
    }
}

static void run_deep_one_by_one(struct driver *d) {
    run_deep(d, false);
}

static void run_deep_batched(struct driver *d) {
    run_deep(d, true);
}

#define DEEP_REPLIES(run)                                                                                              \
    {                                                                                                                  \
        run, DEEP_BATCH,                                                                                               \
            {.slots = DEEP_BATCH, .context = DEEP_PROMPT + DEEP_REPLY + 1, .rows = CHUNK, .out_rows = DEEP_BATCH}, 0   \
    }

const struct workload deep_one_by_one = DEEP_REPLIES(run_deep_one_by_one),
                      deep_batched = DEEP_REPLIES(run_deep_batched);

/* Each prompt has two turns, so the second starts at an odd position, and is cut at multiples of GRAIN or not at all.
 */
enum { GRAIN = 1024, FIRST_TURN = 37, CUT_ROWS = 4400 };
static const struct prompts cut_prompts = {4, {3 * GRAIN + 70, 60, GRAIN + 100, 41}};

static void run_cut(struct driver *d, bool merged) {
    for (int i = 0; i < cut_prompts.n; i++) prompt_step(d, i, FIRST_TURN);
    for (int i = 0; i < cut_prompts.n; i++) {
        for (int pos = FIRST_TURN, length = cut_prompts.lengths[i], end; pos < length; pos = end) {
            end = merged ? length : MIN(pos - pos % GRAIN + GRAIN, length);
            drive_prompt(d, i, end - pos, end == length ? 4 : 0);
            if (!merged) drive_step(d);
        }
    }
    drive_step(d);
    for (int i = 0; i < cut_prompts.n; i++) verify_step(d, i, 3, 3);
}

static void run_chunks_alone(struct driver *d) {
    run_cut(d, false);
}

static void run_chunks_merged(struct driver *d) {
    run_cut(d, true);
}

const struct workload chunks_alone = {run_chunks_alone, 4, {4, 4 * GRAIN, 0, GRAIN, FIRST_TURN, 3}, 0},
                      chunks_merged = {run_chunks_merged, 4, {4, 4 * GRAIN, 0, CUT_ROWS, FIRST_TURN, 3}, 0};

static void run_plain_decode(struct driver *d) {
    run_apart(d, &few_prompts);
}

static void run_random_drafts(struct driver *d) {
    for (int running = 1; running;) {
        running = 0;
        for (int i = 0; i < few_prompts.n; i++) running += advance(d, i, few_prompts.lengths[i], 5);
        drive_step(d);
        drive_move(d, drive_random(d, few_prompts.n));
    }
}

#define REPLIES(run, n, longest)                                                                                       \
    { run, n, {(n) + 1, (longest) + REPLY + MAX_VERIFY, 0, (n)*CHUNK, (n)*MAX_VERIFY, BACKEND_MAX_DRAFT, 2}, 0 }

const struct workload one_by_one = REPLIES(run_one_by_one, 10, 250), batched = REPLIES(run_batched, 10, 250),
                      drafted = REPLIES(run_drafted, 10, 250), rechunked = REPLIES(run_rechunked, 10, 250),
                      long_one_by_one = REPLIES(run_long_one_by_one, 3, 2040),
                      long_drafted = REPLIES(run_long_drafted, 3, 2040),
                      plain_decode = REPLIES(run_plain_decode, 3, 55),
                      random_drafts = REPLIES(run_random_drafts, 3, 55);

/* As many sequences as the two largest decode passes have rows, with three rows each. */
enum { CROWD = 64, LARGE_CROWD = 128, CROWD_REPLY = 3 };

static void crowd_apart(struct driver *d, int n) {
    for (int i = 0; i < n * CROWD_REPLY; i++) verify_step(d, i / CROWD_REPLY, 0, 0);
}

/* Runs sequences [first, end) in one batch, and accepts all their drafts. */
static void crowd_step(struct driver *d, int first, int end, int n_draft) {
    for (int sequence = first; sequence < end; sequence++) drive_verify(d, sequence, n_draft, n_draft);
    drive_step(d);
}

static void run_crowd_one_by_one(struct driver *d) {
    crowd_apart(d, CROWD);
}

static void run_large_crowd_one_by_one(struct driver *d) {
    crowd_apart(d, LARGE_CROWD);
}

/* Runs batches of 64, 33, 62, 17 and 16 rows. */
static void run_crowded(struct driver *d) {
    crowd_step(d, 0, CROWD, 0);
    crowd_step(d, 0, 33, 0);
    crowd_step(d, 33, CROWD, 1);
    crowd_step(d, 0, 17, 0);
    crowd_step(d, 17, 33, 0);
}

/* Runs batches of 128, 65, 126 and 65 rows. */
static void run_large_crowd(struct driver *d) {
    crowd_step(d, 0, LARGE_CROWD, 0);
    crowd_step(d, 0, 65, 0);
    crowd_step(d, 65, LARGE_CROWD, 1);
    crowd_step(d, 0, 65, 0);
}

/* The limit on drafts is above what these spans have, as in a server, so CUDA takes its graphs for short spans. */
#define CROWD_REPLIES(run, n)                                                                                          \
    { run, n, {.slots = (n), .context = CROWD_REPLY + 1, .rows = (n), .out_rows = (n), .draft = 7}, 0 }

const struct workload crowd_one_by_one = CROWD_REPLIES(run_crowd_one_by_one, CROWD),
                      crowded = CROWD_REPLIES(run_crowded, CROWD),
                      large_crowd_one_by_one = CROWD_REPLIES(run_large_crowd_one_by_one, LARGE_CROWD),
                      large_crowd = CROWD_REPLIES(run_large_crowd, LARGE_CROWD);
