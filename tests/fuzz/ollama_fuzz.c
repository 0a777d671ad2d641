/* The input is a manifest, in a store that is the working folder. scripts/fuzz.sh fills its blobs. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    return load_as("manifests/host/library/name/tag", data, size);
}
