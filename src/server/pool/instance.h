/* The server's hold on one worker process: jobs go in, and their events come back on the event loop. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

#include "server/ask.h"
#include "server/pool/wire.h"

/* A job's place with an instance. It hears `accepted` and then `token` until an event finishes it, or else `failed` at
 * any time. The instance has let go of it by the last of those calls. */
struct ticket {
    void (*accepted)(void *context);
    void (*token)(void *context, const struct token_event *event);
    void (*failed)(void *context, const struct refusal *refusal);
    void *context;

    struct instance *instance; /* NULL unless one holds it */
    int64_t job;
    TAILQ_ENTRY(ticket) link;
};

enum instance_state { INSTANCE_LOADING, INSTANCE_READY, INSTANCE_FAILED };

/* Others only read it. */
struct instance {
    enum instance_state state;
    int pid;
    struct capacity capacity; /* once it is ready */
    struct engine_stats stats;
    struct error fault; /* once it has failed */
    int64_t n_jobs;     /* submitted so far */
    int n_tickets;

    TAILQ_HEAD(, ticket) tickets;
    struct bufferevent *writer; /* owns the socket */
    struct event *reader;
    struct inbox inbox;
    void (*changed)(void *context); /* told of each new state */
    void *context;
};

struct instance *instance_start(struct event_base *loop, const char *path, const struct runner_options *options,
                                void (*changed)(void *context), void *context, struct error *err);

/* Ends the process and frees. A ready one may tidy up first if `patient`, and it is an error if it then fails. */
bool instance_stop(struct instance *instance, bool patient, struct error *err); /* accepts NULL */

/* The instance must be ready. `job` is from wire_add_job(). */
void instance_submit(struct instance *instance, struct ticket *ticket, struct str job);
void ticket_cancel(struct ticket *ticket); /* it hears no more; does nothing unless an instance holds it */
