/* A request while the engine has it: its tokens, how far the device has come, and the events that it is owed. */
#pragma once

#include "engine/engine.h"

struct sequence {
    int64_t id;
    struct request request; /* with its own copies of the prompt and the biases */
    struct logit_bias *biases;

    int *tokens;   /* [end]: the prompt, then the reply, which the back end writes here */
    int end;       /* the prompt's length plus max_tokens */
    int pos;       /* rows submitted so far. The state and KV hold this many once nothing is in flight */
    int in_flight; /* its spans that have not been waited for */

    float *logits;  /* NULL, or [BACKEND_QUEUE, vocabulary] for log-probabilities */
    uint32_t *mask; /* NULL, or [DIV_UP(vocabulary, 32)] for request.steer to fill */
    int vocabulary;

    struct slot *slot; /* NULL while it waits */
    struct swap *swap; /* set while it is preempted */

    bool cancelling;    /* it gets no more tokens */
    enum finish finish; /* set with its last event */
    struct timings timings;
    double prompt_start, reply_start; /* by clock_seconds() */
};

/* Refuses a request that the engine could not run. */
struct sequence *sequence_create(const struct request *request, const struct program *program, int context,
                                 struct error *err);
void sequence_free(struct sequence *q);

static inline bool sequence_in_prompt(const struct sequence *q) {
    return q->pos < q->request.n_prompt;
}

/* The last token of a reply is sampled and never run. */
static inline bool sequence_wants_rows(const struct sequence *q) {
    return !q->finish && q->pos < q->end - 1;
}

/* The span for its next rows, which count as in flight from here on. The caller adds the slot and the pages. */
struct span sequence_advance(struct sequence *q, int n_rows);

/* Takes in a span that ran between these two times, and gives the sink its token if the request still wants one. */
void sequence_receive(struct sequence *q, const struct span *span, double started, double ended);

void sequence_finish_cancelled(struct sequence *q); /* gives the sink its last event */
