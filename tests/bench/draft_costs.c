/* What a round of speculation costs beside a plain step, for one sequence:
 *
 *     draft_costs [--streamed N] MODEL DEVICE DEPTH [DRAFTER]
 *
 * MODEL is a folder, or a config.json for random 4-bit weights, and DRAFTER a DFlash drafter in the same form. DEPTH is
 * the tokens of context. Every round goes on as if all its drafts had been accepted, which leaves the most state to
 * catch up. A plain step is timed as the engine runs it, with the next queued behind it where that pays; a round is
 * waited for. --streamed keeps N linears on the host, as `streamed_ops` does. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/platform.h"
#include "base/str.h"
#include "engine/draft/policy.h"
#include "model/model.h"

enum { WARM_UP = 3, ROUNDS = 11, MAX_ROWS = 1 + BACKEND_MAX_DRAFT, MAX_MTP_DRAFTS = 7, MAX_DEPTH = 1 << 20 };

struct bench {
    struct model *model;
    struct backend *backend;
    struct selector *selector;
    int depth, streamed_ops;
    int *tokens, *pages; /* for the whole context */
    double plain_ms;
    struct error err;
};

struct round {
    int rows;
    bool queued;
    enum draft_source source;
    int draft_tokens;
};

static bool prefill(struct bench *b) {
    struct backend *d = b->backend;
    for (int pos = 0; pos < b->depth; pos += d->chunk_rows) {
        struct span span = {
            .pos = pos, .n_rows = MIN(d->chunk_rows, b->depth - pos), .tokens = b->tokens + pos, .pages = b->pages};
        if (!d->calls->submit(d, &(struct batch){&span, 1}, &b->err) || !d->calls->wait(d, &b->err)) return false;
    }
    return d->calls->snapshot_take(d, 0, b->depth, 0, &b->err);
}

static bool start(struct bench *b, const char *path, const char *device, const char *drafter) {
    struct model_options options = {.random_weights = str_ends(str_of(path), STR(".json")), .mtp = true};
    snprintf(options.drafter, sizeof options.drafter, "%s", drafter);
    b->model = model_load(path, &options, &b->err);
    struct backend *d = b->backend = b->model ? backend_open(device, 0, &b->err) : NULL;
    if (!d) return false;
    b->selector = selector_create(&b->model->program);
    int context = b->depth + (WARM_UP + ROUNDS + 1) * MAX_ROWS;
    struct limits limits = {.slots = 1,
                            .context = context,
                            .pages = DIV_UP(context, PAGE_TOKENS),
                            .rows = MAX(d->chunk_rows, MAX_ROWS),
                            .out_rows = MAX_ROWS,
                            .draft = BACKEND_MAX_DRAFT,
                            .snapshots = 1,
                            .streamed_ops = b->streamed_ops};
    b->tokens = allocate(context, sizeof *b->tokens);
    b->pages = allocate(limits.pages, sizeof *b->pages);
    for (int i = 0; i < context; i++) b->tokens[i] = (int)(random_bits(0, i) % b->model->program.n_tokens);
    for (int i = 0; i < limits.pages; i++) b->pages[i] = i;
    return d->calls->compile(d, &b->model->program, &limits, &b->err) && d->calls->reserve(d, limits.pages, &b->err) &&
           prefill(b);
}

