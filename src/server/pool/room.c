#include "server/pool/room.h"

#include "engine/plan.h"

/* What the other models hold of a device. */
struct ledger {
    size_t budget;
    size_t pinned, busy, idle, leaving;
    struct served *oldest; /* of the idle ones */
};

/* The first grant to a model on a device covers all its replicas there. */
static const struct instance *holder_on(const struct served *served, const char *device) {
    for (int i = 0; served->fleet && i < served->fleet->n; i++) {
        const struct instance *instance = served->fleet->instances[i];
        if (instance->budget && !strcmp(instance->claim.device, device)) return instance;
    }
    return NULL;
}

/* KV takes memory as it is used, so what is free says little once a model is loaded: the first one's budget stands.
 * Only a model that a request waits for may push others out. */
static struct ledger add_up(const struct pool *pool, const struct served *claimant, const struct claim *claim) {
    struct ledger ledger = {.budget = plan_budget(claim->free, pool->options.memory)};
    for (struct served *other = pool->models; other < pool->models + pool->n; other++) {
        const struct instance *holder = holder_on(other, claim->device);
        if (!holder) continue;
        ledger.budget = holder->budget;
        size_t bytes = claim_total(&holder->claim, holder->share);
        if (other->state == SERVED_UNLOADING) ledger.leaving += bytes;
        else if (other->offer->pinned) ledger.pinned += bytes;
        else if (other->n_holders || other->state != SERVED_READY || !claimant->n_holders) ledger.busy += bytes;
        else {
            ledger.idle += bytes;
            if (!ledger.oldest || other->last_used < ledger.oldest->last_used) ledger.oldest = other;
        }
    }
    return ledger;
}

static struct room refuse(enum verdict verdict, const struct claim *claim, size_t share, size_t left, const char *why) {
    struct room room = {verdict};
    plan_refuse(claim->device, claim_total(claim, share), left, why, &room.why);
    return room;
}

struct room room_find(const struct pool *pool, const struct served *served, const struct claim *claim) {
    const struct instance *sibling = holder_on(served, claim->device);
    if (sibling) return (struct room){ROOM_FREE, sibling->share, sibling->budget};

    struct ledger ledger = add_up(pool, served, claim);
    size_t own = served->offer->load.runner.engine.memory, most = ledger.budget - ledger.pinned;
    if (pool->n == 1 && claim->n_replicas == 1) /* with nothing to divide, the engine is the better judge */
        return (struct room){ROOM_FREE, own ? own : pool->options.memory, ledger.budget};
    size_t allowed = own ? MIN(own, most) : most, share = claim_share(claim, allowed, own || pool->n == 1);
    if (share < claim->least)
        return refuse(ROOM_NONE, claim, claim->least, allowed,
                      ledger.pinned                 ? "left beside the pinned models; pin fewer, or allow more memory"
                      : own || pool->options.memory ? "allowed; use a larger --memory, --quant q4 or a smaller model"
                                                    : "free; use --quant q4 or a smaller model");
    size_t total = claim_total(claim, share), left = most - ledger.busy;
    if (total > left) return refuse(ROOM_CROWDED, claim, share, left, "left beside the models in use; try again later");
    left -= ledger.idle;
    if (total > left) return (struct room){ROOM_TAKEN, .victim = ledger.oldest};
    return (struct room){total > left - ledger.leaving ? ROOM_SOON : ROOM_FREE, share, ledger.budget};
}
