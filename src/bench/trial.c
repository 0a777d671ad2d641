/* Runs one timed batch, and computes its prefill and decode rates from the times of its tokens. */
#include "bench/trial.h"

#include <stdlib.h>

#include "base/json_put.h"
#include "base/platform.h"
#include "bench/target/target.h"

enum { MAX_REPLY_BYTES = 16 << 20 };

void put_sampling(json *object, const struct trial_spec *spec, int index) {
    put_int(object, "seed", (int64_t)spec->sampling.seed + index);
    put_real(object, "temperature", spec->sampling.temperature);
    put_int(object, "top_k", spec->sampling.top_k);
    put_real(object, "top_p", spec->sampling.top_p);
    put_real(object, "min_p", spec->sampling.min_p);
    put_real(object, "presence_penalty", spec->sampling.presence_penalty);
    put_real(object, "repetition_penalty", spec->sampling.repetition_penalty);
}

void stream_add_chunk(struct stream *s, double seconds, int tokens) {
    RESERVE(s->chunks, s->room, s->n_chunks + 1);
    s->chunks[s->n_chunks++] = (struct chunk){seconds, tokens};
}

/* Where a server does not say what each chunk holds, the first is taken for one token and the others share the rest. */
static double tokens_after(const struct stream *s, double seconds) {
    double tokens = 0;
    for (int i = 1; i < s->n_chunks; i++) {
        if (s->chunks[i].seconds <= seconds) continue;
        tokens += s->chunks[0].tokens ? s->chunks[i].tokens : (s->generated_tokens - 1) / (s->n_chunks - 1);
    }
    return tokens;
}

static double rate_of(double tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? tokens / seconds : NAN;
}

static struct rates rates_of(const struct trial_spec *spec, const struct stream *streams) {
    int batch = spec->work.batch;
    struct rates r = {0};
    double prefill_s = 0, computed = 0, generated = 0, decoded = 0;
    for (const struct stream *s = streams; s < streams + batch; s++) {
        double first = s->chunks[0].seconds, last = s->chunks[s->n_chunks - 1].seconds;
        prefill_s = fmax(prefill_s, first);
        r.e2e_s = fmax(r.e2e_s, last);
        r.ttft_s += first / batch;
        r.request_tps += rate_of(tokens_after(s, first), last - first) / batch;
        computed += s->prompt_tokens - (isnan(s->cached_tokens) && !spec->work.depth ? 0 : s->cached_tokens);
        generated += s->generated_tokens;
    }
    for (int i = 0; i < batch; i++) decoded += tokens_after(&streams[i], prefill_s);
    r.prompt_tps = spec->warm ? NAN : rate_of(computed, prefill_s);
    r.generation_tps = rate_of(decoded, r.e2e_s - prefill_s);
    r.output_tps = rate_of(generated, r.e2e_s);
    return r;
}

static void send_batch(struct target *target, const struct trial_spec *spec, bool priming, struct trial *out) {
    struct buf empty = {.cap = MAX_REPLY_BYTES};
    *out = (struct trial){.n_streams = spec->work.batch, .rates = {NAN, NAN, NAN, NAN, NAN, NAN}};
    out->streams = allocate(out->n_streams, sizeof *out->streams);
    for (int i = 0; i < out->n_streams; i++)
        out->streams[i] = (struct stream){NULL, 0, 0, NAN, NAN, NAN, NAN, NAN, "", empty, empty, empty};
    double start = clock_seconds();
    out->status = target->calls->send(target, spec, priming, out->streams, &out->why);
    out->seconds = clock_seconds() - start;
    if (out->status == TRIAL_INTERRUPTED) error_set(&out->why, "interrupted");
}

void trial_run(struct target *target, const struct trial_spec *spec, struct trial *out) {
    if (spec->warm || spec->work.depth) {
        send_batch(target, spec, true, out);
        if (out->status != TRIAL_OK) return;
        trial_free(out);
    }
    send_batch(target, spec, false, out);
    for (int i = 0; out->status == TRIAL_OK && i < out->n_streams; i++) {
        if (out->streams[i].n_chunks) continue;
        out->status = TRIAL_FAILED;
        error_set(&out->why, "a reply was empty");
    }
    if (out->status == TRIAL_OK) out->rates = rates_of(spec, out->streams);
}

void trial_free(struct trial *trial) {
    for (struct stream *s = trial->streams; s < trial->streams + trial->n_streams; s++) {
        free(s->chunks);
        buf_free(&s->text);
        buf_free(&s->tool);
        buf_free(&s->arguments);
        json_object_put(s->timings);
    }
    free(trial->streams);
}
