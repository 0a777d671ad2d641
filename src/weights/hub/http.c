#include "weights/hub/http.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "base/file.h"
#include "weights/hub/cache.h"

enum {
    MAX_TRIES = 4,      /* in a row that bring no new bytes */
    MAX_WAIT = 60,      /* seconds; a hub that asks for a longer pause is not waited for */
    STALL_SECONDS = 30, /* unless HF_HUB_DOWNLOAD_TIMEOUT says otherwise */
    MAX_TOKEN_FILE = 8 << 10,
    MAX_JSON = 64 << 20,
};

struct http {
    CURL *curl; /* one handle, so that connections are reused */
    char *endpoint;
    bool has_token;
    char detail[CURL_ERROR_SIZE];
};

/* One GET, over all its tries. */
struct request {
    struct http *http;
    http_sink *sink;
    void *context;
    struct buf *restarted; /* what the sink fills, if a new try must empty it and start over; or NULL */
    struct buf *next;
    int64_t wanted;   /* the place in the body of the next byte that the sink needs */
    int64_t received; /* the place of the next byte to arrive; -1 before a try's first */
    struct error *err;
};

static long status_of(const struct http *http) {
    long status = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t on_body(char *data, size_t size, size_t n, void *context) {
    struct request *request = context;
    if (request->received < 0) request->received = status_of(request->http) == 206 ? request->wanted : 0;
    size_t known = (size_t)MIN(request->wanted - request->received, (int64_t)n); /* a server may ignore the range */
    request->received += (int64_t)n;
    request->wanted += (int64_t)(n - known);
    return request->sink(request->context, (struct str){data + known, n - known}, request->err) ? n : 0;
}

/* Keeps the query from `Link: <URL?QUERY>; rel="next"`. The rest is dropped, so a link cannot lead the token away. */
static size_t on_header(char *data, size_t size, size_t n, void *context) {
    struct request *request = context;
    if (!request->next || n < 5 || strncasecmp(data, "link:", 5) != 0) return n;
    const char *relation = memmem(data, n, "rel=\"next\"", 10);
    const char *url = NULL;
    for (const char *at = data; relation && at < relation; at++)
        if (*at == '<') url = at;
    const char *end = url ? memchr(url, '>', (size_t)(relation - url)) : NULL;
    const char *query = end ? memchr(url, '?', (size_t)(end - url)) : NULL;
    buf_cut(request->next, 0);
    if (query) buf_add(request->next, (struct str){query + 1, (size_t)(end - query - 1)});
    return n;
}

/* libcurl keeps the token from any other host, port or scheme that a redirect leads to. */
static bool use_token(struct http *http, struct error *err) {
    const char *token = cache_variable("HF_TOKEN"), *space = " \t\r\n";
    struct path path = cache_token_file();
    struct buf saved = {.cap = MAX_TOKEN_FILE};
    bool ok = token || !file_exists(path.text) || file_read(path.text, &saved, err);
    if (!token) token = buf_str(&saved).p;
    token += strspn(token, space);
    char *word = format("%.*s", (int)strcspn(token, space), token);
    http->has_token = *word;
    if (http->has_token) {
        curl_easy_setopt(http->curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(http->curl, CURLOPT_XOAUTH2_BEARER, word);
    }
    free(word);
    buf_free(&saved);
    return ok;
}

static bool configure(struct http *http, struct error *err) {
    const char *timeout = cache_variable("HF_HUB_DOWNLOAD_TIMEOUT"), *authorities = cache_variable("SSL_CERT_FILE");
    long stall = timeout ? strtol(timeout, NULL, 10) : STALL_SECONDS;
    if (stall < 1) return fail(err, "HF_HUB_DOWNLOAD_TIMEOUT must be a number of seconds, not \"%s\"", timeout);
    CURL *curl = http->curl;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "ridge/" RIDGE_VERSION);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, MIN(stall, STALL_SECONDS));
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, stall);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)CURL_MAX_READ_SIZE);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, http->detail);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    if (authorities) curl_easy_setopt(curl, CURLOPT_CAINFO, authorities);
    return use_token(http, err);
}

struct http *http_create(struct error *err) {
    const char *endpoint = cache_variable("HF_ENDPOINT");
    if (!endpoint) endpoint = "https://huggingface.co";
    struct http *http = allocate(1, sizeof *http);
    http->endpoint = format("%.*s", (int)strlen(endpoint) - str_ends(str_of(endpoint), STR("/")), endpoint);
    http->curl = curl_easy_init();
    if (http->curl ? configure(http, err) : fail(err, "libcurl failed to start")) return http;
    http_free(http);
    return NULL;
}

void http_free(struct http *http) {
    if (!http) return;
    curl_easy_cleanup(http->curl);
    free(http->endpoint);
    free(http);
}

