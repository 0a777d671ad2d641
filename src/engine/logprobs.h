/* Log-probabilities from a row of logits, on the host. As in sampling, a NaN counts as a token that cannot occur. */
#pragma once

#include "engine/engine.h"

/* log(sum(exp(logits))): a token's log-probability is its logit less this. */
double log_sum_exp(const float *logits, int n);

/* Sets the event's logprob, for its token, and up to `n_best` of the likeliest tokens: best first, then lowest id. */
void logprobs_fill(struct token_event *event, const float *logits, int n, int n_best);
