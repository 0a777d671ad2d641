/* The five steps of sampling.h, by sorting the whole vocabulary. */
#include <stdlib.h>

#include "backend/ref/ref.h"

struct candidate {
    int token;
    float score;
};

static int best_first(const void *left, const void *right) {
    const struct candidate *a = left, *b = right;
    return a->score > b->score ? -1 : a->score < b->score ? 1 : a->token - b->token;
}

static void penalize(struct candidate *all, int n, const struct sampling *s, const int *tokens, int position) {
    int *seen = allocate(n, sizeof *seen), *in_reply = allocate(n, sizeof *in_reply);
    for (int at = 0; at <= position; at++) {
        if (tokens[at] >= n) continue;
        seen[tokens[at]]++;
        in_reply[tokens[at]] += at >= s->reply_start;
    }
    for (int token = 0; token < n; token++)
        if (seen[token]) all[token].score = sampling_penalize(s, all[token].score, in_reply[token]);
    free(in_reply);
    free(seen);
}

/* How many of the sorted candidates stay, if the first `n` and those tied with the last of them do. */
static int with_ties(const struct candidate *sorted, int n, int all) {
    while (n < all && sorted[n].score == sorted[n - 1].score) n++;
    return n;
}

static int truncate_tail(const struct candidate *sorted, int n, const struct sampling *s) {
    if (s->top_k) n = with_ties(sorted, MIN(s->top_k, n), n);
    if (s->top_p < 1) {
        double total = 0, better = 0;
        for (int i = 0; i < n; i++) total += expf(sorted[i].score - sorted[0].score);
        int kept = 0;
        do better += expf(sorted[kept].score - sorted[0].score);
        while (++kept < n && better < s->top_p * total);
        n = with_ties(sorted, kept, n);
    }
    while (n > 1 && sorted[n - 1].score < sorted[0].score + logf(s->min_p)) n--;
    return n;
}

int ref_sample(const float *logits, int n_tokens, const struct sampling *s, const uint32_t *mask, const int *tokens,
               int position) {
    struct candidate *all = allocate(n_tokens, sizeof *all);
    for (int token = 0; token < n_tokens; token++) all[token] = (struct candidate){token, logits[token]};
    for (int i = 0; i < s->n_biases; i++) all[s->biases[i].token].score += s->biases[i].bias;
    penalize(all, n_tokens, s, tokens, position);
    for (int token = 0; token < n_tokens; token++) {
        if (isnan(all[token].score) || (mask && !(mask[token / 32] >> token % 32 & 1))) all[token].score = -INFINITY;
        if (s->temperature > 0) all[token].score /= s->temperature;
    }
    qsort(all, n_tokens, sizeof *all, best_first);
    if (s->temperature > 0) {
        int n = truncate_tail(all, n_tokens, s);
        for (int i = 0; i < n; i++) all[i].score += sampling_noise(sampling_key(s, position), all[i].token);
        qsort(all, n, sizeof *all, best_first);
    }
    int winner = all[0].token;
    free(all);
    return winner;
}
