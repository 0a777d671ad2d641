#include "server/pool/instance.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/platform.h"
#include "server/pool/worker.h"

static void send_frame(struct instance *instance, enum frame_kind kind, int64_t job, struct str parts) {
    struct buf frame = {.cap = SIZE_MAX};
    wire_add_frame(&frame, kind, job, parts);
    bufferevent_write(instance->writer, frame.p, frame.n);
    buf_free(&frame);
}

static void let_go(struct instance *instance, struct ticket *ticket) {
    TAILQ_REMOVE(&instance->tickets, ticket, link);
    instance->n_tickets--;
    ticket->instance = NULL;
}

static void fail_ticket(struct instance *instance, struct ticket *ticket, enum refusal_kind kind,
                        const struct error *why) {
    let_go(instance, ticket);
    ticket->failed(ticket->context, &(struct refusal){kind, *why});
}

/* Waits for the process, and says how it ended unless that was well. */
static bool reap(struct instance *instance, struct error *err) {
    int status = 0;
    while (waitpid(instance->pid, &status, 0) < 0 && errno == EINTR) continue;
    if (WIFSIGNALED(status))
        return fail(err, "the engine's process was ended by signal %d (%s)", WTERMSIG(status),
                    strsignal(WTERMSIG(status)));
    return !WEXITSTATUS(status) || fail(err, "the engine's process ended with status %d", WEXITSTATUS(status));
}

static void take_loss(struct instance *instance) {
    event_del(instance->reader);
    struct error how = {"the engine's process has ended"};
    reap(instance, &how);
    if (!instance->fault.text[0]) instance->fault = how;
    instance->state = INSTANCE_FAILED;
    instance->stats = (struct engine_stats){.preemptions = instance->stats.preemptions};
    while (instance->n_tickets)
        fail_ticket(instance, TAILQ_FIRST(&instance->tickets), REFUSED_UNAVAILABLE, &instance->fault);
    instance->changed(instance->context);
}

/* The jobs that run are the oldest, so the search is short. */
static void pass_to_ticket(struct instance *instance, struct frame *frame) {
    struct ticket *ticket = TAILQ_FIRST(&instance->tickets);
    while (ticket && ticket->job != frame->job) ticket = TAILQ_NEXT(ticket, link);
    if (!ticket) return; /* it was cancelled */
    if (frame->kind == FRAME_ACCEPTED) ticket->accepted(ticket->context);
    else if (frame->kind == FRAME_REFUSED) fail_ticket(instance, ticket, REFUSED_INVALID, wire_take(&frame->parts));
    else {
        const struct token_event *event = wire_take(&frame->parts);
        if (event->finish) let_go(instance, ticket);
        ticket->token(ticket->context, event);
    }
}

static void take_frame(struct instance *instance, struct frame *frame) {
    switch (frame->kind) {
    case FRAME_READY:
        instance->capacity = *(const struct capacity *)wire_take(&frame->parts);
        instance->state = INSTANCE_READY;
        instance->changed(instance->context);
        break;
    case FRAME_FAULT: instance->fault = *(const struct error *)wire_take(&frame->parts); break;
    case FRAME_STATS: instance->stats = *(const struct engine_stats *)wire_take(&frame->parts); break;
    default: pass_to_ticket(instance, frame);
    }
}

static void on_readable(evutil_socket_t socket, short what, void *context) {
    struct instance *instance = context;
    if (!wire_receive(&instance->inbox, socket)) take_loss(instance);
    for (struct frame frame; wire_next(&instance->inbox, &frame);) take_frame(instance, &frame);
}

struct instance *instance_start(struct event_base *loop, const char *path, const struct runner_options *options,
                                void (*changed)(void *context), void *context, struct error *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) {
        error_set(err, "cannot make a socket for the engine: %s", strerror(errno));
        return NULL;
    }
    for (int i = 0; i < 2; i++) evutil_make_socket_closeonexec(ends[i]);
    int pid = platform_spawn_self((char *[]){"ridge", WORKER_COMMAND, NULL}, ends[1], STDIN_FILENO, err);
    close(ends[1]);
    if (!pid) {
        close(ends[0]);
        return NULL;
    }
    evutil_make_socket_nonblocking(ends[0]);
    struct instance *instance = allocate(1, sizeof *instance);
    *instance = (struct instance){.pid = pid,
                                  .writer = bufferevent_socket_new(loop, ends[0], BEV_OPT_CLOSE_ON_FREE),
                                  .reader = event_new(loop, ends[0], EV_READ | EV_PERSIST, on_readable, instance),
                                  .changed = changed,
                                  .context = context};
    TAILQ_INIT(&instance->tickets);
    event_add(instance->reader, NULL);
    bufferevent_set_max_single_write(instance->writer, 1 << 20); /* the worker reads only between steps */

    struct buf parts = {.cap = SIZE_MAX};
    wire_add_model(&parts, path, options);
    send_frame(instance, FRAME_OPEN, 0, buf_str(&parts));
    buf_free(&parts);
    return instance;
}

bool instance_stop(struct instance *instance, bool patient, struct error *err) {
    if (!instance) return true;
    assert(!instance->n_tickets);
    bool ok = true;
    if (instance->state == INSTANCE_READY && patient) {
        shutdown(bufferevent_getfd(instance->writer), SHUT_RDWR);
        ok = reap(instance, err);
    } else if (instance->state != INSTANCE_FAILED) {
        kill(instance->pid, SIGKILL);
        reap(instance, &instance->fault);
    }
    event_free(instance->reader);
    bufferevent_free(instance->writer);
    free(instance->inbox.bytes);
    free(instance);
    return ok;
}

void instance_submit(struct instance *instance, struct ticket *ticket, struct str job) {
    assert(instance->state == INSTANCE_READY);
    ticket->instance = instance;
    ticket->job = ++instance->n_jobs;
    TAILQ_INSERT_TAIL(&instance->tickets, ticket, link);
    instance->n_tickets++;
    send_frame(instance, FRAME_JOB, ticket->job, job);
}

void ticket_cancel(struct ticket *ticket) {
    if (!ticket->instance) return;
    send_frame(ticket->instance, FRAME_CANCEL, ticket->job, STR(""));
    let_go(ticket->instance, ticket);
}
