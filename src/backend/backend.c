/* Turns a --device name into a back end. */
#include "backend/backend.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/platform.h"

/* CUDA lives in a module, so that one binary also starts on machines with no driver. The loader finds it through the
 * run path of this binary or library. It is never unloaded: the CUDA runtime does not survive that. */
static struct backend *open_cuda_module(const struct backend_options *options, struct error *err) {
    void *module = platform_load_module("libridge-cuda.so");
    backend_opener *open = module ? (backend_opener *)dlsym(module, "cuda_open") : NULL;
    if (open) return open(options, err);
    error_set(err, "cannot load the CUDA back end (%s); it needs CUDA's libraries and a build with -DRIDGE_CUDA=ON",
              dlerror());
    return NULL;
}

static backend_opener *parse_device(const char *name, struct backend_options *options) {
    if (!strcmp(name, "ref") && !options->kernels) return ref_open;
    if (!strcmp(name, "cpu")) return cpu_open;
    if (!strcmp(name, "cuda")) return open_cuda_module;
    if (strncmp(name, "cuda:", 5) != 0) return NULL;
    size_t digits = strspn(name + 5, "0123456789");
    options->index = (int)strtol(name + 5, NULL, 10);
    return digits >= 1 && digits <= 3 && !name[5 + digits] ? open_cuda_module : NULL;
}

struct backend *backend_open(const char *device, int threads, struct error *err) {
    const char *slash = strchr(device, '/');
    struct backend_options options = {.threads = threads ? threads : platform_cores(),
                                      .kernels = slash ? slash + 1 : NULL};
    char *name = format("%.*s", (int)strcspn(device, "/"), device);
    backend_opener *open = parse_device(name, &options);
    free(name);
    if (!open) error_set(err, "no such device; use auto, cpu, cuda, cuda:N or ref");
    struct backend *b = open ? open(&options, err) : NULL;
    if (!b) error_prefix(err, "--device %s", device);
    return b;
}

void backend_close(struct backend *b) {
    if (b) b->calls->close(b);
}
