/* ridge serve: the HTTP server. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/file.h"
#include "cli/load.h"
#include "server/server.h"

enum { MAX_PARALLEL = 512, MAX_CHUNK = 1 << 16, DAY_SECONDS = 24 * 60 * 60 };

static void show_address(const char *url) {
    printf("Listening on %s\n", url);
    fflush(stdout);
}

static void log_line(const char *line) {
    char now[32];
    strftime(now, sizeof now, "%F %T", localtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    fprintf(stderr, "%s %s\n", now, line);
}

static void parse(struct call *call, struct llm_options *load, struct server_options *server) {
    struct guard *guard = &server->guard;
    bool keyless = false;
    const struct option options[] = {
        {"--host", "ADDRESS", "where to listen (127.0.0.1)", option_text, &guard->address},
        {"--port", "N", "0 picks a free one (8080)", option_int, &server->port, 0, UINT16_MAX},
        {"--api-key", "KEY", "what clients must send (RIDGE_API_KEY, or none)", option_text, &guard->key},
        {"--no-api-key", NULL, "listen beyond this machine without a key", option_flag, &keyless},
        {"--allow-host", "NAME,...", "names that clients may call this server by, or *", option_text, &guard->hosts},
        {"--allow-origin", "URL,...", "web pages that may call it, or *", option_text, &guard->origins},
        {"--parallel", "N", "requests that run at once (up to 16 on a CPU, 32 on a GPU)", option_int,
         &load->runner.engine.slots, 1, MAX_PARALLEL},
        {"--queue", "N", "further requests that may wait (256)", option_int, &server->queue, 0, HTTP_MAX_CONNECTIONS},
        {"--chunk", "N", "prompt tokens computed between steps (64 on a CPU, 1024 on a GPU)", option_int,
         &load->runner.engine.chunk_rows, 1, MAX_CHUNK},
        {"--idle", "SECONDS", "when to close a connection that sends or takes nothing (120)", option_int,
         &server->idle_seconds, 1, DAY_SECONDS},
        {"--no-cache", NULL, "compute every prompt from its start", option_flag, &server->no_cache},
        {"--chat-template", "FILE", "a Jinja template to use instead of the model's", option_text,
         &load->template_file},
        LOAD_OPTIONS(load->runner),
        MEMORY_OPTION(load->runner),
    };
    options_parse(call, options, COUNT(options));

    if (guard->key && !*guard->key) wrong_call(call, "--api-key must not be empty");
    if (guard->key && keyless) wrong_call(call, "--api-key and --no-api-key contradict each other");
    const char *inherited = getenv("RIDGE_API_KEY");
    if (!guard->key && !keyless && inherited && *inherited) guard->key = inherited;
    if (!guard->key && !keyless && !httpd_is_loopback(guard->address))
        wrong_call(call, "--host %.80s is not a loopback address, so give --api-key, or --no-api-key to let anyone in",
                   guard->address);
}

/* A hub id as it is, and a path by its last component. The caller frees it. */
static char *model_id(const char *name) {
    if (!file_exists(name)) return format("%s", name);
    int end = (int)strlen(name);
    while (end > 1 && name[end - 1] == '/') end--;
    int begin = end;
    while (begin > 0 && name[begin - 1] != '/') begin--;
    return format("%.*s", end - begin, name + begin);
}

bool command_serve(struct call *call, struct error *err) {
    struct llm_options load = {.runner.serving = true};
    struct server_options server = {.port = 8080,
                                    .guard.address = "127.0.0.1",
                                    .queue = 256,
                                    .idle_seconds = 120,
                                    .listening = show_address,
                                    .log = log_line};
    parse(call, &load, &server);
    char *id = model_id(call->args[0]);
    server.id = id;
    struct llm *llm = load_model(call->args[0], load, err);
    bool ok = llm && server_run(llm, &server, err);
    llm_free(llm);
    free(id);
    return ok;
}
