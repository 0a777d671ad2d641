/* The CPU's thread team: a parallel for with guided self-scheduling and work stealing, whose threads spin, yield and
 * then sleep. */
#include "backend/cpu/team.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/platform.h"

/* A waiting thread spins through the gaps between loops, then lets others have its core, and sleeps once the step seems
 * to be over. With these times, 8 threads on 2 cores decode as fast as 2 do. */
#define SPIN_SECONDS 20e-6
#define YIELD_SECONDS 500e-6

/* A number that threads wait to see above zero. */
struct signal {
    char before[128]; /* with `after`, keeps other data off the cache line that is being watched */
    atomic_int value, sleepers;
    char after[128];
    pthread_mutex_t lock;
    pthread_cond_t raised;
};

/* Claims on one counter take turns, so each group of threads has a queue with its own share of a loop's tasks. When
 * that is empty they steal from the others. */
enum { QUEUE_THREADS = 8 };

struct member {
    char before[128];
    atomic_long claimed; /* the last loop whose run for this thread was taken, counted as own_loops does */
    const struct idle_work *idle_work;
    int turn; /* of that, or -1 once it is done */
};

struct team {
    /* The current loop. It is read only by a thread that holds one of its tasks, and so cannot change meanwhile. */
    team_body *body; /* NULL tells the helpers to leave */
    void *context;
    int n, own_tasks;

    atomic_long own_loops; /* how many have had runs for each thread */
    _Atomic(const struct idle_work *) idle_work;
    struct member *members; /* [threads] */
    int threads, n_helpers, n_queues;
    atomic_int next_thread;
    pthread_t *helpers;
    struct signal finished; /* counts up to 1 as tasks are done */
    struct signal queues[]; /* tasks that nobody has taken; late claims push them below zero */
};

#if defined(__x86_64__)
enum { FLUSH_DENORMALS = 0x8040 }; /* MXCSR's FTZ and DAZ */

static uint64_t float_mode(void) {
    return __builtin_ia32_stmxcsr();
}

static void set_float_mode(uint64_t mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}

static void relax(void) {
    __builtin_ia32_pause();
}
#elif defined(__aarch64__)
enum { FLUSH_DENORMALS = 1 << 24 }; /* FPCR's FZ */

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}

static void relax(void) {
    __asm__ volatile("yield");
}
#else
enum { FLUSH_DENORMALS = 0 };
#define float_mode() 0
#define set_float_mode(mode) (void)(mode)
#define relax() (void)0
#endif

static void signal_wait(struct signal *s) {
    if (s->value > 0) return;
    double start = clock_seconds(), waited = 0;
    while (waited < YIELD_SECONDS) {
        for (int i = 0; i < 16; i++) {
            if (s->value > 0) return;
            relax();
        }
        if (waited > SPIN_SECONDS) sched_yield();
        waited = clock_seconds() - start;
    }
    pthread_mutex_lock(&s->lock);
    s->sleepers++;
    while (s->value <= 0) pthread_cond_wait(&s->raised, &s->lock);
    s->sleepers--;
    pthread_mutex_unlock(&s->lock);
}

/* Wakes any sleeping threads. Call it after a write that raised the value. */
static void signal_wake(struct signal *s) {
    if (!s->sleepers) return;
    pthread_mutex_lock(&s->lock);
    pthread_mutex_unlock(&s->lock);
    pthread_cond_broadcast(&s->raised);
}

static void signal_set(struct signal *s, int value) {
    s->value = value;
    signal_wake(s);
}

static void run_tasks(team_body *body, void *context, int first, int end, int thread) {
    uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_DENORMALS);
    body(context, first, end, thread);
    set_float_mode(mode);
}

/* Returns the first of the current loop's tasks that a queue holds. */
static int queue_start(const struct team *t, int queue) {
    int first = t->own_tasks * t->threads;
    return first + (int)((int64_t)(t->n - first) * queue / t->n_queues);
}

/* Has `thread` do the run that belongs to `owner`, unless it has been taken. Returns how many tasks it did. */
static int take_own_run(struct team *t, int owner, int thread) {
    long loop = t->own_loops, last = t->members[owner].claimed;
    if (last >= loop || !atomic_compare_exchange_strong(&t->members[owner].claimed, &last, loop)) return 0;
    run_tasks(t->body, t->context, owner * t->own_tasks, (owner + 1) * t->own_tasks, thread);
    return t->own_tasks;
}

