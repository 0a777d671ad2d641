/* The life of one POST: prepared by the crew, run by the instance, parsed and written in its dialect as tokens come.
 * A turn frees itself when its reply ends or its client hangs up. */
#pragma once

#include "server/crew.h"
#include "server/pages.h"

/* With a `service`, that answers it, and the dialect only words a refusal. */
void turn_start(struct served *served, struct crew *crew, struct exchange *x, const struct dialect *dialect,
                service_call *service);

void turn_resume(struct task *task); /* for each task that the crew hands back */