static int by_time(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool draft_block(struct bench *b, struct span block, int draft_tokens) {
    const struct program *p = &b->model->program;
    struct candidates candidates[DFLASH_MAX_BLOCK];
    block.n_rows = p->dflash.block;
    block.n_out = block.n_rows - 1;
    block.n_draft = 0;
    block.sampled = NULL;
    block.candidates = candidates;
    block.projected = allocate((size_t)block.n_out * program_selector_rank(p), sizeof *block.projected);
    struct backend *d = b->backend;
    bool ok = d->calls->submit(d, &(struct batch){&block, 1, .draft_tokens = draft_tokens}, &b->err) &&
              d->calls->wait(d, &b->err);
    if (ok) selector_choose(b->selector, &block, b->tokens);
    free(block.projected);
    return ok;
}

static bool time_rounds(struct bench *b, struct round r, double *median_ms) {
    struct backend *d = b->backend;
    int sampled[MAX_ROWS], drafted[MAX_ROWS];
    struct sampling sampling = b->model->sampling[true];
    sampling.reply_start = b->depth;
    struct span span = {.pos = b->depth,
                        .n_rows = r.rows,
                        .n_draft = r.rows - 1,
                        .n_out = r.rows,
                        .pages = b->pages,
                        .sampling = &sampling,
                        .sampled = sampled,
                        .drafted = r.source == FROM_MTP ? drafted : NULL};
    struct batch batch = {&span, 1, .draft_tokens = r.draft_tokens};
    if (!d->calls->restore(d, 0, 0, b->tokens, b->depth, &b->err)) return false;
    double ms[WARM_UP + ROUNDS], last = clock_seconds();
    for (int i = -r.queued; i < COUNT(ms); i++, span.pos += r.rows) {
        span.tokens = r.queued && i >= 0 ? NULL : b->tokens + span.pos;
        if (r.source == FROM_DFLASH && !draft_block(b, span, r.draft_tokens)) return false;
        if (!d->calls->submit(d, &batch, &b->err)) return false;
        if (i < 0) continue;
        if (!d->calls->wait(d, &b->err)) return false;
        double now = clock_seconds();
        ms[i] = 1e3 * (now - last);
        last = now;
    }
    qsort(ms + WARM_UP, ROUNDS, sizeof *ms, by_time);
    *median_ms = ms[WARM_UP + ROUNDS / 2];
    return !r.queued || d->calls->wait(d, &b->err);
}

static bool report(struct bench *b, struct round r) {
    double ms;
    if (!time_rounds(b, r, &ms)) return false;
    if (!b->plain_ms) b->plain_ms = ms;
    printf("%9.3f ms %6.2fx  ", ms, ms / b->plain_ms);
    if (r.rows == 1) printf("plain step, %s\n", r.queued ? "queued" : "waited for");
    else if (r.source == FROM_LOOKUP) printf("verify %d rows\n", r.rows);
    else
        printf("round of %d from %s, over %s tokens\n", r.rows - 1, r.source == FROM_MTP ? "the head" : "DFlash",
               r.draft_tokens ? "the common" : "all");
    fflush(stdout);
    return true;
}

static bool report_all(struct bench *b) {
    const struct program *p = &b->model->program;
    printf("%s, %s, depth %d, on %s\n", b->model->architecture, b->model->weights, b->depth, b->backend->description);
    bool ok = !b->backend->runs_ahead || report(b, (struct round){1, .queued = true});
    for (int rows = 1; ok && rows <= MAX_ROWS; rows *= 2) ok = report(b, (struct round){rows});
    for (int common = 0; common <= (p->n_tokens > COMMON_TOKENS); common++) {
        for (int n = 1; ok && program_has_mtp(p) && n <= MAX_MTP_DRAFTS; n++)
            ok = report(b, (struct round){1 + n, .source = FROM_MTP, .draft_tokens = common * COMMON_TOKENS});
        for (int rows = p->dflash.block; ok && rows > 1; rows /= 2)
            ok = report(b, (struct round){rows, .source = FROM_DFLASH, .draft_tokens = common * COMMON_TOKENS});
    }
    return ok;
}

int main(int argc, char **argv) {
    bool streams = argc > 2 && !strcmp(argv[1], "--streamed");
    long streamed_ops = streams ? strtol(argv[2], NULL, 10) : 0;
    if (streams) argc -= 2, argv += 2;
    long depth = argc == 4 || argc == 5 ? strtol(argv[3], NULL, 10) : 0;
    if (depth < 1 || depth > MAX_DEPTH || streamed_ops < 0 || streamed_ops > INT_MAX) {
        fputs("usage: draft_costs [--streamed N] MODEL DEVICE DEPTH [DRAFTER]\n", stderr);
        return 2;
    }
    struct bench b = {.depth = (int)depth, .streamed_ops = (int)streamed_ops};
    bool ok = start(&b, argv[1], argv[2], argc == 5 ? argv[4] : "") && report_all(&b);
    if (!ok) fprintf(stderr, "draft_costs: %s\n", b.err.text);
    backend_close(b.backend);
    selector_free(b.selector);
    model_free(b.model);
    free(b.tokens);
    free(b.pages);
    return !ok;
}
