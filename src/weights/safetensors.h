/* One safetensors file, mapped: a 64-bit length, a JSON header of that length, then the tensors' bytes.
 * Opening reads only the header, and proves that every tensor lies inside the file. */
#pragma once

#include "base/json.h"
#include "weights/matrix.h"

enum { SHAPE_MAX_RANK = 8 };

struct shape {
    int rank;
    int64_t sizes[SHAPE_MAX_RANK];
};

/* The first three are enum dtype's. U32 holds packed codes. Other types are listed but never read. */
enum tensor_type { TENSOR_BF16 = DTYPE_BF16, TENSOR_F16, TENSOR_F32, TENSOR_U32, TENSOR_OTHER };

/* Its pointers live as long as its file is open. */
struct tensor {
    const char *name;
    const char *path;      /* of its file */
    const char *type_name; /* as the header spells it */
    enum tensor_type type;
    struct shape shape;
    const void *data; /* row-major and not aligned; as many bytes as the shape needs, unless TENSOR_OTHER */
};

struct safetensors {
    char *path;
    struct str mapping;
    json *header;
    struct tensor *tensors;
    int n_tensors;
};

/* Close the file whether or not it opened. */
bool safetensors_open(struct safetensors *file, const char *path, struct error *err);
void safetensors_close(struct safetensors *file);
