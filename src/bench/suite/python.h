/* Runs a program that a model wrote, with python3, in a folder of its own and under limits of time, memory and file
 * size. That stops accidents and is no sandbox: the program has the user's rights. */
#pragma once

#include "base/error.h"

/* Fails unless the program runs to its last line. */
bool python_run(const char *program, struct error *err);
