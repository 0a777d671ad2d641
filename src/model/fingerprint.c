#include "model/fingerprint.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

#include "base/file.h"
#include "base/parallel.h"
#include "base/platform.h"
#include "base/private.h"
#include "weights/checkpoint.h"

enum {
    PIECE = 32 << 20,    /* bytes that one thread takes at a time. A file of one piece needs no note */
    SETTLED_SECONDS = 2, /* a file that changed this lately could change again and keep its times */
};

struct pieces {
    struct str file;
    struct digest *digests;
};

static void digest_piece(void *context, int i) {
    struct pieces *p = context;
    struct str piece = str_slice(p->file, (size_t)i * PIECE, MIN((size_t)(i + 1) * PIECE, p->file.n));
    p->digests[i] = digest_of(piece.p, piece.n);
    file_evict(piece);
}

static bool read_digest(const char *path, struct digest *out, struct error *err) {
    struct pieces p;
    if (!file_map(path, &p.file, err)) return false;
    int n = (int)DIV_UP(p.file.n, PIECE);
    p.digests = allocate(n, sizeof *p.digests);
    parallel_for(platform_cores(), n, digest_piece, &p);
    *out = digest_of(p.digests, sizeof *p.digests * n);
    free(p.digests);
    file_unmap(p.file);
    return true;
}

/* Every write moves a file's change time, which no program can set back. */
struct note {
    int64_t file[5]; /* device, inode, size, modification time, change time */
    struct digest digest, checksum;
};

static struct digest checksum_of(const struct note *note) {
    return digest_of(note, offsetof(struct note, checksum));
}

static bool recall(const char *note_path, struct note *note) {
    struct buf bytes = {.cap = sizeof *note};
    struct note noted = {0};
    struct error ignored;
    if (file_read(note_path, &bytes, &ignored) && bytes.n == sizeof noted) memcpy(&noted, bytes.p, sizeof noted);
    buf_free(&bytes);
    note->digest = noted.digest;
    return digest_equal(checksum_of(note), noted.checksum);
}

static bool add_file(struct digest *sum, const char *path, const char *notes, struct error *err) {
    struct stat info;
    if (stat(path, &info) != 0) return fail(err, "%s: %s", path, strerror(errno));
    struct note note = {{(int64_t)info.st_dev, (int64_t)info.st_ino, info.st_size, info.st_mtime, info.st_ctime}};
    bool noted = info.st_size > PIECE && info.st_ctime + SETTLED_SECONDS <= time(NULL);
    char *note_path = noted ? format("%s/%s", notes, digest_text(digest_of(path, strlen(path))).text) : NULL;
    bool known = noted && recall(note_path, &note), ok = known || read_digest(path, &note.digest, err);
    note.checksum = checksum_of(&note);
    struct error ignored;
    if (ok && noted && !known && file_make_private_folder(notes, &ignored))
        file_replace(note_path, &(struct str){(const char *)&note, sizeof note}, 1, &ignored);
    free(note_path);
    *sum = digest_after(*sum, &note.digest, sizeof note.digest);
    return ok;
}

static bool add_files(struct digest *sum, const struct checkpoint *checkpoint, const char *notes, struct error *err) {
    for (int i = 0; checkpoint && checkpoint_file(checkpoint, i); i++)
        if (!add_file(sum, checkpoint_file(checkpoint, i), notes, err)) return false;
    return true;
}

bool model_files_digest(const struct model *model, const char *folder, struct digest *out, struct error *err) {
    *out = (struct digest){0};
    char *notes = format("%s/digests-v1", folder);
    bool ok = add_files(out, model->checkpoint, notes, err) && add_files(out, model->mtp_checkpoint, notes, err);
    free(notes);
    return ok;
}

bool model_fingerprint(const struct model *model, const char *folder, struct digest *out, struct error *err) {
    if (!model_files_digest(model, folder, out, err)) return false;
    *out = digest_after(*out, &model->settings, sizeof model->settings);
    *out = digest_after(*out, &model->program.n_ops, sizeof model->program.n_ops);
    return true;
}
