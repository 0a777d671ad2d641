/* KL divergence between two ways of running a model on a text. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "engine/logprobs.h"
#include "engine/score.h"
#include "llm/processor.h"

static struct error err;

static void check(bool ok) {
    if (ok) return;
    fprintf(stderr, "%s\n", err.text);
    exit(1);
}

/* Returns the first `count` tokens of a file. */
static struct tokens read_tokens(const char *path, const char *count, const char *model) {
    struct buf file = {.cap = SIZE_MAX};
    struct tokens text = {0};
    struct tokenizer *tokenizer = processor_load_tokenizer(model, &err);
    check(tokenizer && file_read(path, &file, &err) && tokenizer_encode(tokenizer, buf_str(&file), true, &text, &err));
    text.n = MIN(text.n, (int)strtol(count, NULL, 10));
    buf_free(&file);
    tokenizer_free(tokenizer);
    return text;
}

/* Returns [text->n, p->n_tokens] of them. */
static float *log_probabilities(const struct program *p, const char *device, const struct tokens *text) {
    struct backend *backend = backend_open(device, 1, &err);
    check(backend);
    struct scorer *scorer = scorer_open(backend, p, text->n, KV_CHOOSE_BF16, &err);
    check(scorer);
    size_t n = p->n_tokens;
    float *all = allocate(text->n * n, sizeof *all);
    for (int pos = 0; pos < text->n; pos += SCORE_ROWS) {
        int rows = MIN(SCORE_ROWS, text->n - pos);
        const float *logits = scorer_run(scorer, text->ids + pos, pos, rows, &err);
        check(logits);
        for (int row = 0; row < rows; row++) {
            double total = log_sum_exp(logits + row * n, p->n_tokens);
            for (size_t i = 0; i < n; i++) all[(pos + row) * n + i] = (float)(logits[row * n + i] - total);
        }
    }
    scorer_close(scorer);
    backend_close(backend);
    return all;
}

static double divergence(const float *from, const float *to, int rows, int width) {
    double sum = 0;
    for (size_t i = 0; i < (size_t)rows * width; i++) sum += expf(from[i]) * (from[i] - to[i]);
    return sum / rows;
}
