/* The thread team that runs a step, as a series of parallel loops. The calling thread posts each loop and works on it
 * like the rest. A loop ends when its tasks are done, not when every thread has turned up, so a thread that has lost
 * its core holds up the others only while it holds a task. Tasks run with denormals flushed to zero. */
#pragma once

#include "base/error.h"

/* In a smaller team the threads seldom wait, so they have no runs of their own and no idle work. */
enum { LARGE_TEAM = 5 };

/* Does tasks [first, end). `thread` is below the team's size, and no two calls at one time have the same. */
typedef void team_body(void *context, int first, int end, int thread);

struct team *team_create(int threads, struct error *err);
void team_free(struct team *t); /* accepts NULL */

/* Returns when tasks [0, n) are done. They go out in runs that start long and shrink to one task. */
void team_run(struct team *t, int n, team_body *body, void *context);

/* In a large team each thread starts a loop with a run of its own, from its number times the run's length on, unless it
 * comes so late that another has taken that. Returns the length for a loop of `n` tasks, or 0 if there are none. */
int team_own_tasks(const struct team *t, int n);

/* What helpers do while they wait for a loop, such as prefetching for their own tasks. Each calls `run` with turns from
 * 0 on until it returns false. A turn must be short, and read only what lasts as long as the team. */
struct idle_work {
    bool (*run)(const struct idle_work *work, int thread, int turn);
};

void team_set_idle_work(struct team *t, const struct idle_work *work); /* accepts NULL for none */
