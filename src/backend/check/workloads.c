#include "backend/check/workloads.h"

enum { MAX_VERIFY = 1 + BACKEND_MAX_DRAFT };

static void prompt_step(struct driver *d, int sequence, int n_rows) {
    drive_prompt(d, sequence, n_rows, n_rows);
    drive_step(d);
}

static void verify_step(struct driver *d, int sequence, int n_draft, int n_accepted) {
    drive_verify(d, sequence, n_draft, n_accepted);
    drive_step(d);
}

static void verify_at_random(struct driver *d, int sequence, int max_draft) {
    int n_draft = drive_random(d, max_draft + 1);
    drive_verify(d, sequence, n_draft, drive_random(d, n_draft + 1));
}

/* For products: counts of rows on either side of the sizes of tiles. */
static void run_row_counts(struct driver *d) {
    static const int generated[] = {1, 3, 8, 9, 17, 32, 40}, chunks[] = {2, 5, 37, 131};
    for (int i = 0; i < COUNT(generated); i++) {
        for (int sequence = 0; sequence < generated[i]; sequence++) drive_verify(d, sequence, 0, 0);
        drive_step(d);
    }
    for (int i = 0; i < COUNT(chunks); i++) prompt_step(d, i, chunks[i]);
}

const struct workload row_counts = {run_row_counts, 40, {.slots = 40, .context = 140, .rows = 131, .out_rows = 131}, 0};

/* For attention. Sequence 0 crosses borders in chunks and leaves its pages dirty. In them 1 decodes over a border
 * while 2 drafts over it, falls back behind it and crosses again. */
static void run_page_borders(struct driver *d) {
    static const int chunks[] = {3, 61, 70};
    for (int i = 0; i < COUNT(chunks); i++) prompt_step(d, 0, chunks[i]);
    verify_step(d, 0, 0, 0);
    drive_end(d, 0);
    verify_step(d, 1, 0, 0);
    drive_prompt(d, 1, 61, 61);
    drive_prompt(d, 2, 59, 1);
    drive_step(d);
    static const int drafts[][2] = {{7, 1}, {4, 4}, {BACKEND_MAX_DRAFT, 9}, {2, 2}};
    for (int i = 0; i < COUNT(drafts); i++) {
        drive_verify(d, 1, 0, 0);
        drive_verify(d, 2, drafts[i][0], drafts[i][1]);
        drive_step(d);
    }
}

const struct workload page_borders = {
    run_page_borders, 3, {.slots = 2, .context = 135, .rows = 120, .out_rows = 70, .draft = BACKEND_MAX_DRAFT}, 0};

/* Generates at several depths, so that a context is split in several ways. */
static void run_long_context(struct driver *d) {
    while (drive_position(d, 0) < 4200) {
        prompt_step(d, 0, 499);
        verify_step(d, 0, 0, 0);
        verify_step(d, 0, BACKEND_MAX_DRAFT, 25);
    }
}

const struct workload long_context = {
    run_long_context, 1, {.slots = 1, .context = 4224, .rows = 499, .out_rows = 499, .draft = BACKEND_MAX_DRAFT}, 0};

/* For deltanet: chunks shorter than the convolution and around a block of 64, then the slot again from position 0. */
static void run_chunk_sizes(struct driver *d) {
    static const int chunks[] = {1, 2, 3, 63, 64, 65, 2, 197};
    for (int i = 0; i < COUNT(chunks); i++) {
        prompt_step(d, 0, chunks[i]);
        if (i % 2) verify_step(d, 0, 0, 0);
    }
    verify_step(d, 0, 3, 1);
    drive_end(d, 0);
    prompt_step(d, 1, 2);
    verify_step(d, 1, 3, 2);
    prompt_step(d, 1, 5);
    drive_end(d, 1);
    for (int i = 0; i < 5; i++) verify_step(d, 2, 0, 0);
}

const struct workload chunk_sizes = {
    run_chunk_sizes, 3, {.slots = 1, .context = 408, .rows = 197, .out_rows = 197, .draft = 3}, 0};

/* Every kind of span after every other, in any order in the batch, with sequences that end and pass their slots on. */
static void run_ragged(struct driver *d) {
    int running[] = {0, 1, 2, 3, 4}, next = COUNT(running);
    for (int i = 0; i < COUNT(running); i++) drive_prompt(d, i, 1 + 4 * i, 0);
    drive_step(d); /* one batch samples nothing */
    for (int step = 1; step <= 20; step++) {
        for (int i = 0; i < COUNT(running); i++) {
            int sequence = running[(i + step) % COUNT(running)], n_rows = 1 + drive_random(d, 19);
            switch (drive_random(d, 7)) {
            case 0: drive_prompt(d, sequence, n_rows, 0); break;
            case 1: drive_prompt(d, sequence, n_rows, 1); break;
            case 2: drive_prompt(d, sequence, n_rows, n_rows); break;
            case 3: drive_verify(d, sequence, 0, 0); break;
            case 4: break;
            default: verify_at_random(d, sequence, 7);
            }
        }
        drive_step(d);
        if (step % 7) continue;
        drive_end(d, running[step / 7]);
        running[step / 7] = next++;
    }
}

