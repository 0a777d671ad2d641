/* Serializes the frames between the server and its workers, as length-prefixed named parts. */
#include "server/pool/wire.h"

#include <errno.h>
#include <unistd.h>

#include "base/random.h"

enum { ALIGNMENT = 8, READ_BYTES = 64 << 10 };

struct header {
    int64_t kind, job;
    uint64_t size; /* of the parts */
};

enum part_name {
    PART_VALUE, /* of a frame that has one; or the listed members of a launch or a job */
    PART_PATH,
    PART_DEVICE,
    PART_CACHE_FOLDER,
    PART_CACHE_NAME,
    PART_CONSTRAINED,
    PART_PROMPT,
    PART_BIASES,
    PART_TOOLS,
    PART_FORMAT,
    PART_SAMPLE,
    PART_REPLY,
    PART_TEXTS,
    PART_IMAGE, /* one for each image, followed by the next two */
    PART_IMAGE_FILE,
    PART_IMAGE_PIXELS, /* empty if it has not been decoded */
};

struct part_header {
    uint64_t name, size;
};

static size_t part_size(size_t bytes) {
    return sizeof(struct part_header) + ROUND_UP(bytes, ALIGNMENT);
}

static void add_part(struct buf *out, enum part_name name, const void *bytes, size_t size) {
    static const char padding[ALIGNMENT];
    struct part_header header = {name, size};
    buf_add(out, (struct str){(const char *)&header, sizeof header});
    buf_add(out, (struct str){bytes, size});
    buf_add(out, (struct str){padding, ROUND_UP(size, ALIGNMENT) - size});
}

static void add_text(struct buf *out, enum part_name name, const char *text) {
    if (text) add_part(out, name, text, strlen(text) + 1);
}

/* Returns the next part of this name, and moves `parts` past it. A part that is absent has a NULL pointer. */
static struct str next_part(struct str *parts, enum part_name name) {
    while (parts->n) {
        const struct part_header *header = (const void *)parts->p;
        *parts = str_slice(*parts, part_size(header->size), parts->n);
        if (header->name == name) return (struct str){(const char *)(header + 1), header->size};
    }
    return (struct str){0};
}

static struct str find_part(struct str parts, enum part_name name) {
    return next_part(&parts, name);
}

static void add_header(struct buf *out, struct header header) {
    buf_add(out, (struct str){(const char *)&header, sizeof header});
}

void wire_add_frame(struct buf *out, enum frame_kind kind, int64_t job, struct str parts) {
    add_header(out, (struct header){kind, job, parts.n});
    buf_add(out, parts);
}

void wire_add_value(struct buf *out, enum frame_kind kind, int64_t job, const void *value, size_t size) {
    add_header(out, (struct header){kind, job, part_size(size)});
    add_part(out, PART_VALUE, value, size);
}

bool wire_receive(struct inbox *in, int socket) {
    if (in->begin) memmove(in->bytes, in->bytes + in->begin, in->end - in->begin);
    in->end -= in->begin;
    in->begin = 0;
    RESERVE(in->bytes, in->room, in->end + READ_BYTES);
    ssize_t n = read(socket, in->bytes + in->end, in->room - in->end);
    in->end += MAX(n, 0);
    return n > 0 || (n < 0 && (errno == EAGAIN || errno == EINTR));
}

bool wire_next(struct inbox *in, struct frame *frame) {
    if (in->end - in->begin < sizeof(struct header)) return false;
    const struct header *header = (const void *)(in->bytes + in->begin);
    if (in->end - in->begin - sizeof *header < header->size) return false;
    *frame = (struct frame){header->kind, header->job, {(const char *)(header + 1), header->size}};
    in->begin += sizeof *header + header->size;
    return true;
}

const void *wire_value(struct str parts) {
    return find_part(parts, PART_VALUE).p;
}

/* ---- Structs that hold pointers. Only the members that are listed cross, so no pointer can arrive dangling ---- */

struct member {
    size_t offset, size;
};

#define MEMBER(type, name)                                                                                             \
    { offsetof(type, name), sizeof(((type *)0)->name) }

static void add_members(struct buf *out, enum part_name name, const void *whole, const struct member *members, int n) {
    struct buf bytes = {.cap = SIZE_MAX};
    for (int i = 0; i < n; i++) buf_add(&bytes, (struct str){(const char *)whole + members[i].offset, members[i].size});
    add_part(out, name, bytes.p, bytes.n);
    buf_free(&bytes);
}

