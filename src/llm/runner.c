#include "llm/runner.h"

#include <stdlib.h>
#include <string.h>

struct backend *device_start(const struct runner_options *options, device_starter *start, void *context,
                             struct error *err) {
    const char *device = options->device ? options->device : "auto";
    for (;;) {
        struct backend *backend = backend_open(device, options->threads, err);
        if (!backend || start(context, backend, err)) return backend;
        bool try_cpu = !strcmp(device, "auto") && strcmp(backend->name, "cpu") != 0;
        if (try_cpu) error_prefix(err, "using the CPU, because %s cannot run this model", backend->name);
        backend_close(backend);
        if (!try_cpu) return NULL;
        if (options->warn) options->warn(err->text);
        device = "cpu";
    }
}

struct engine_options runner_engine_options(const struct runner_options *options, const struct model *model) {
    struct engine_options engine = options->engine;
    if (!engine.slots) engine.slots = 1;
    if (!engine.context) engine.context = model->context;
    return engine;
}

struct launch {
    struct runner *runner;
    struct engine_options options;
};

static bool start_engine(void *context, struct backend *backend, struct error *err) {
    struct launch *launch = context;
    launch->runner->engine = engine_open(backend, &launch->runner->model->program, &launch->options, err);
    return launch->runner->engine;
}

static void warn_of_context(const struct runner *runner, const struct runner_options *options) {
    int asked = options->engine.context, granted = engine_context(runner->engine), trained = runner->model->context;
    struct error line;
    if (granted < asked) error_set(&line, "the memory holds a context of only %d tokens, not %d", granted, asked);
    else if (asked > trained)
        error_set(&line, "the model was trained for %d tokens of context, not %d", trained, asked);
    else return;
    options->warn(line.text);
}

struct runner *runner_open(const char *path, const struct runner_options *options, struct error *err) {
    struct runner *runner = allocate(1, sizeof *runner);
    runner->model = model_load(path, &options->model, err);
    if (runner->model) {
        struct launch launch = {runner, runner_engine_options(options, runner->model)};
        runner->backend = device_start(options, start_engine, &launch, err);
    }
    if (!runner->backend) {
        runner_close(runner);
        return NULL;
    }
    if (options->warn) warn_of_context(runner, options);
    return runner;
}

void runner_close(struct runner *runner) {
    if (!runner) return;
    engine_close(runner->engine);
    backend_close(runner->backend);
    model_free(runner->model);
    free(runner);
}