const struct workload ragged = {run_ragged, 7, {.slots = 5, .context = 400, .rows = 95, .out_rows = 95, .draft = 7}, 0};

/* Every number of drafts, with none, all and some of them accepted. */
static void run_every_draft(struct driver *d) {
    for (int n_draft = BACKEND_MAX_DRAFT; n_draft >= 0; n_draft--) {
        drive_verify(d, 0, n_draft, drive_random(d, n_draft + 1));
        if (n_draft % 5 == 1) drive_verify(d, 1, n_draft, n_draft % 2 ? n_draft : 0);
        drive_step(d);
    }
    verify_step(d, 1, 0, 0);
}

const struct workload every_draft = {
    run_every_draft, 2, {.slots = 2, .context = 530, .rows = 64, .out_rows = 64, .draft = BACKEND_MAX_DRAFT}, 0};

/* The queue stays full while sequences go on from tokens that the host has not seen: after a prompt, a decode, a
 * verify, and a step that they sat out. */
static void run_chained(struct driver *d) {
    for (int sequence = 0; sequence < 3; sequence++) drive_sampling(d, sequence, SAMPLING_GREEDY, 1);
    drive_prompt(d, 0, 59, 1);
    drive_prompt(d, 1, 3, 3);
    drive_queue(d);
    for (int step = 0; step < 12; step++) {
        if (step == 2) drive_prompt(d, 2, 60, 1);
        if (step > 2) drive_chained(d, 2);
        if (step == 5) drive_verify(d, 1, 3, 3);
        else if (step % 3 != 1) drive_chained(d, 1);
        drive_chained(d, 0);
        drive_queue(d);
    }
}

const struct workload chained = {run_chained, 3, {.slots = 3, .context = 72, .rows = 62, .out_rows = 6, .draft = 3}, 0};

/* Each move lands in the slot and pages that the other sequence has just left, mostly with drafts pending. */
static void run_moved(struct driver *d) {
    drive_prompt(d, 0, 121, 1);
    drive_prompt(d, 1, 2, 1);
    for (int step = 0; step < 10; step++) {
        drive_step(d);
        for (int sequence = 0; sequence < 2; sequence++) drive_move(d, sequence);
        for (int sequence = 0; sequence < 2; sequence++) {
            if (step % 4 == 3) drive_prompt(d, sequence, 5, 5);
            else verify_at_random(d, sequence, 6);
        }
    }
}

const struct workload moved = {run_moved, 2, {.slots = 3, .context = 192, .rows = 123, .out_rows = 14, .draft = 6}, 0};

/* Sequences that take a prompt in chunks of CHUNK, and then generate REPLY rows. */
enum { CHUNK = 150, REPLY = 24 };

struct prompts {
    int n;
    int lengths[10];
};

static const struct prompts short_prompts = {10, {1, 5, 61, 120, 250, 2, 3, 9, 17, 1}};
static const struct prompts long_prompts = {3, {2040, 7, 500}};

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

/* Prompt and reply alike, cut anywhere. */
static void run_rechunked(struct driver *d) {
    for (int i = 0; i < short_prompts.n; i++)
        while (drive_position(d, i) < short_prompts.lengths[i] + REPLY)
            prompt_step(d, i, 1 + drive_random(d, MAX_VERIFY));
}

static void run_long_one_by_one(struct driver *d) {
    run_apart(d, &long_prompts);
}

static void run_long_drafted(struct driver *d) {
    run_together(d, &long_prompts, true);
}

#define REPLIES(run, n, longest)                                                                                       \
    { run, n, {n, (longest) + REPLY + MAX_VERIFY, 0, (n)*CHUNK, (n)*MAX_VERIFY, BACKEND_MAX_DRAFT}, 0 }

const struct workload one_by_one = REPLIES(run_one_by_one, 10, 250), batched = REPLIES(run_batched, 10, 250),
                      drafted = REPLIES(run_drafted, 10, 250), rechunked = REPLIES(run_rechunked, 10, 250),
                      long_one_by_one = REPLIES(run_long_one_by_one, 3, 2040),
                      long_drafted = REPLIES(run_long_drafted, 3, 2040);
