/* Reads a streamed chat completion or text completion, as server-sent events, into a struct stream. */
#pragma once

#include "bench/trial.h"

struct event_reader {
    struct stream *stream;
    int most_chunks; /* a server that sends more is taken to have run away */
    struct buf line; /* the start of one that has not ended; release with buf_free() */
    bool done;       /* [DONE] has come */
};

struct event_reader event_reader_of(struct stream *stream, int max_tokens);

/* Takes the next bytes of the body, which arrived at `seconds`. */
bool events_add(struct event_reader *r, struct str bytes, double seconds, struct error *err);

/* Fails if the stream broke off. Without a count from the server, each chunk is taken for a token. */
bool events_end(struct event_reader *r, struct error *err);

/* The message in a server's error object, or else the whole object. It lives as long as `body`. */
const char *events_error_message(const json *body);
