#include "engine/cache/forks.h"

#include <stdlib.h>

enum { LEAST_INTERVAL = 2048, MOST_INTERVALS = 8 };

void forks_add(struct forks *forks, int pos, bool major) {
    int at = 0;
    while (at < forks->n && forks->at[at].pos < pos) at++;
    if (at < forks->n && forks->at[at].pos == pos) {
        forks->at[at].major |= major;
    } else if (pos > 0 && forks->n < MAX_FORKS) {
        for (int i = forks->n++; i > at; i--) forks->at[i] = forks->at[i - 1];
        forks->at[at] = (struct fork){pos, major};
    }
}

bool forks_has_major(const struct forks *forks, int pos) {
    for (int i = 0; i < forks->n; i++)
        if (forks->at[i].pos == pos) return forks->at[i].major;
    return false;
}

static void add_minor_if_alone(struct forks *forks, int pos) {
    for (int i = 0; i < forks->n; i++)
        if (abs(forks->at[i].pos - pos) < FORK_NEAR) return;
    if (pos >= FORK_NEAR) forks_add(forks, pos, false);
}

struct forks forks_complete(const struct forks *named, int n_prompt) {
    struct forks all = {0};
    int last = n_prompt - 1, interval = LEAST_INTERVAL;
    for (int i = 0; i < named->n; i++)
        if (named->at[i].major) forks_add(&all, MIN(named->at[i].pos, last), true);
    if (!all.n || all.at[all.n - 1].pos <= last - FORK_NEAR) forks_add(&all, last, true);

    for (int i = 0; i < named->n; i++)
        if (!named->at[i].major) add_minor_if_alone(&all, MIN(named->at[i].pos, last));
    while (last / interval > MOST_INTERVALS) interval *= 2;
    for (int pos = interval; pos < last; pos += interval) add_minor_if_alone(&all, pos);
    return all;
}
