/* Puts a plan's `expert_slots` and `streamed_ops` in the terms of the user. */
#include "engine/host_weights.h"

#include <math.h>
#include <stdlib.h>

#include "backend/streaming.h"
#include "base/size.h"

double host_weights_cached_share(const struct program *p, const struct limits *limits) {
    return limits->expert_slots ? (double)limits->expert_slots / program_first_moe(p)->n_experts : NAN;
}

size_t host_weights_streamed_bytes(const struct program *p, const struct limits *limits) {
    size_t bytes = 0;
    bool *streamed = streaming_choose(p, limits);
    for (int i = 0; i < p->n_ops; i++)
        if (streamed[i]) bytes += linear_bytes(&p->ops[i].linear);
    free(streamed);
    return bytes;
}

struct error host_weights_explain(struct backend *backend, const struct program *p, const struct limits *limits) {
    struct error clause = {0};
    if (!limits_move_weights(limits)) return clause;
    if (limits->expert_slots)
        error_set(&clause, "caching %.0f%% of the experts on the GPU",
                  floor(100 * host_weights_cached_share(p, limits)));
    else
        error_set(&clause, "streaming %s of weights over PCIe in every step",
                  size_text((int64_t)host_weights_streamed_bytes(p, limits)).text);
    error_set(&clause, "%s, with %s of host memory%s", clause.text,
              size_text((int64_t)backend->calls->footprint(backend, p, limits).host).text,
              limits->pageable ? "" : " pinned");
    if (backend->link_rate) error_set(&clause, "%s and a link of %.0f GB/s", clause.text, backend->link_rate / 1e9);
    return clause;
}
