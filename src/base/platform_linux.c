/* Implements platform.h on Linux, mostly from /proc and /sys. */
#ifdef __linux__
#include "base/platform.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/mempolicy.h>
#include <malloc.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

/* Returns the rest of the first line of a kernel file that starts with `label`, which the caller frees; or NULL. */
static char *find_line(const char *folder, const char *name, const char *label) {
    char *path = format("%s/%s", folder, name), *line = NULL, *found = NULL;
    FILE *file = fopen(path, "re");
    for (size_t room = 0, skip = strlen(label); file && !found && getline(&line, &room, file) > 0;)
        if (!strncmp(line, label, skip)) found = format("%.*s", (int)strcspn(line + skip, "\n"), line + skip);
    if (file) fclose(file);
    free(line);
    free(path);
    return found;
}

static bool has_line(const char *folder, const char *name, const char *label) {
    char *line = find_line(folder, name, label);
    bool found = line;
    free(line);
    return found;
}

/* Returns the number at position `index` on the line that find_line() finds. It is NaN, which fmin() ignores, if there
 * is none or it is "max" or -1. */
static double find_number(const char *folder, const char *name, const char *label, int index) {
    char *line = find_line(folder, name, label), *at = line;
    double number = NAN;
    for (int i = 0; line && i <= index; i++) {
        char *start = at;
        number = strtod(start, &at);
        if (at == start || number < 0) number = NAN;
    }
    free(line);
    return number;
}

/* The tightest limit from this process's cgroup (version 2) up to the root. */
static double cgroup_limit(double (*limit_in)(const char *folder)) {
    char *own = find_line("/proc/self", "cgroup", "0::"), *folder = format("/sys/fs/cgroup%s", own ? own : "");
    double limit = INFINITY;
    for (; strlen(folder) >= strlen("/sys/fs/cgroup"); *strrchr(folder, '/') = 0) limit = fmin(limit, limit_in(folder));
    free(folder);
    free(own);
    return limit;
}

static double cores_in(const char *cgroup) {
    return find_number(cgroup, "cpu.max", "", 0) / find_number(cgroup, "cpu.max", "", 1);
}

static double memory_in(const char *cgroup) {
    double reclaimable =
        find_number(cgroup, "memory.stat", "inactive_file ", 0) + find_number(cgroup, "memory.stat", "active_file ", 0);
    return find_number(cgroup, "memory.max", "", 0) - find_number(cgroup, "memory.current", "", 0) + reclaimable;
}

/* Reads a number about one hardware thread from sysfs. */
static double cpu_number(int cpu, const char *name) {
    char *folder = format("/sys/devices/system/cpu/cpu%d", cpu);
    double number = find_number(folder, name, "", 0);
    free(folder);
    return number;
}

/* malloc_trim() leaves the top of a thread's arena alone. glibc trims that when the thread frees 64 KiB or more. */
void platform_trim_heap(void) {
    malloc_trim(0);
    void *volatile block = malloc(64 << 10);
    free(block);
}

/* Arm's little cores report under half the capacity of the big ones. Other chips report none, or the same for all. */
int platform_cores(void) {
    cpu_set_t allowed, cores; /* a core goes by the lowest number among its hardware threads */
    CPU_ZERO(&cores);
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    double biggest = 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) biggest = fmax(biggest, cpu_number(cpu, "cpu_capacity"));
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed) || cpu_number(cpu, "cpu_capacity") < biggest / 2) continue;
        CPU_SET((int)fmin(cpu, cpu_number(cpu, "topology/thread_siblings_list")), &cores);
    }
    return (int)fmax(1, fmin(CPU_COUNT(&cores), cgroup_limit(cores_in)));
}

size_t platform_free_memory(void) {
    double installed = (double)platform_installed_memory();
    double available = fmin(installed, 1024 * find_number("/proc", "meminfo", "MemAvailable:", 0));
    return (size_t)fmax(0, fmin(available, cgroup_limit(memory_in)));
}

/* Reads the peak from /proc, because getrusage()'s figure starts from that of the process that launched this one. */
size_t platform_peak_memory(void) {
    return (size_t)fmax(0, 1024 * find_number("/proc/self", "status", "VmHWM:", 0));
}

double platform_cpu_celsius(void) {
    static const char *const drivers[] = {"coretemp", "k10temp", "zenpower", "cpu_thermal"};
    double hottest = NAN;
    glob_t sensors = {0};
    glob("/sys/class/hwmon/hwmon*", 0, NULL, &sensors);
    for (size_t i = 0; i < sensors.gl_pathc; i++) {
        char *driver = find_line(sensors.gl_pathv[i], "name", "");
        for (int d = 0; driver && d < COUNT(drivers); d++)
            if (!strcmp(driver, drivers[d]))
                hottest = fmax(hottest, find_number(sensors.gl_pathv[i], "temp1_input", "", 0) / 1000);
        free(driver);
    }
    globfree(&sensors);
    return hottest;
}

double platform_busy_seconds(void) {
    double ticks = 0; /* user, nice and system */
    for (int i = 0; i < 3; i++) ticks += find_number("/proc", "stat", "cpu ", i);
    return ticks / (double)sysconf(_SC_CLK_TCK);
}

