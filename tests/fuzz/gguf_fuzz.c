/* The input is a GGUF file. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    return load_as("input.gguf", data, size);
}
