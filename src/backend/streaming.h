/* Which linears lie on the host under `streamed_ops` in struct limits.
 *
 * Consecutive linears of one input may share a kernel, so they are streamed together and count as one. Those that are
 * chosen are spread evenly over the layers, so that the others run while they are copied, and a greater count only adds
 * to them. SwiGLU's come last: they are the largest, and the buffers on the device must hold the largest one. */
#pragma once

#include "backend/backend.h"

int streaming_most(const struct program *p); /* the `streamed_ops` that takes every linear of the layers */

/* Returns whether each op is streamed, for the caller to free. */
bool *streaming_choose(const struct program *p, const struct limits *limits);

/* Returns whether an op is a linear that is streamed together with the op before it. */
bool streaming_joins(const struct program *p, int op);
