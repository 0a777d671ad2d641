/* One timed run: `batch` requests at once. It is timed from outside the engine or the server, so scheduling and
 * sampling count, and every rate is worked out here from the times at which tokens arrived. */
#pragma once

#include "backend/sampling.h"
#include "base/buf.h"
#include "base/json.h"
#include "engine/engine.h"

struct workload {
    int depth;     /* tokens of each request that are prefilled before the clock starts */
    int prompt;    /* further prompt tokens, at least 1 */
    int generated; /* at least 1 */
    int batch;
};

/* What Qwen's makers advise for code, which a server is also asked for in the grid. */
#define SAMPLING_CODING ((struct sampling){.temperature = 1, .top_k = 20, .top_p = 0.95f, .repetition_penalty = 1})

/* The parameters of one trial. */
struct trial_spec {
    struct workload work;
    const struct task *task;  /* NULL: the prompts are cut from the corpus, and stop tokens are ignored */
    struct sampling sampling; /* each request of the batch takes the next seed */
    uint64_t nonce;           /* the key for nonce_of() */
    bool warm;                /* the whole prompt is prefilled before the clock starts */
    bool no_drafts;
    double *op_seconds; /* NULL, or as in struct backend, for the timed steps of a model in this process */
    bool warm_up;
    int run; /* from 0 */
};

/* Adds the sampling of the request at `index`, under the names that both requests and records use. */
void put_sampling(json *object, const struct trial_spec *spec, int index);

/* Tokens that arrived together. */
struct chunk {
    double seconds; /* since the requests were sent */
    int tokens;     /* 0 if a server did not say */
};

/* What came of one request. A count that a server did not give is NaN. */
struct stream {
    struct chunk *chunks;
    int n_chunks, room;
    double prompt_tokens; /* all of them */
    double cached_tokens, generated_tokens;
    double drafted, accepted;
    char stop[24];                    /* as OpenAI's finish_reason; empty if it never ended */
    struct buf text, tool, arguments; /* of a task's reply: its text, and its first call */
    json *timings;                    /* a server's own, or NULL */
    struct link_usage link;
};

void stream_add_chunk(struct stream *s, double seconds, int tokens);

enum trial_status {
    TRIAL_OK,
    TRIAL_FAILED,
    TRIAL_SILENT, /* failed: the server could not be reached, or stalled */
    TRIAL_BROKEN, /* failed: the device did, and cannot be used again */
    TRIAL_INTERRUPTED,
};

/* Prefill ends, and decode starts, when every request has its first token. NaN is unknown. */
struct rates {
    double prompt_tps;     /* the batch's prompt tokens that were not cached, over the time of prefill */
    double generation_tps; /* the batch's tokens after prefill, over their time */
    double request_tps;    /* the mean of each request's tokens after its first chunk, over their time */
    double output_tps;     /* all generated tokens, over e2e_s */
    double ttft_s;         /* the mean */
    double e2e_s;          /* until the last request's last token */
};

struct trial {
    enum trial_status status;
    struct error why; /* unless TRIAL_OK */
    struct stream *streams;
    int n_streams;
    double seconds;     /* until it ended, in whatever way */
    struct rates rates; /* all NaN unless TRIAL_OK */
};

struct target;

void trial_run(struct target *target, const struct trial_spec *spec, struct trial *out);
void trial_free(struct trial *trial);
