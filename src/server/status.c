/* GET /status: the instances, and the models with their running totals. */
#include "server/dialects/emit.h"
#include "server/pages.h"

static void write_instance(const struct instance *instance, struct buf *list) {
    static const char *const states[] = {[INSTANCE_LOADING] = "loading",
                                         [INSTANCE_READY] = "ready",
                                         [INSTANCE_STOPPING] = "stopping",
                                         [INSTANCE_DOWN] = "restarting"};
    const struct capacity *capacity = &instance->capacity;
    emit_comma(list);
    emit(list, "{'model':%s,'replica':%d,'pid':%d,'state':%s", instance->station->id, instance->replica, instance->pid,
         states[instance->state]);
    emit(list, ",'active':%d,'restarts':%d,'served':%l", instance->n_tickets, instance->n_restarts, instance->n_served);
    emit(list, ",'device':%s,'context':%d,'parallel':%d}", capacity->device, capacity->context, capacity->slots);
}

static void write_model(const struct served *served, struct buf *list) {
    static const char *const states[] = {[SERVED_UNLOADED] = "unloaded",
                                         [SERVED_OPENING] = "loading",
                                         [SERVED_LOADING] = "loading",
                                         [SERVED_READY] = "ready",
                                         [SERVED_UNLOADING] = "unloading"};
    const struct offer *offer = served->offer;
    emit_comma(list);
    emit(list, "{'id':%s,'aliases':[", offer->id);
    for (int i = 0; i < offer->n_aliases; i++) emit(list, i ? ",%s" : "%s", offer->aliases[i]);
    emit(list, "],'state':%s,'pinned':%r,'error':%s}", states[served->state],
         offer->pinned ? STR("true") : STR("false"), served->fault.text[0] ? served->fault.text : NULL);
}

void page_status(const struct office *office, const struct served *named, struct buf *out) {
    const struct pool *pool = office->pool;
    struct buf instances = {.cap = SIZE_MAX}, models = {.cap = SIZE_MAX};
    for (const struct served *served = pool->models; served < pool->models + pool->n; served++) {
        write_model(served, &models);
        for (int i = 0; served->fleet && i < served->fleet->n; i++)
            write_instance(served->fleet->instances[i], &instances);
    }
    emit(out, "{'version':%s,'instances':[%r],'models':[%r]}", RIDGE_VERSION, buf_str(&instances), buf_str(&models));
    buf_free(&instances);
    buf_free(&models);
}
