/* A temporary folder for tests that write files. Its two fixtures make *state the folder's path. */
#pragma once

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "test.h"

#include "base/str.h"

#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_create, scratch_remove)

struct scratch_path {
    char text[PATH_MAX];
};

/* Lasts to the end of the enclosing statement. */
#define IN(folder, name) (path_in(folder, name).text)

static inline struct scratch_path path_in(const char *folder, const char *name) {
    struct scratch_path path;
    assert_in_range(snprintf(path.text, sizeof path.text, "%s/%s", folder, name), 0, sizeof path.text - 1);
    return path;
}

static inline int scratch_create(void **state) {
    *state = format("%s/ridge-test-XXXXXX", P_tmpdir);
    return mkdtemp(*state) ? 0 : -1;
}

static inline int scratch_remove_one(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    return remove(path);
}

static inline int scratch_remove(void **state) {
    int status = nftw(*state, scratch_remove_one, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return status;
}

/* Makes a new file, so that a link by that name is replaced and never written through. */
static inline void write_file(const char *path, struct str content) {
    remove(path);
    FILE *file = fopen(path, "wbx");
    if (!file) fail_msg("cannot create %s", path);
    assert_int_equal(fwrite(content.p, 1, content.n, file), content.n);
    assert_int_equal(fclose(file), 0);
}
