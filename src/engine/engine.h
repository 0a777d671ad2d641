/* The inference engine: continuous batching of many requests on one back end. It takes tokens and gives tokens, and
 * knows no text and no tensors.
 *
 * Call order: engine_open; engine_add and engine_cancel at any time, from a sink too; engine_step until engine_idle;
 * engine_close. One thread does all of it. Requests join and leave at every step, and a request's tokens never
 * depend on its neighbours. When KV pages run short a request waits, or is preempted and resumed, and never fails. */
#pragma once

#include "engine/cache/options.h"
#include "engine/cache/snapshot_points.h"
#include "engine/draft/setup.h"
#include "engine/image_encoder.h"
#include "engine/kv_choice.h"

enum { ENGINE_MAX_STOP_TOKENS = SPAN_MAX_STOP_TOKENS, ENGINE_MAX_LOGPROBS = 20 };

struct engine_options {
    int slots;      /* requests that run at once; more wait their turn. 0 for the memory plan's choice */
    int context;    /* positions in a request, prompt and reply together */
    int chunk_rows; /* prompts are cut at multiples of this, whatever the load; 0 for the memory plan's choice */
    size_t memory;  /* device bytes for weights, state, scratch, KV and snapshots; 0 for nearly all that is free */

    enum kv_choice kv;
    int wanted_context; /* the plan gives up slots, snapshots and 16-bit KV for this much of `context`; 0 for all */
    bool serving;       /* many streams share the engine, so the plan chooses more slots than one, and a short chunk */
    size_t free_bytes;  /* what the plan takes to be free on the device; 0 to ask it */

    struct cache_options cache;
    struct draft_setup drafts;
    size_t encoder_bytes;           /* of the device's memory, that the vision tower takes once it is loaded */
    struct image_encoder *encoder;  /* NULL if the model cannot see; it outlives the engine */
    void (*warn)(const char *text); /* NULL, or told in one line if MTP is switched off or no snapshot fits */
    bool warned;                    /* another engine of this model has already given the warnings */
};

enum finish {
    FINISH_NOT_YET,
    FINISH_STOP,   /* a stop token */
    FINISH_LENGTH, /* max_tokens, the context is full, or the constraint allowed no token */
    FINISH_CANCELLED,
    FINISH_LOOP,           /* the watchdog ended it */
    FINISH_NOT_FINITE,     /* the logits for its next token were not finite: an error, of this request alone */
    FINISH_BAD_IMAGE,      /* one of its images could not be decoded */
    FINISH_ENCODER_FAILED, /* the vision tower could not be loaded or run; other requests go on */
};

static inline bool finish_is_image_failure(enum finish finish) {
    return finish == FINISH_BAD_IMAGE || finish == FINISH_ENCODER_FAILED;
}

#define NOT_FINITE_MESSAGE                                                                                             \
    "the model's logits are not finite (NaN or infinity); its weights may be damaged, so download or convert them "    \
    "again"

/* A request's use of weights that lie on the host. It is all 0 if there are none. */
struct link_usage {
    struct link_traffic traffic; /* its share of the decode steps' */
    double rate;                 /* of the link, in bytes a second, as measured when the model was loaded */
    double cached_share;         /* of the experts, or 0 for a dense model */
};

static inline struct link_usage link_usage_join(struct link_usage a, struct link_usage b) {
    struct link_usage both = b.rate ? b : a;
    both.traffic = link_traffic_add(a.traffic, b.traffic, 1);
    return both;
}

struct timings {
    int cache_n;                    /* prompt tokens that were not computed again */
    int prompt_n, predicted_n;      /* prompt tokens computed; tokens generated */
    double prompt_ms, predicted_ms; /* from the first chunk to the first token; from there to the last */
    int draft_n, draft_n_accepted;  /* drafts that were verified; those that were accepted */
    struct cache_report cache;
    struct link_usage link;
};

/* How far the prefill of a request has come. It is complete when cached + computed == total. */
struct prefill_progress {
    int total, cached, computed; /* prompt tokens */
    double seconds;              /* since its first chunk began */
};

/* A token's log-probability under the model's own distribution, before temperature, penalties and masks. */
struct logprob {
    int token;
    float logprob;
};

/* Each token is one event. A request's last event has `finish` set, and a token unless it was cancelled, failed or
 * had none left to draw. */
struct token_event {
    int token; /* or -1 */
    enum finish finish;
    bool looped;            /* the watchdog ends the reply here, or is about to close its reasoning */
    struct timings timings; /* so far */
    float logprob;          /* this and `best` only if asked for */
    struct logprob best[ENGINE_MAX_LOGPROBS];
    int n_best;
};

