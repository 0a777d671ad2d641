#include "server/routes.h"

#include "server/turn.h"

enum route_trait {
    OPEN = 1,    /* needs no key */
    ALWAYS = 2,  /* is answered while the model loads and the server drains */
    POLLED = 4,  /* by monitors, so an answer is not logged */
    SUBTREE = 8, /* has any path that starts with its own */
};

/* A GET has a page. A POST has a dialect, and maybe a service. */
static const struct route {
    const char *path;
    const struct dialect *dialect;
    service_call *service;
    page_writer *page;
    const char *type;
    int traits;
} routes[] = {
    {"/v1/chat/completions", &chat_dialect},
    {"/v1/completions", &completions_dialect},
    {"/v1/responses", &responses_dialect},
    {"/v1/messages", &messages_dialect},
    {"/v1/messages/count_tokens", &count_tokens_dialect},
    {"/tokenize", &chat_dialect, service_tokenize},
    {"/detokenize", &chat_dialect, service_detokenize},
    {"/apply-template", &chat_dialect, service_apply_template},
    {"/v1/models", .page = page_models, HTTP_JSON},
    {"/v1/models/", .page = page_model, HTTP_JSON, SUBTREE},
    {"/health", .page = page_health, HTTP_JSON, OPEN | POLLED},
    {"/status", .page = page_status, HTTP_JSON, ALWAYS | POLLED},
    {"/metrics", .page = page_metrics, "text/plain; version=0.0.4; charset=utf-8", ALWAYS | POLLED},
};

static const struct route *find_route(struct str path) {
    for (const struct route *route = routes; route < routes + COUNT(routes); route++)
        if ((route->traits & SUBTREE ? str_starts : str_equal)(path, str_of(route->path))) return route;
    return NULL;
}

#define REFUSE(refusal, why_kind, ...) ((refusal)->kind = (why_kind), fail(&(refusal)->why, __VA_ARGS__))

static bool check_route(const struct route *route, struct exchange *x, struct refusal *refusal) {
    if (!route) return REFUSE(refusal, REFUSED_NOT_FOUND, "there is no route %.80s", exchange_path(x));
    if (exchange_method(x) == (route->page ? METHOD_GET : METHOD_POST)) return true;
    exchange_add_header(x, "Allow", route->page ? "GET, HEAD" : "POST");
    return REFUSE(refusal, REFUSED_METHOD, "%s takes %s", route->path, route->page ? "GET" : "POST");
}

static bool check_ready(const struct router *router, struct refusal *refusal) {
    const struct instance *instance = router->served->instance;
    if (instance->state == INSTANCE_FAILED) return REFUSE(refusal, REFUSED_UNAVAILABLE, "%s", instance->fault.text);
    if (router->draining) return REFUSE(refusal, REFUSED_UNAVAILABLE, "the server is shutting down");
    return instance->state == INSTANCE_READY || REFUSE(refusal, REFUSED_UNAVAILABLE, "the model is loading");
}

static bool check_room(const struct router *router, const struct exchange *x, struct refusal *refusal) {
    if (evbuffer_get_length(exchange_body(x)) > HTTP_MAX_BODY)
        return REFUSE(refusal, REFUSED_TOO_LARGE, "the body is larger than the limit of %d bytes", HTTP_MAX_BODY);
    return router->served->n_turns < router->served->capacity.slots + router->queue ||
           REFUSE(refusal, REFUSED_BUSY, "the queue is full; try again, or start the server with a longer --queue");
}

static bool admit(const struct router *router, const struct route *route, struct exchange *x, struct refusal *refusal) {
    return ((route && route->traits & OPEN) || guard_check_key(&router->guard, x, refusal)) &&
           check_route(route, x, refusal) && (route->traits & ALWAYS || check_ready(router, refusal)) &&
           (route->page || check_room(router, x, refusal));
}

static void show_page(struct served *served, const struct route *route, struct exchange *x) {
    struct buf body = {.cap = SIZE_MAX};
    route->page(served, &body);
    if (!(route->traits & POLLED)) served_log(served, x, 200, "");
    exchange_reply(x, 200, route->type, buf_str(&body));
    buf_free(&body);
}

static const struct dialect *dialect_of(const struct route *route, const struct exchange *x) {
    if (route && route->dialect) return route->dialect;
    return exchange_header(x, "anthropic-version") ? &messages_dialect : &chat_dialect;
}

void router_handle(void *context, struct exchange *x) {
    struct router *router = context;
    const struct route *route = find_route(str_of(exchange_path(x)));
    struct refusal refusal = {0};
    bool welcome = guard_check_origin(&router->guard, x, &refusal);
    if (welcome && exchange_method(x) == METHOD_OPTIONS) { /* a browser's preflight, which carries no key */
        served_log(router->served, x, 204, "");
        exchange_reply(x, 204, NULL, STR(""));
    } else if (!welcome || !admit(router, route, x, &refusal)) {
        served_refuse(router->served, x, dialect_of(route, x), &refusal);
    } else if (route->page) {
        show_page(router->served, route, x);
    } else {
        turn_start(router->served, router->crew, x, route->dialect, route->service);
    }
}
