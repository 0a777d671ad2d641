/* One-off parallel loops, for loading. It starts threads, so it has no place in a step. */
#pragma once

/* Calls body(context, i) once for each i in [0, n), on up to `threads` threads, the caller's among them. */
void parallel_for(int threads, int n, void (*body)(void *context, int i), void *context);
