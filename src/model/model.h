/* A checkpoint, checked against its config and turned into a program. Loading maps the files and reads only the small
 * vectors, so it is quick and takes little memory whatever the model's size. */
#pragma once

#include <limits.h>

#include "backend/program.h"
#include "backend/sampling.h"
#include "base/digest.h"
#include "base/error.h"
#include "model/pooling.h"

enum { MODEL_MAX_STOP_TOKENS = 8, MAX_CONTEXT = 1 << 24 /* positions up to here are exact in f32 */ };

struct model_options {
    int quant_bits;      /* 4 or 8 quantizes float matrices whose width allows it; 0 or 16 runs them as stored */
    bool random_weights; /* only the config is read; quant_bits is then 4, 8 or 16, and 0 means 4 */
    int n_tokens;        /* ids that the tokenizer knows, so that padding is never sampled; 0 for all */
    struct layout random_layout; /* if set, random weights take it instead of quant_bits' */
    bool mtp; /* add the MTP head to the program, if there is one. Random weights then get a random head */
    char mtp_from[PATH_MAX];     /* empty, or the path of another checkpoint to take the head from */
    char drafter[PATH_MAX];      /* empty, or a DFlash drafter's folder; with random weights, also its config file */
    bool random_drafter;         /* for a plan: the drafter's weights are random, even if the model's are not */
    char manifest[PATH_MAX];     /* empty, or the Ollama manifest that named the model, for its Modelfile's defaults */
    bool any_task;               /* without it, an embedding or reranking model is refused */
    struct inventory *inventory; /* for inventory.h: told of each weight */
    struct forced_routing routing; /* only with random weights */
};

struct model {
    struct program program;
    struct model_task task;
    struct classifier classifier; /* a reranker's */
    const char *architecture;     /* the config's model_type, without _text */
    char weights[64];             /* for people and records: "bf16", "4-bit affine, group 64", "mixed 4/8-bit affine" */
    int vocabulary;               /* rows of the embedding */
    int context;                  /* the most positions that it was trained for */
    int64_t parameters;           /* these and `weights` leave out the drafters */
    bool recurrent;               /* it has deltanet layers, whose state cannot rewind */
    char *mtp;                    /* the file that holds an MTP head, whether or not the program has it; or NULL */

    /* From generation_config.json and config.json. The tokenizer's own end token may be a further one. */
    int stop_tokens[MODEL_MAX_STOP_TOKENS], n_stop_tokens;

    /* Defaults, by whether the model thinks: a Modelfile, else generation_config.json, else its makers' advice, else
     * neutral. */
    struct sampling sampling[2];

    struct digest settings;        /* of all that decides the program, but for the weights' files and the MTP head */
    struct checkpoint *checkpoint; /* the mapped files; NULL with random weights */
    struct checkpoint *mtp_checkpoint;     /* those of mtp_from, or NULL */
    struct checkpoint *drafter_checkpoint; /* those of a DFlash drafter, or NULL */
    struct vision_tower *tower;            /* NULL unless model_read_vision() finds one */
    struct error tower_error;              /* empty, or why its tower cannot be used */
};

/* `path` is a model's folder, GGUF file or Ollama manifest or, with random weights, also a config file. */
struct model *model_load(const char *path, const struct model_options *options, struct error *err);
void model_free(struct model *model); /* accepts NULL */

/* Fails if the folder's config alone shows that the model cannot run: its architecture, shape or quantization. */
bool model_check_config(const char *folder, struct error *err);

/* Fails if the configs alone show that the drafter cannot serve the model. Either path may also be a config file. */
bool model_check_drafter(const char *path, const char *drafter, struct error *err);

/* Says what the model is for. It reads no weights. */
bool model_read_task(const char *path, struct model_task *out, struct error *err);
