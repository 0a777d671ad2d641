/* Workloads that take a snapshot of a sequence's state and restore it in another slot. */
#include "backend/check/workloads.h"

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

const struct workload moved = {
    run_moved, 2, {.slots = 3, .context = 192, .rows = 123, .out_rows = 14, .draft = 6, .snapshots = 2}, 0};

/* What was saved under one set of limits goes on under another, with drafts pending the second time. */
static void run_reopened(struct driver *d) {
    drive_prompt(d, 0, 70, 1);
    drive_prompt(d, 1, 2, 0);
    for (int step = 0; step < 6; step++) {
        drive_step(d);
        if (step % 3 == 0) drive_reopen(d);
        for (int sequence = 0; sequence < 2; sequence++) drive_verify(d, sequence, 3, (step + sequence) % 4);
    }
}

const struct workload reopened = {
    run_reopened, 2, {.slots = 2, .context = 100, .rows = 72, .out_rows = 8, .draft = 3, .snapshots = 1}, 0};

/* Continues from each saved state, for longer than any convolution remembers, as sequences from `first` on. */
static void resume_each(struct driver *d, const struct saved_state *saved, int n, int first) {
    for (int i = 0; i < n; i++) {
        drive_resume(d, saved[i], first + i);
        if (i % 3 == 0) prompt_step(d, first + i, 5);
        if (i % 3 == 1) verify_step(d, first + i, 0, 0);
        verify_step(d, first + i, 2, 2);
        verify_step(d, first + i, 3, 3);
        prompt_step(d, first + i, 4);
        drive_end(d, first + i);
    }
}

/* Puts snapshot points at the first rows of a sequence, around a page's and a block's end, at a span's end, and in two
 * spans of a batch that samples nothing. Then it puts some at the first rows of a span whose history comes from pending
 * drafts. */
static void run_snapshot_points(struct driver *d) {
    static const int places[] = {1, 2, 63, 64, 65, 70};
    struct saved_state saved[11];
    int n = 0;
    drive_prompt(d, 0, 70, 0);
    for (; n < COUNT(places); n++) saved[n] = drive_snapshot_point(d, places[n]);
    drive_prompt(d, 1, 13, 0);
    saved[n++] = drive_snapshot_point(d, 10);
    drive_step(d);
    verify_step(d, 0, 3, 2);
    drive_verify(d, 1, 1, 1);
    drive_prompt(d, 0, 12, 12);
    for (int pos = 74; pos <= 83; pos += 3) saved[n++] = drive_snapshot_point(d, pos);
    drive_step(d);
    resume_each(d, saved, n, 2);
    verify_step(d, 0, 2, 0);
}

const struct workload snapshot_points_in_spans = {
    run_snapshot_points, 13, {.slots = 3, .context = 102, .rows = 83, .out_rows = 14, .draft = 3, .snapshots = 11}, 0};

/* Runs a chunk of many DeltaNet blocks that starts inside a page, with snapshot points in its first, middle and
 * last. */
static void run_long_snapshot_points(struct driver *d) {
    static const int places[] = {40, 101, 128, 165, 300, 301, 549, 550};
    struct saved_state saved[COUNT(places)];
    prompt_step(d, 0, 37);
    drive_prompt(d, 0, 513, 513);
    for (int i = 0; i < COUNT(places); i++) saved[i] = drive_snapshot_point(d, places[i]);
    drive_step(d);
    resume_each(d, saved, COUNT(saved), 1);
}

const struct workload snapshot_points_in_long_span = {
    run_long_snapshot_points,
    9,
    {.slots = 2, .context = 570, .rows = 513, .out_rows = 513, .draft = 3, .snapshots = 8},
    0};

static void run_offloaded(struct driver *d) {
    drive_prompt(d, 0, 100, 100);
    struct saved_state saved = drive_snapshot_point(d, 70);
    drive_step(d);
    resume_each(d, &saved, 1, 1);
}

const struct workload offloaded = {
    run_offloaded,
    2,
    {.slots = 2, .context = 120, .rows = 100, .out_rows = 100, .draft = 3, .snapshots = 1, .offload = true},
    0};

/* Takes snapshots after a prompt, after a decode, and at several places among pending drafts. The sequence continues
 * from the last of those or from later, before any is restored. */
static void run_kept(struct driver *d) {
    struct saved_state saved[7];
    int n = 0;
    prompt_step(d, 0, 58);
    saved[n++] = drive_snapshot(d, 0, 58);
    verify_step(d, 0, 0, 0);
    saved[n++] = drive_snapshot(d, 0, 59);
    verify_step(d, 0, 9, 7);
    for (int pos = 60; pos <= 64; pos += 2) saved[n++] = drive_snapshot(d, 0, pos);
    verify_step(d, 0, 4, 4);
    saved[n++] = drive_snapshot(d, 0, 72);
    verify_step(d, 0, 4, 1);
    saved[n++] = drive_snapshot(d, 0, 74);
    prompt_step(d, 0, 3);
    resume_each(d, saved, n, 1);
}

const struct workload kept = {
    run_kept, 8, {.slots = 2, .context = 95, .rows = 58, .out_rows = 58, .draft = 9, .snapshots = 7}, 0};
