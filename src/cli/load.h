/* The options of every command that loads a model. */
#pragma once

#include "cli/options.h"
#include "llm/llm.h"

enum { MAX_PARALLEL = 512, MAX_CHUNK = 1 << 15 };

option_reader option_device; /* const char * */
option_reader option_quant;  /* struct model_options */
option_reader option_reuse;  /* struct forced_routing */
option_reader option_path;   /* into a char[PATH_MAX] */

/* Rows of an option table that fill `o`, a struct runner_options. */
/* clang-format off */
#define LOAD_OPTIONS(o) \
    {"--device", "auto|cpu|cuda|mlx|ref", "where it runs (auto); cuda:N picks a GPU, and cuda:0,cuda:1 splits the model", option_device, &(o).device}, \
    {"--threads", "N", "CPU threads (one for each core)", option_int, &(o).threads, 1, MAX_THREADS}, \
    {"--kv", KV_CHOICES, "the KV cache's type; auto takes 8 bits only if 16 would not hold the context", option_choice, \
     &(o).engine.kv}, \
    {"--context", "N", "most tokens in a sequence", option_int, &(o).engine.context, 2, MAX_CONTEXT}, \
    {"--quant", "q4|q8|bf16", "quantize while loading (bf16: do not); random weights also q2 to q6, mxfp8, or a GGUF type", \
     option_quant, &(o).model}, \
    {"--random-weights", NULL, "for timing: MODEL need only be a config.json (4-bit unless --quant)", option_flag, \
     &(o).model.random_weights}, \
    {"--draft", DRAFT_MODES, "speculative decoding, which never changes the text (auto)", option_choice, \
     &(o).draft.mode}, \
    {"--draft-max", "N", "most drafts in a round", option_int, &(o).draft.max, 1, BACKEND_MAX_DRAFT}, \
    {"--image-tokens", "N", "most tokens of an image; a larger one is scaled down (2304 on a GPU, 1024 on a CPU)", \
     option_int, &(o).image_tokens, 1, MAX_IMAGE_CAP}, \
    {"--mtp", "MODEL", "take the MTP head from another checkpoint", option_path, (o).model.mtp_from}, \
    {"--drafter", "MODEL", "also draft with this DFlash drafter, which was trained for the model", option_path, \
     (o).model.drafter}
#define MEMORY_OPTION(o) \
    {"--memory", "SIZE", "most device memory to use, as in 8G (what is free)", option_size, &(o).engine.memory}
#define ROUTING_OPTION(o) \
    {"--expert-reuse", "P", "for timing an expert cache with random weights: the chance that a token reuses each expert", \
     option_reuse, &(o).model.routing}
#define BATCHING_OPTIONS(o) \
    {"--parallel", "N", "requests that an instance runs at once (up to 16 on a CPU, 32 or 64 on a GPU)", option_int, \
     &(o).engine.slots, 1, MAX_PARALLEL}, \
    {"--chunk", "N", "prompt tokens computed between steps (usually 64 on a CPU, 512 on MLX, 1024 on CUDA)", \
     option_int, &(o).engine.chunk_rows, 1, MAX_CHUNK}
/* clang-format on */

/* Finds or downloads a model and opens it, with progress and warnings on standard error. */
struct llm *load_model(const char *name, struct llm_options options, struct error *err);

/* Finds or downloads the head that --mtp names, if any, and puts its path in that name's place. */
bool resolve_mtp(struct model_options *options, bool cached_only, struct error *err);

/* Does the same for --drafter, which must fit the model at `path`. */
bool resolve_drafter(struct model_options *options, const char *path, bool cached_only, struct error *err);

/* Reads UTF-8 text, without a byte order mark, into an empty buffer. No text is an error. "-" is standard input. */
bool load_text(const char *path, struct buf *out, struct error *err);
bool load_text_or_nothing(const char *path, struct buf *out, struct error *err); /* accepts an empty text */