static CURLcode try_once(struct request *request) {
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", request->wanted);
    curl_easy_setopt(request->http->curl, CURLOPT_RANGE, request->wanted ? range : NULL);
    request->received = -1;
    return curl_easy_perform(request->http->curl);
}

/* Whether the hub was reached and then stalled or hung up. One that is out of reach is not tried again. */
static bool is_broken_transfer(const struct http *http, CURLcode code) {
    long sent = 0;
    curl_easy_getinfo(http->curl, CURLINFO_REQUEST_SIZE, &sent);
    return code == CURLE_PARTIAL_FILE || code == CURLE_GOT_NOTHING || code == CURLE_RECV_ERROR ||
           code == CURLE_SEND_ERROR || code == CURLE_HTTP2 || code == CURLE_HTTP2_STREAM ||
           (code == CURLE_OPERATION_TIMEDOUT && sent > 0);
}

/* Seconds until the next try, after this many in a row have brought nothing; or -1 to give up. */
static double pause_after(const struct http *http, CURLcode code, int fruitless) {
    long status = status_of(http);
    bool busy = code == CURLE_HTTP_RETURNED_ERROR && (status == 408 || status == 429 || status >= 500);
    curl_off_t asked = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RETRY_AFTER, &asked);
    if (!(busy || is_broken_transfer(http, code)) || fruitless == MAX_TRIES || asked > MAX_WAIT) return -1;
    return MAX((double)asked, 0.125 * ((1 << fruitless) - 1));
}

/* The hub answers 401, not 404, to a stranger who asks for a model that does not exist. */
static const char *meaning_of(long status, bool has_token) {
    switch (status) {
    case 401:
        return has_token ? "the hub rejected the token; check HF_TOKEN"
                         : "the hub has no such model, or it is private or gated; check the name, or set HF_TOKEN";
    case 403: return "the hub denied access; accept the model's terms on its page, and set HF_TOKEN to your token";
    case 404: return "the hub has no such model or file; check the name";
    case 429: return "the hub is limiting requests; wait a few minutes, or set HF_TOKEN for a higher limit";
    default: return status >= 500 ? "the hub failed; try again later" : "the hub refused; check HF_ENDPOINT";
    }
}

static bool explain(const struct http *http, CURLcode code, struct error *err) {
    const char *detail = *http->detail ? http->detail : curl_easy_strerror(code);
    long status = status_of(http);
    if (code == CURLE_WRITE_ERROR) return false; /* the sink has said why */
    if (code == CURLE_HTTP_RETURNED_ERROR)
        return fail(err, "%s (HTTP %ld)", meaning_of(status, http->has_token), status);
    if (is_broken_transfer(http, code)) return fail(err, "the download broke off (%s); run again to resume", detail);
    return fail(err, "cannot reach %s (%s); check the network and HF_ENDPOINT", http->endpoint, detail);
}

static bool get(struct request *request, const char *route) {
    struct http *http = request->http;
    char *url = format("%s/%s", http->endpoint, route);
    curl_easy_setopt(http->curl, CURLOPT_URL, url);
    curl_easy_setopt(http->curl, CURLOPT_WRITEDATA, request);
    curl_easy_setopt(http->curl, CURLOPT_HEADERDATA, request);
    free(url);
    for (int fruitless = 0;;) {
        int64_t before = request->wanted;
        CURLcode code = try_once(request);
        if (code == CURLE_OK) return true;
        if (request->restarted) {
            buf_cut(request->restarted, 0);
            request->wanted = 0;
        }
        fruitless = request->wanted > before ? 0 : fruitless + 1;
        double pause = pause_after(http, code, fruitless);
        if (pause < 0) return explain(http, code, request->err);
        nanosleep(&(struct timespec){(time_t)pause, (long)(pause * 1e9) % 1000000000}, NULL);
    }
}

bool http_get_from(struct http *http, const char *route, int64_t offset, http_sink *sink, void *context,
                   struct error *err) {
    return get(&(struct request){.http = http, .sink = sink, .context = context, .wanted = offset, .err = err}, route);
}

static bool keep_text(void *context, struct str bytes, struct error *err) {
    struct buf *text = context;
    buf_add(text, bytes);
    return !text->overflow || fail(err, "the hub's answer is larger than the limit of %zu bytes", text->cap);
}

bool http_get_json(struct http *http, const char *route, json **out, struct buf *next, struct error *err) {
    struct buf text = {.cap = MAX_JSON};
    struct request request = {http, keep_text, &text, .restarted = &text, .next = next, .err = err};
    *out = NULL;
    if (next) buf_cut(next, 0);
    bool ok = get(&request, route) &&
              (json_parse(buf_str(&text), out, err) ||
               fail(err, "%s did not answer with JSON; check the network and HF_ENDPOINT", http->endpoint));
    buf_free(&text);
    return ok;
}