/* A request to the engine. engine_add() copies all of it. */
struct request {
    const int *prompt;
    int n_prompt;
    int max_tokens;           /* at least 1; cut to what the context leaves */
    struct sampling sampling; /* the engine sets reply_start */
    int stop_tokens[ENGINE_MAX_STOP_TOKENS], n_stop_tokens;
    bool logprobs;
    int n_best; /* alternatives wanted with each log-probability */
    bool no_drafts;

    /* The prompt's images, in order of position. Only those that the cached prefix does not cover are decoded and
     * encoded. If that fails, the reason is put in `failure` before the last event, so it must live until then. */
    const struct prompt_image *images;
    int n_images;
    struct error *failure;

    /* Where later prompts may diverge from this one. It may be empty: the engine adds the ends of the prompt and the
     * reply. */
    struct snapshot_points snapshot_points;
    bool cold; /* reuse nothing from the prefix cache */

    /* Parallel sampling: 0, or a number that only requests with this very prompt have. Those that run at the same time
     * compute it once, even if they are `cold` or the cache is off. */
    uint64_t group;

    /* Keeps the request out of the cache's lower tiers. If it is `cold` too, the device caches nothing of it either. */
    bool no_store;

    /* For resuming a reply that another engine began: the prompt's last n_resumed tokens are that reply so far. They
     * count for max_tokens, penalties and the constraint as if they had been sampled here, and in the timings as
     * prompt. */
    int n_resumed;

    /* NULL, or the tokenizer for watchdog.h. A loop ends the reply, unless it is in reasoning that `constraint` can
     * close.
     */
    const struct tokenizer *watched;

    /* If set, the request has no reply, so nothing about sampling is read. This is filled with the final norm's output
     * for the prompt's last n_hidden tokens, and one event without a token follows. It must live until that event.
     * Only an encoder, whose prompts are never cut into chunks, gives more than one row. */
    float *hidden;
    int n_hidden;
    int second_text; /* as in struct span */

    /* NULL, or from constraint_create(). The engine takes it over, even if it refuses the request. */
    struct constraint *constraint;

    void (*sink)(void *context, const struct token_event *event);
    void (*progress)(void *context, const struct prefill_progress *progress); /* NULL, or called after each chunk */
    void *context;
};

struct engine;

/* Gives the limits that engine_open() would compile the program for, or the reason that it does not fit. It
 * allocates nothing. */
bool engine_plan(struct backend *backend, const struct program *program, const struct engine_options *options,
                 struct limits *out, struct error *err);

/* Checks that the program fits before allocating anything, then compiles it. Both arguments outlive the engine. */
struct engine *engine_open(struct backend *backend, const struct program *program, const struct engine_options *options,
                           struct error *err);

/* Accepts NULL. Unfinished requests get no more events. It waits for what the cache is writing. */
void engine_close(struct engine *e);

int engine_context(const struct engine *e); /* as asked for, or less if no more KV than that fits in memory */
int engine_slots(const struct engine *e);
enum kv_type engine_kv_type(const struct engine *e);
const struct limits *engine_limits(const struct engine *e); /* that the back end was compiled for */
size_t engine_page_bytes(const struct engine *e);
int engine_prefill_rows(const struct engine *e);          /* the most prompt tokens in one step */
struct draft_setup engine_drafts(const struct engine *e); /* as it is now, with `max` settled */

/* Returns an id above 0. Refuses, with 0, a prompt that is empty, leaves no room for a reply or has unknown ids. */
int64_t engine_add(struct engine *e, const struct request *request, struct error *err);

/* The request's last event follows within a step. An id that has already finished is ignored. */
void engine_cancel(struct engine *e, int64_t id);

/* Advances by one batch, and by one step of any image being encoded, and calls the sinks. After a failure, which is the
 * device's, only engine_close is allowed. */
bool engine_step(struct engine *e, struct error *err);
bool engine_idle(const struct engine *e);

/* Writes one blob to the cache's lower tiers, on devices that cannot do so from a background thread. The engine must
 * be idle. Returns false once nothing is left to write. */
bool engine_write_back(struct engine *e);

/* Evicts all that the prefix cache has on the device. */
void engine_clear_cache(struct engine *e);

struct engine_stats {
    int running, waiting;                /* requests; one that is preempted waits */
    int pages_used, pages_total;         /* of KV: held by running requests, and the most there can be */
    int pages_cached;                    /* held by the prefix cache, whether or not by requests too */
    int64_t preemptions, images_encoded; /* since engine_open */
};

struct engine_stats engine_stats(const struct engine *e);
