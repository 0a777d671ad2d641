/* Files and folders for this user alone. Errors name the path. */
#pragma once

#include "base/error.h"
#include "base/str.h"

/* Writes the parts to a new file that only this user can read, and then gives it the path: a reader, or a crash of this
 * process, sees the old file or the whole new one. */
bool file_replace(const char *path, const struct str *parts, int n, struct error *err);

/* Makes the folder and those that lead to it, if need be. Fails if another user owns it or may write to it. */
bool file_make_private_folder(const char *path, struct error *err);
