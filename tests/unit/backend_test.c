/* Runs the checks of src/backend/check on every set of kernels that this machine can open.
 *
 *     backend_test [--cpu | --cuda] [--small | --medium] [--share I/N] [PART OF A NAME]
 *
 * --small and --medium leave out the checks above that size. --share runs every N-th check from the I-th, counted from
 * 0, so that N processes can share the work, and a crash loses only one share.
 * RIDGE_TEST_DEVICE names one device instead, which must open. With no device to test, the exit status is 77. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/backend.h"
#include "backend/check/check.h"

enum { THREADS = 2, EXIT_SKIPPED = 77 };

static const char *const all_devices[] = {"cpu/portable",
                                          "cpu/avx2",
                                          "cpu/avxvnni",
                                          "cpu/avx512",
                                          "cpu/amx",
                                          "cpu/simulated-avxvnni",
                                          "cpu/simulated-avx512",
                                          "cpu/simulated-amx",
                                          "cpu/neon",
                                          "cpu/i8mm",
                                          "cuda",
                                          "cuda/sm80",
                                          "cuda/int8"};

static bool opens(const char *device, const char *otherwise) {
    struct error err;
    struct backend *b = backend_open(device, THREADS, &err);
    if (!b) printf("%s %s\n", otherwise, err.text);
    bool opened = b != NULL;
    backend_close(b);
    return opened;
}

static const char *volatile running = "";

/* After an assert, or the end of a `timeout`. */
static void name_the_check(int number) {
    const char *parts[] = {"failed  ", running, ": stopped by a signal\n"};
    for (int i = 0; i < COUNT(parts) && write(STDOUT_FILENO, parts[i], strlen(parts[i])) >= 0;) i++;
    _exit(128 + number);
}

/* Returns the number of failures. The emulated AMX is slow, so among other devices it gets only the small checks. */
static int run_check(int index, const char *const *opened, int n_opened) {
    const char *devices[COUNT(all_devices)];
    int n = 0;
    for (int i = 0; i < n_opened; i++)
        if (n_opened == 1 || check_size(index) == CHECK_SMALL || strcmp(opened[i], "cpu/simulated-amx") != 0)
            devices[n++] = opened[i];
    struct check_result results[COUNT(all_devices)];
    int failures = 0;
    running = check_name(index);
    check_run(index, devices, n, THREADS, results);
    for (int i = 0; i < n; i++) {
        const struct check_result *r = &results[i];
        printf("%-7s %-12s %-52s error %-9.3g tolerance %.3g\n", check_status_name(r->status), devices[i],
               check_name(index), r->error, r->tolerance);
        if (r->status == CHECK_FAILED) printf("        %s\n", r->detail.text), failures++;
    }
    fflush(stdout);
    return failures;
}

int main(int argc, char **argv) {
    const char *named = getenv("RIDGE_TEST_DEVICE"), *family = "", *filter = "", *devices[COUNT(all_devices)];
    enum check_size largest = CHECK_LARGE;
    long share = 0, shares = 1;
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i], "--cpu") || !strcmp(argv[i], "--cuda")) family = argv[i] + 2;
        else if (!strcmp(argv[i], "--small")) largest = CHECK_SMALL;
        else if (!strcmp(argv[i], "--medium")) largest = CHECK_MEDIUM;
        else if (!strcmp(argv[i], "--share") && i + 1 < argc && strchr(argv[++i], '/'))
            share = strtol(argv[i], NULL, 10), shares = MAX(1, strtol(strchr(argv[i], '/') + 1, NULL, 10));
        else filter = argv[i];
    }
    int n = 0, ran = 0, failures = 0;
    if (named && !opens(named, "failed ")) return EXIT_FAILURE;
    if (named) devices[n++] = named;
    for (int i = 0; !named && i < COUNT(all_devices); i++)
        if (strstr(all_devices[i], family) && opens(all_devices[i], "skipped")) devices[n++] = all_devices[i];
    if (!n) return EXIT_SKIPPED;

    signal(SIGABRT, name_the_check);
    signal(SIGTERM, name_the_check);
    for (int i = 0, found = 0; i < check_count(); i++)
        if (check_size(i) <= largest && strstr(check_name(i), filter) && found++ % shares == share)
            failures += run_check(i, devices, n), ran++;
    printf("%d checks on %d devices, %d failures\n", ran, n, failures);
    return ran && !failures ? EXIT_SUCCESS : EXIT_FAILURE;
}