/* Takes tasks until none is left, and only then counts them as done. Returns false if the team is being freed. */
static bool work(struct team *t, int thread) {
    int done = take_own_run(t, thread, thread);
    for (int i = 0; i < t->n_queues; i++) {
        int queue = (thread + i) % t->n_queues;
        struct signal *unclaimed = &t->queues[queue];
        for (int left; (left = unclaimed->value) > 0;) {
            int n = DIV_UP(left * t->n_queues, 2 * t->threads);
            left = atomic_fetch_sub(&unclaimed->value, n);
            if (left <= 0) break;
            if (!t->body) return signal_set(unclaimed, 1), false; /* so that the next helper hears it too */
            int first = queue_start(t, queue + 1) - left;
            n = MIN(n, left);
            run_tasks(t->body, t->context, first, first + n, thread);
            done += n;
        }
    }
    /* The caller takes any run that is left, and a helper those of the threads that share its queue. */
    for (int owner = thread % t->n_queues; t->threads >= LARGE_TEAM && owner < t->threads;
         owner += thread ? t->n_queues : 1)
        done += take_own_run(t, owner, thread);
    if (done && atomic_fetch_add(&t->finished.value, done) + done > 0) signal_wake(&t->finished);
    return true;
}

static void wait_for_loop(struct team *t, int thread) {
    struct signal *queue = &t->queues[thread % t->n_queues];
    struct member *self = &t->members[thread];
    const struct idle_work *idle = t->idle_work;
    if (idle != self->idle_work) self->idle_work = idle, self->turn = 0;
    while (idle && self->turn >= 0 && queue->value <= 0)
        self->turn = idle->run(idle, thread, self->turn) ? self->turn + 1 : -1;
    signal_wait(queue);
}

static void *help(void *team) {
    struct team *t = team;
    int thread = ++t->next_thread;
    do wait_for_loop(t, thread);
    while (work(t, thread));
    return NULL;
}

int team_own_tasks(const struct team *t, int n) {
    return t->threads < LARGE_TEAM ? 0 : n / (2 * t->threads);
}

void team_set_idle_work(struct team *t, const struct idle_work *work) {
    if (t->threads >= LARGE_TEAM) t->idle_work = work;
}

static void post(struct team *t, int n, team_body *body, void *context) {
    t->body = body;
    t->context = context;
    t->n = n;
    t->own_tasks = team_own_tasks(t, n);
    t->finished.value = 1 - n;
    if (t->own_tasks) t->own_loops++;
    for (int i = 0; i < t->n_queues; i++) signal_set(&t->queues[i], queue_start(t, i + 1) - queue_start(t, i));
}

void team_run(struct team *t, int n, team_body *body, void *context) {
    if (n > 1 && t->threads > 1) {
        post(t, n, body, context);
        work(t, 0);
        signal_wait(&t->finished);
    } else if (n) {
        run_tasks(body, context, 0, n, 0);
    }
}

struct team *team_create(int threads, struct error *err) {
    int n_queues = DIV_UP(threads, QUEUE_THREADS);
    struct team *t = allocate(1, sizeof *t + n_queues * sizeof *t->queues);
    t->finished = (struct signal){.lock = PTHREAD_MUTEX_INITIALIZER, .raised = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < n_queues; i++) t->queues[i] = t->finished;
    t->n_queues = n_queues;
    t->threads = threads;
    t->members = allocate(threads, sizeof *t->members);
    t->helpers = allocate(threads, sizeof *t->helpers);
    for (; t->n_helpers < threads - 1; t->n_helpers++) {
        int problem = thread_start(&t->helpers[t->n_helpers], help, t);
        if (!problem) continue;
        error_set(err, "cannot start %d threads (%s); ask for fewer with --threads", threads, strerror(problem));
        team_free(t);
        return NULL;
    }
    return t;
}

void team_free(struct team *t) {
    if (!t) return;
    post(t, t->n_queues, NULL, NULL);
    while (t->n_helpers) pthread_join(t->helpers[--t->n_helpers], NULL);
    free(t->helpers);
    free(t->members);
    free(t);
}