static void take_members(const char *bytes, void *whole, const struct member *members, int n) {
    for (int i = 0; i < n; bytes += members[i++].size)
        memcpy((char *)whole + members[i].offset, bytes, members[i].size);
}

#define LAUNCH(name) MEMBER(struct worker_launch, name)

static const struct member launch_members[] = {
    LAUNCH(replica),
    LAUNCH(n_replicas),
    LAUNCH(weights_file),
    LAUNCH(forecast),
    LAUNCH(options.threads),
    LAUNCH(options.draft),
    LAUNCH(options.image_tokens),
    LAUNCH(options.model.quant_bits),
    LAUNCH(options.model.random_weights),
    LAUNCH(options.model.n_tokens),
    LAUNCH(options.model.random_layout),
    LAUNCH(options.model.mtp),
    LAUNCH(options.model.mtp_from),
    LAUNCH(options.model.drafter),
    LAUNCH(options.model.random_drafter),
    LAUNCH(options.model.manifest),
    LAUNCH(options.model.any_task),
    LAUNCH(options.model.routing),
    LAUNCH(options.engine.slots),
    LAUNCH(options.engine.context),
    LAUNCH(options.engine.chunk_rows),
    LAUNCH(options.engine.memory),
    LAUNCH(options.engine.kv),
    LAUNCH(options.engine.serving),
    LAUNCH(options.engine.drafts),
    LAUNCH(options.engine.warned),
    LAUNCH(options.engine.cache.off),
    LAUNCH(options.engine.cache.snapshots),
    LAUNCH(options.engine.cache.unbudgeted),
    LAUNCH(options.engine.cache.host_bytes),
    LAUNCH(options.engine.cache.disk_bytes),
    LAUNCH(options.engine.cache.model),
};

void wire_add_launch(struct buf *out, const struct worker_launch *launch) {
    struct buf parts = {.cap = SIZE_MAX};
    add_members(&parts, PART_VALUE, launch, launch_members, COUNT(launch_members));
    add_text(&parts, PART_PATH, launch->path);
    add_text(&parts, PART_DEVICE, launch->options.device);
    add_text(&parts, PART_CACHE_FOLDER, launch->options.engine.cache.folder);
    add_text(&parts, PART_CACHE_NAME, launch->options.engine.cache.name);
    wire_add_frame(out, FRAME_OPEN, 0, buf_str(&parts));
    buf_free(&parts);
}

struct worker_launch wire_take_launch(struct str parts) {
    struct worker_launch launch = {find_part(parts, PART_PATH).p};
    take_members(wire_value(parts), &launch, launch_members, COUNT(launch_members));
    launch.options.device = find_part(parts, PART_DEVICE).p;
    launch.options.engine.cache.folder = find_part(parts, PART_CACHE_FOLDER).p;
    launch.options.engine.cache.name = find_part(parts, PART_CACHE_NAME).p;
    return launch;
}

#define IMAGE(name) MEMBER(struct prompt_image, name)

static const struct member image_members[] = {IMAGE(start), IMAGE(image.digest), IMAGE(image.rows), IMAGE(image.cols),
                                              IMAGE(image.token_side)};

static void add_image(struct buf *parts, const struct prompt_image *image) {
    add_members(parts, PART_IMAGE, image, image_members, COUNT(image_members));
    add_part(parts, PART_IMAGE_FILE, image->image.file.p, image->image.file.n);
    add_part(parts, PART_IMAGE_PIXELS, image->pixels, image->pixels ? image_pixel_bytes(&image->image) : 0);
}

static void take_images(struct str parts, struct prompt *prompt) {
    int room = 0;
    for (const char *members; (members = next_part(&parts, PART_IMAGE).p);) {
        struct prompt_image image = {.image.file = next_part(&parts, PART_IMAGE_FILE)};
        struct str pixels = next_part(&parts, PART_IMAGE_PIXELS);
        take_members(members, &image, image_members, COUNT(image_members));
        if (pixels.n) image.pixels = (uint8_t *)pixels.p;
        RESERVE(prompt->images, room, prompt->n_images + 1);
        prompt->images[prompt->n_images++] = image;
    }
}

#define JOB(name) MEMBER(struct generation_job, name)

