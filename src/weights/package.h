/* A model's small files, such as config.json, whichever way the model is kept: as a folder, as an Ollama manifest, or
 * as a GGUF file, whose metadata stands in for them. */
#pragma once

#include "base/buf.h"
#include "base/json.h"

bool package_is(const char *path); /* one of the three */

/* The file that holds `name`, which the caller frees, or NULL if the model has none. */
char *package_find(const char *model, const char *name);

/* The same, but it is an error if there is none. */
char *package_need(const char *model, const char *name, struct error *err);

/* The content of `name` in the file that was found for it: as an object, or as text after what `out` holds. */
json *package_load(const char *file, const char *name, size_t cap, struct error *err);
bool package_read(const char *file, const char *name, struct buf *out, struct error *err);
