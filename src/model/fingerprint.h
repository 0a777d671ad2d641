/* Tells a loaded model from any other that computes something else, whatever they are called. */
#pragma once

#include "model/model.h"

/* A digest of every byte of the weights' files. Reading a large file takes seconds, so its digest is noted under
 * `folder`, and trusted while the file has the same inode and times. Trouble with notes is ignored. */
bool model_files_digest(const struct model *model, const char *folder, struct digest *out, struct error *err);

/* That, with the settings that the model was loaded under. */
bool model_fingerprint(const struct model *model, const char *folder, struct digest *out, struct error *err);
