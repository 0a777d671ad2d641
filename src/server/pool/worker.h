/* The process that runs one instance of a model for the server. It speaks wire.h on its standard input, a socket. */
#pragma once

#include "base/error.h"

#define WORKER_COMMAND "--worker" /* the one argument that it is started with */

/* Returns when the server closes the socket, or with false after sending it a FAULT. */
bool worker_run(void (*warn)(const char *text));
