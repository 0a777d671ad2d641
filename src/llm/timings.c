/* Writes a reply's timings as JSON, joins those of a reply that was resumed, and describes a prefill in progress. */
#include "llm/timings.h"

#include <math.h>
#include <stdio.h>

void timings_write(const struct timings *t, struct buf *out) {
    buf_printf(out, "{\"cache_n\":%d,\"prompt_n\":%d,\"prompt_ms\":%.7g,", t->cache_n, t->prompt_n, t->prompt_ms);
    buf_printf(out, "\"predicted_n\":%d,\"predicted_ms\":%.7g,", t->predicted_n, t->predicted_ms);
    buf_printf(out, "\"draft_n\":%d,\"draft_n_accepted\":%d", t->draft_n, t->draft_n_accepted);
    const struct link_usage *link = &t->link;
    if (link->cached_share)
        buf_printf(out, ",\"cached_expert_share\":%.7g,\"expert_hits\":%.0f,\"expert_misses\":%.0f", link->cached_share,
                   link->traffic.hits, link->traffic.misses);
    if (link->rate)
        buf_printf(out, ",\"copied_bytes\":%.0f,\"link_bytes_per_second\":%.0f", link->traffic.bytes, link->rate);
    buf_add(out, STR("}"));
}

struct timings timings_join(const struct timings *begun, const struct timings *resumed) {
    if (!begun->predicted_n) return *resumed;
    struct timings whole = *begun;
    whole.predicted_n += resumed->predicted_n;
    whole.predicted_ms += resumed->prompt_ms + resumed->predicted_ms;
    whole.draft_n += resumed->draft_n;
    whole.draft_n_accepted += resumed->draft_n_accepted;
    whole.link = link_usage_join(begun->link, resumed->link);
    return whole;
}

struct prefill_text prefill_describe(const struct prefill_progress *p) {
    struct prefill_text out;
    long left = lround(prefill_seconds_left(p));
    snprintf(out.text, sizeof out.text, "%d of %d tokens, %.0f tok/s, %ld:%02ld left", p->cached + p->computed,
             p->total, prefill_rate(p), left / 60, left % 60);
    return out;
}