static const struct member job_members[] = {
    JOB(cold),
    JOB(no_store),
    JOB(watched),
    JOB(group),
    JOB(prompt.fim),
    JOB(prompt.thinks),
    JOB(prompt.snapshot_points),
    JOB(options.max_tokens),
    JOB(options.ignore_eos),
    JOB(options.no_drafts),
    JOB(options.logprobs),
    JOB(options.sampling.temperature),
    JOB(options.sampling.top_k),
    JOB(options.sampling.top_p),
    JOB(options.sampling.min_p),
    JOB(options.sampling.presence_penalty),
    JOB(options.sampling.frequency_penalty),
    JOB(options.sampling.repetition_penalty),
    JOB(options.sampling.reply_start),
    JOB(options.sampling.seed),
    JOB(options.sampling.n_biases),
    JOB(constraint.in_reasoning),
    JOB(constraint.past_reasoning),
    JOB(constraint.thinking_budget),
    JOB(constraint.min_tokens),
    JOB(constraint.format_field),
    JOB(constraint.format_shown),
    JOB(constraint.rules.form),
    JOB(constraint.rules.choice),
    JOB(constraint.rules.single_call),
    JOB(constraint.rules.format_kind),
};

void wire_add_job(struct buf *parts, const struct generation_job *job) {
    const struct sampling *sampling = &job->options.sampling;
    const struct reply_rules *rules = &job->constraint.rules;
    add_members(parts, PART_VALUE, job, job_members, COUNT(job_members));
    add_part(parts, PART_PROMPT, job->prompt.tokens.ids, sizeof(int) * job->prompt.tokens.n);
    add_part(parts, PART_BIASES, sampling->biases, sizeof *sampling->biases * sampling->n_biases);
    for (int i = 0; i < job->prompt.n_images; i++) add_image(parts, &job->prompt.images[i]);
    if (!constraint_needed(&job->constraint)) return;
    add_part(parts, PART_CONSTRAINED, "", 0);
    add_text(parts, PART_TOOLS, rules->tools ? json_text(rules->tools) : NULL);
    add_text(parts, PART_FORMAT, rules->format ? json_text(rules->format) : NULL);
}

void wire_add_job_frame(struct buf *out, int64_t id, struct str job, int sample, const struct tokens *reply) {
    size_t size = sizeof(int) * reply->n;
    add_header(out, (struct header){FRAME_JOB, id, job.n + part_size(sizeof sample) + part_size(size)});
    buf_add(out, job);
    add_part(out, PART_SAMPLE, &sample, sizeof sample);
    add_part(out, PART_REPLY, reply->ids, size);
}

bool wire_job_is_constrained(struct str parts) {
    return find_part(parts, PART_CONSTRAINED).p;
}

int *wire_job_tokens(struct str parts) {
    return (int *)(const void *)find_part(parts, PART_PROMPT).p;
}

static json *take_json(struct str part) {
    return part.p ? json_from_text(part.p) : NULL;
}

/* Appends a part's tokens to `out`, and returns their number. */
static int take_tokens(struct str part, struct tokens *out) {
    const int *ids = (const void *)part.p;
    int n = (int)(part.n / sizeof *ids);
    for (int i = 0; i < n; i++) tokens_add(out, ids[i]);
    return n;
}

struct generation_job wire_take_job(struct str parts) {
    struct generation_job job = {0};
    take_members(wire_value(parts), &job, job_members, COUNT(job_members));
    take_tokens(find_part(parts, PART_PROMPT), &job.prompt.tokens);
    job.n_resumed = take_tokens(find_part(parts, PART_REPLY), &job.prompt.tokens);
    take_images(parts, &job.prompt);
    const int *sample = (const void *)find_part(parts, PART_SAMPLE).p;
    if (sample && *sample) job.options.sampling.seed = random_bits(job.options.sampling.seed, *sample);
    job.options.sampling.biases = (const void *)find_part(parts, PART_BIASES).p;
    job.constraint.rules.tools = take_json(find_part(parts, PART_TOOLS));
    job.constraint.rules.format = take_json(find_part(parts, PART_FORMAT));
    return job;
}

void wire_add_embedding_job(struct buf *parts, const struct embedding_job *job) {
    add_part(parts, PART_VALUE, &job->dimensions, sizeof job->dimensions);
    add_part(parts, PART_PROMPT, job->tokens, sizeof *job->tokens * job->n_tokens);
    add_part(parts, PART_TEXTS, job->texts, sizeof *job->texts * job->n_texts);
}

struct embedding_job wire_take_embedding_job(struct str parts, struct tokens *done) {
    struct str tokens = find_part(parts, PART_PROMPT), texts = find_part(parts, PART_TEXTS);
    take_tokens(find_part(parts, PART_REPLY), done);
    return (struct embedding_job){(const void *)tokens.p, (const void *)texts.p, (int)(tokens.n / sizeof(int)),
                                  (int)(texts.n / sizeof(struct embedding_text)), *(const int *)wire_value(parts)};
}
