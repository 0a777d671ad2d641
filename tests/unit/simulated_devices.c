/* Linked into a test with kernels_choose() wrapped, this adds the devices cpu/simulated-amx, cpu/simulated-avx512 and
 * cpu/simulated-avxvnni, which need only AVX2. */
#include <string.h>

#include "backend/cpu/kernels.h"

extern const struct kernels simulated_amx_kernels, simulated_avx512_kernels, simulated_avxvnni_kernels;

const struct kernels *__real_kernels_choose(const char *name, struct error *err);

const struct kernels *__wrap_kernels_choose(const char *name, struct error *err) {
    const struct kernels *simulated = NULL;
    if (name && !strcmp(name, "simulated-amx")) simulated = &simulated_amx_kernels;
    if (name && !strcmp(name, "simulated-avx512")) simulated = &simulated_avx512_kernels;
    if (name && !strcmp(name, "simulated-avxvnni")) simulated = &simulated_avxvnni_kernels;
    if (!simulated) return __real_kernels_choose(name, err);
    return __real_kernels_choose("avx2", err) ? simulated : NULL;
}
