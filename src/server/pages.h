/* The routes that are answered without the engine. Each appends the body of its reply. */
#pragma once

#include "server/served.h"

/* For a GET, on the event loop. */
typedef void page_writer(const struct served *served, struct buf *out);
page_writer page_health, page_metrics, page_status, page_models, page_model;

/* For a POST, off the event loop. */
typedef bool service_call(const struct served *served, json *body, struct buf *out, struct refusal *refusal);
service_call service_tokenize, service_detokenize, service_apply_template;
