/* Finding a model: a local path, or a Hugging Face repository in the cache that Python's tools also use. */
#pragma once

#include "base/error.h"

enum hub_need {
    HUB_SETTINGS, /* config.json and the other small files */
    HUB_WEIGHTS,  /* those, the tokenizer and the weights */
};

/* Called often while a file downloads, and a last time with done == total. */
typedef void hub_progress(void *context, const char *file, int64_t done, int64_t total);

struct hub_options {
    enum hub_need need;
    bool refresh;           /* ask the hub for a newer revision even if a whole one is cached */
    hub_progress *progress; /* may be NULL */
    void *context;
};

/* Returns the local path of MODEL, which the caller frees. An existing path is itself. A hub id is its snapshot folder,
 * after downloading what is missing; a cached one needs no network. */
char *hub_resolve(const char *model, const struct hub_options *options, struct error *err);
