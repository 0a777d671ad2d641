/* ridge serve: the HTTP server. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/escape.h"
#include "cli/cache.h"
#include "cli/serve_benchmark.h"
#include "cli/settings.h"
#include "server/server.h"

enum { DAY_SECONDS = 24 * 60 * 60, MAX_KEY_BYTES = 4096 };

#define USUAL_DISK_BYTES ((size_t)20 << 30)

struct serve {
    struct catalogue catalogue;
    struct path cache_folder;
    const char *key_file; /* or NULL */
};

static void show_address(const char *url) {
    printf("Listening on %s\n", url);
    fflush(stdout);
}

static void log_line(const char *line) {
    char now[32];
    strftime(now, sizeof now, "%F %T", localtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    fprintf(stderr, "%s %s\n", now, escaped(line).text);
}

static void parse(struct call *call, struct serve *serve, struct server_options *server) {
    struct serving_config *usual = &serve->catalogue.usual;
    struct cache_options *cache = &usual->load.runner.engine.cache;
    struct pool_options *pool = &server->pool;
    int route = 0;
    struct guard *guard = &server->guard;
    bool keyless = false;
    const struct option options[] = {
        {"--host", "ADDRESS", "where to listen (127.0.0.1)", option_text, &guard->address},
        {"--port", "N", "0 picks a free one (8080)", option_int, &server->port, 0, UINT16_MAX},
        {"--api-key", "KEY", "what clients must send (RIDGE_API_KEY, or none)", option_text, &guard->key},
        {"--api-key-file", "FILE", "a file with that key, which SIGHUP reads again", option_text, &serve->key_file},
        {"--no-api-key", NULL, "listen beyond this machine without a key", option_flag, &keyless},
        {"--allow-host", "NAME,...", "names that clients may call this server by, or *", option_text, &guard->hosts},
        {"--allow-origin", "URL,...", "web pages that may call it, or *", option_text, &guard->origins},
        {"--allow-manage", NULL, "let Ollama's clients pull and delete models; offers every download", option_flag,
         &server->allows_manage},
        {"--settings", "FILE", "aliases, and options and defaults for each model", option_text,
         &serve->catalogue.settings_file},
        {"--queue", "N", "requests that may wait for their turn (256)", option_int, &server->queue, 0,
         HTTP_MAX_CONNECTIONS},
        {"--idle", "SECONDS", "when to close a connection that sends or takes nothing (120)", option_int,
         &server->idle_seconds, 1, DAY_SECONDS},
        {"--stall", "SECONDS", "when to restart an instance that makes no progress (60)", option_int,
         &pool->stall_seconds, 1, DAY_SECONDS},
        {"--unload-after", "SECONDS", "when to unload an idle model that is not named or pinned; 0 for never (900)",
         option_int, &pool->unload_seconds, 0, DAY_SECONDS},
        {"--route", "prefix|round-robin", "whether a prompt goes back to the replica that has its start (prefix)",
         option_choice, &route},
        {"--no-cache", NULL, "compute every prompt from its start", option_flag, &pool->no_cache},
        CACHE_FOLDER_OPTION(serve->cache_folder),
        {"--cache-size", "SIZE", "the most that folder may hold; 0 keeps prompts off the disk (20G)",
         option_size_or_zero, &cache->disk_bytes},
        {"--cache-ram", "SIZE",
         "host memory for what an instance's GPU has cached (a share of a quarter of what is free)",
         option_size_or_zero, &cache->host_bytes},
        SERVING_OPTIONS(*usual),
        ROUTING_OPTION(usual->load.runner),
        {"--memory", "SIZE", "most memory of a device for all models, as in 8G (what is free)", option_size,
         &pool->memory},
    };
    options_parse(call, options, COUNT(options));
    pool->round_robin = route;

    const char *colon = strchr(guard->address, ':'); /* IPv6 has several */
    if (colon && !strchr(colon + 1, ':')) usage_error(call, "--host takes only an address; give the port with --port");
    if (guard->key && !*guard->key) usage_error(call, "--api-key must not be empty");
    if (guard->key && keyless) usage_error(call, "--api-key and --no-api-key contradict each other");
    if (serve->key_file && (guard->key || keyless))
        usage_error(call, "--api-key-file contradicts %s", keyless ? "--no-api-key" : "--api-key");
    const char *inherited = getenv("RIDGE_API_KEY");
    if (!guard->key && !keyless && inherited && *inherited) guard->key = inherited;
    if (!guard->key && !serve->key_file && !keyless && !httpd_is_loopback(guard->address))
        usage_error(call, "--host %.80s is not a loopback address, so give --api-key, or --no-api-key to let anyone in",
                    guard->address);
}

/* Sets *key from --api-key-file, if that was given. */
static bool read_key_file(struct serve *serve, const char **key, struct error *err) {
    if (!serve->key_file) return true;
    struct buf text = {.cap = MAX_KEY_BYTES};
    bool ok = load_text_or_nothing(serve->key_file, &text, err);
    buf_cut(&text, str_trim_end(buf_str(&text)).n);
    const char *line = str_trim_start(buf_str(&text)).p;
    if (ok && (!*line || strpbrk(line, "\r\n"))) ok = fail(err, "%s must hold one key, on one line", serve->key_file);
    if (ok) *key = catalogue_intern(&serve->catalogue, line);
    buf_free(&text);
    return ok || fail_in(err, "--api-key-file");
}

/* Logs the models that can be asked for. With none named, nothing loads until the first request, and the log would be
 * empty. */
static void log_models(const struct catalogue *c) {
    struct error line = {"no model is on this disk; `ridge pull MODEL` downloads one"};
    for (int i = 0; i < c->n; i++) error_set(&line, "%s %s", i ? line.text : "models on offer:", c->configs[i].id);
    log_line(line.text);
}

static bool scan(void *context, bool reload, struct scan_result *out) {
    struct serve *serve = context;
    struct catalogue *c = &serve->catalogue;
    struct error err;
    if (!reload && !catalogue_is_outdated(c)) return false;
    bool ok = reload ? read_key_file(serve, &out->key, &err) && catalogue_rebuild(c, BUILD_FOR_SETTINGS, &err)
                     : catalogue_rebuild(c, BUILD_FOR_DISK, &err);
    out->configs = c->configs;
    out->n_configs = c->n;
    if (ok) return true;
    error_prefix(&err, reload ? "the old settings stay" : "the models on offer stay as they are");
    log_line(err.text);
    return false;
}

bool command_serve(struct call *call, struct error *err) {
    struct serve serve = {.catalogue.usual = {.load.runner.engine.serving = true,
                                              .replicas = 1,
                                              .sampling = reply_options_default().sampling,
                                              .think = THINK_DEFAULT},
                          .cache_folder = usual_cache_folder()};
    struct catalogue *c = &serve.catalogue;
    struct server_options server = {.port = 8080,
                                    .guard.address = "127.0.0.1",
                                    .queue = 256,
                                    .idle_seconds = 120,
                                    .pool = {.stall_seconds = 60, .unload_seconds = 900, .log = log_line},
                                    .source = {.scan = scan, .context = &serve},
                                    .listening = show_address,
                                    .benchmark = serve_benchmark};
    c->usual.load.runner.engine.cache = (struct cache_options){
        .host_bytes = USUAL_HOST_BYTES, .disk_bytes = USUAL_DISK_BYTES, .folder = serve.cache_folder.text};
    parse(call, &serve, &server);
    c->usual.load.runner.engine.cache.off = server.pool.no_cache;
    c->memory = server.pool.memory;
    c->listing = !call->n_args ? LIST_ALL : server.allows_manage ? LIST_DOWNLOADS : LIST_NONE;
    server.source.follows_disk = c->listing != LIST_NONE;
    bool ok = read_key_file(&serve, &server.guard.key, err) && catalogue_start(c, call->args, call->n_args, err);
    if (ok && server.source.follows_disk) log_models(c);
    server.configs = c->configs;
    server.n_configs = c->n;
    ok = ok && server_run(&server, err);
    catalogue_free(c);
    return ok;
}