/* A peripheral's battery has the scope "Device". */
static const char *power_source(void) {
    const char *source = NULL;
    glob_t supplies = {0};
    glob("/sys/class/power_supply/*", 0, NULL, &supplies);
    for (size_t i = 0; i < supplies.gl_pathc; i++) {
        const char *supply = supplies.gl_pathv[i];
        if (has_line(supply, "scope", "Device")) continue;
        if (has_line(supply, "status", "Discharging")) source = "battery";
        else if (!source) source = "mains";
    }
    globfree(&supplies);
    return source;
}

struct system_state platform_system_state(void) {
    const char *acpi = "/sys/firmware/acpi", *mode = NULL;
    if (has_line(acpi, "platform_profile", ""))
        mode = has_line(acpi, "platform_profile", "low-power") ? "low power" : "normal";
    double swap_kib =
        find_number("/proc", "meminfo", "SwapTotal:", 0) - find_number("/proc", "meminfo", "SwapFree:", 0);
    return (struct system_state){power_source(), mode, NULL, 1024 * swap_kib};
}

void platform_cpu_name(char *out, size_t size) {
    char *name = find_line("/proc", "cpuinfo", "model name\t: ");
    snprintf(out, size, "%s", name ? name : "unknown processor");
    free(name);
}

#ifdef __aarch64__
bool platform_has_arm_feature(enum arm_feature feature) {
    return feature == ARM_I8MM ? getauxval(AT_HWCAP2) & HWCAP2_I8MM : getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#endif

#ifdef __x86_64__
/* Linux grants the request only if XCR0 enables the tiles' state. Older headers lack these constants. */
bool platform_enable_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, AMX_TILE_INT8 = 1 << 24 | 1 << 25 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & AMX_TILE_INT8) == AMX_TILE_INT8 &&
           syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}
#endif

const char *platform_gpu(void) {
    return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) ? "cuda" : NULL;
}

int platform_count_gpus(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!driver) return 0;
    int (*start)(unsigned flags) = (int (*)(unsigned))dlsym(driver, "cuInit");
    int (*count)(int *out) = (int (*)(int *))dlsym(driver, "cuDeviceGetCount");
    int n = 0;
    return start && count && start(0) == 0 && count(&n) == 0 ? n : 0;
}

void *platform_load_module(const char *file) {
    return dlopen(file, RTLD_NOW | RTLD_LOCAL);
}

int platform_spawn_self(char *const *argv, int input, int kept, struct error *err) {
    pid_t parent = getpid(), child = fork();
    if (child < 0) return fail(err, "cannot start a process: %s", strerror(errno));
    if (child) return child;
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && dup2(input, STDIN_FILENO) >= 0 &&
        fcntl(kept, F_SETFD, 0) == 0)
        execv("/proc/self/exe", argv);
    _exit(127);
}

void platform_become_child(const char *name) {
    prctl(PR_SET_NAME, name);
}

int platform_memory_file(struct error *err) {
    int file = memfd_create("ridge", MFD_CLOEXEC);
    if (file < 0) error_set(err, "cannot make a file in memory: %s", strerror(errno));
    return file;
}

/* On Linux each thread has a nice value of its own. At 5 more than a busy neighbour's it gets a quarter of the core. */
void thread_lower_priority(void) {
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, (id_t)getpid()) + 5);
}

size_t memory_allocation_size(void *memory) {
    return malloc_usable_size(memory);
}

void memory_prefer_huge_pages(void *memory, size_t bytes) {
    madvise(memory, bytes, MADV_HUGEPAGE);
}

/* Returns the NUMA policy of a mapping, or for NULL that of the process. It is -1 where the kernel will not say. */
static int memory_policy(void *memory) {
    int mode = 0;
    if (syscall(SYS_get_mempolicy, &mode, NULL, 0UL, memory, memory ? (unsigned long)MPOL_F_ADDR : 0UL) != 0) return -1;
    return mode & ~MPOL_MODE_FLAGS;
}

/* A processor's folder in sysfs has a link that is named for its node. */
uint64_t platform_numa_nodes(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 0;
    const char *folder = "/sys/devices/system/cpu/cpu";
    char *pattern = format("%s[0-9]*/node[0-9]*", folder);
    glob_t links = {0};
    glob(pattern, 0, NULL, &links);
    uint64_t nodes = 0;
    for (size_t i = 0; i < links.gl_pathc; i++) {
        char *rest;
        long cpu = strtol(links.gl_pathv[i] + strlen(folder), &rest, 10);
        long node = strtol(rest + strlen("/node"), NULL, 10);
        if (CPU_ISSET(cpu, &allowed) && node < 64) nodes |= (uint64_t)1 << node;
    }
    globfree(&links);
    free(pattern);
    return nodes;
}

/* mbind() reads one bit fewer of the mask than it is told to. */
void memory_interleave(void *memory, size_t bytes, uint64_t nodes) {
    if (__builtin_popcountll(nodes) > 1 && memory_policy(NULL) == MPOL_DEFAULT)
        syscall(SYS_mbind, memory, bytes, (unsigned long)MPOL_INTERLEAVE, &nodes, 64UL + 1, 0UL);
}

/* Uses MADV_COLLAPSE, because most systems ignore MADV_HUGEPAGE on shared memory. That puts each huge page on the first
 * node that had most of its small ones, which would move all interleaved memory to one node. */
void memory_gather_huge_pages(void *memory, size_t bytes) {
    enum { COLLAPSE = 25 }; /* MADV_COLLAPSE of Linux 6.1, which older headers lack */
    if (memory_policy(memory) != MPOL_INTERLEAVE && memory_policy(NULL) != MPOL_INTERLEAVE)
        madvise(memory, bytes, COLLAPSE);
}
#endif
