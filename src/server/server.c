#include "server/server.h"

#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "server/routes.h"
#include "server/turn.h"

enum { FAREWELL_SECONDS = 5 }; /* for clients to take the errors, once the engine is lost */

struct server {
    const struct server_options *options;
    struct event_base *loop;
    struct httpd *httpd;
    struct served served;
    struct router router;
    struct event *events[3]; /* two signals, and the crew */
    bool interrupted;
};

static void on_signal(evutil_socket_t number, short what, void *context) {
    struct server *s = context;
    s->interrupted = s->router.draining;
    s->router.draining = true;
    if (s->interrupted) {
        event_base_loopbreak(s->loop);
        return;
    }
    if (s->served.n_turns) s->options->log("finishing the open requests; a second signal ends them");
    httpd_drain(s->httpd);
}

static void on_prepared(evutil_socket_t descriptor, short what, void *crew) {
    turn_resume(crew_take(crew));
}

static void on_instance_changed(void *context) {
    struct server *s = context;
    if (s->served.instance->state == INSTANCE_FAILED) {
        httpd_drain(s->httpd);
        event_base_loopexit(s->loop, &(struct timeval){FAREWELL_SECONDS});
        return;
    }
    const struct capacity *capacity = &s->served.instance->capacity;
    s->served.capacity = *capacity;
    struct error line;
    error_set(&line, "%s is ready on %s, with a context of %d tokens and %d requests at once", s->served.id,
              capacity->device, capacity->context, capacity->slots);
    s->options->log(line.text);
}

static void announce(const struct server *s) {
    const char *host = s->options->guard.address;
    bool bracket = strchr(host, ':');
    char *url = format("http://%s%s%s:%d", bracket ? "[" : "", host, bracket ? "]" : "", httpd_port(s->httpd));
    s->options->listening(url);
    free(url);
}

static bool start(struct server *s, const struct llm *llm, struct error *err) {
    const struct server_options *o = s->options;
    struct httpd_options httpd = {o->guard.address, o->port, o->idle_seconds, router_handle, &s->router};
    s->httpd = httpd_listen(s->loop, &httpd, err);
    if (!s->httpd) return false;
    s->served.instance = instance_start(s->loop, llm->path, &llm->options, on_instance_changed, s, err);
    struct crew *crew = s->router.crew = s->served.instance ? crew_create(err) : NULL;
    if (!crew) return false;
    s->events[0] = evsignal_new(s->loop, SIGTERM, on_signal, s);
    s->events[1] = evsignal_new(s->loop, SIGINT, on_signal, s);
    s->events[2] = event_new(s->loop, crew_descriptor(crew), EV_READ | EV_PERSIST, on_prepared, crew);
    for (int i = 0; i < COUNT(s->events); i++) event_add(s->events[i], NULL);
    announce(s);
    return true;
}

static bool serve(struct server *s, struct error *err) {
    if (event_base_dispatch(s->loop) < 0) return fail(err, "the event loop has failed");
    if (s->served.instance->state == INSTANCE_FAILED) return fail(err, "%s", s->served.instance->fault.text);
    return !s->interrupted || fail(err, "stopped by a second signal, before the open requests had finished");
}

bool server_run(const struct llm *llm, const struct server_options *options, struct error *err) {
    struct server s = {.options = options,
                       .loop = event_base_new(),
                       .served = {.id = options->id,
                                  .codec = llm->codec,
                                  .form = codec_call_form(llm->codec),
                                  .cold = options->no_cache,
                                  .random_weights = llm->options.model.random_weights,
                                  .created = time(NULL),
                                  .log = options->log},
                       .router = {.guard = options->guard, .served = &s.served, .queue = options->queue}};
    if (!s.loop) return fail(err, "cannot start an event loop");
    bool ok = start(&s, llm, err) && serve(&s, err);
    for (int i = 0; i < COUNT(s.events); i++)
        if (s.events[i]) event_free(s.events[i]);
    httpd_free(s.httpd); /* which leaves only turns that the crew has, all unwanted */
    crew_free(s.router.crew, turn_resume);
    ok = instance_stop(s.served.instance, ok, err) && ok;
    event_base_free(s.loop);
    return ok;
}
