/* Run-time CPU dispatch: picks the best set of SIMD kernels that this processor runs. */
#include "backend/cpu/kernels.h"

#include <string.h>

#include "base/platform.h"

#ifdef RIDGE_AVXVNNI
#include <cpuid.h>

/* Older versions of Clang do not know this feature in __builtin_cpu_supports(). */
static bool has_avxvnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI;
}

#define AVXVNNI_NAME "avxvnni, "
#else
#define AVXVNNI_NAME ""
#endif

#ifdef RIDGE_AMX
#define AMX_NAME "amx, "
#else
#define AMX_NAME ""
#endif

#if defined(__x86_64__)
#define KERNEL_NAMES AMX_NAME "avx512, " AVXVNNI_NAME "avx2 or portable"
#define HAS(feature) __builtin_cpu_supports(feature)
#elif defined(__aarch64__)
#define KERNEL_NAMES "i8mm, neon or portable"
#define HAS(feature) platform_has_arm_feature(feature)
#else
#define KERNEL_NAMES "portable"
#endif

const struct kernels *kernels_choose(const char *name, struct error *err) {
#if defined(__x86_64__)
    bool has_avx512 = HAS("avx512f") && HAS("avx512bw") && HAS("avx512vnni");
#endif
    const struct {
        const struct kernels *set;
        bool runs;
    } best_first[] = {
#if defined(__x86_64__)
#ifdef RIDGE_AMX /* the permission changes the whole process, so it is not asked for in vain */
        {&amx_kernels, has_avx512 && (!name || !strcmp(name, amx_kernels.name)) && platform_enable_amx()},
#endif
        {&avx512_kernels, has_avx512},
#ifdef RIDGE_AVXVNNI
        {&avxvnni_kernels, HAS("avx2") && HAS("fma") && has_avxvnni()},
#endif
        {&avx2_kernels, HAS("avx2") && HAS("fma")}, /* no processor has these without F16C */
#elif defined(__aarch64__)
        {&i8mm_kernels, HAS(ARM_DOT_PRODUCT) && HAS(ARM_I8MM)},
        {&neon_kernels, HAS(ARM_DOT_PRODUCT)},
#endif
        {&portable_kernels, true},
    };
    for (int i = 0; i < COUNT(best_first); i++) {
        if (name && strcmp(name, best_first[i].set->name) != 0) continue;
        if (best_first[i].runs) return best_first[i].set;
        if (!name) continue;
        error_set(err, "this processor cannot run the %s kernels; plain cpu picks the best that it can", name);
        return NULL;
    }
    error_set(err, "no such kernels; use " KERNEL_NAMES);
    return NULL;
}
