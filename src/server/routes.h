/* Which requests are let in, and what answers each. */
#pragma once

#include "server/crew.h"
#include "server/guard.h"
#include "server/served.h"

struct router {
    struct guard guard;
    struct served *served;
    struct crew *crew;
    int queue; /* requests that may wait for a slot */
    bool draining;
};

void router_handle(void *router, struct exchange *x); /* for struct httpd_options */
