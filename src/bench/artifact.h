/* How a record names a model's files without saying whose they are. */
#pragma once

#include "base/json.h"

/* Adds "model", "revision" and "digest" for the model that the user called `name`, whose files are at `path`. */
void artifact_describe(json *about, const char *name, const char *path);

/* A JSON string in which the home folder is ~ and every other absolute path is cut to its last component. */
json *text_without_paths(const char *text);
