/* Seeded vectors and matrices for recipes, in a program's memory. A matrix keeps the size of what it multiplies, but
 * for any gain. */
#pragma once

#include "backend/check/recipe.h"

struct pantry {
    struct program *program;
    enum weights weights;
    uint64_t draws;
};

float pantry_draw(struct pantry *p); /* uniform, with mean 0 and deviation 1 */
float *pantry_vector(struct pantry *p, int n, float mean, float deviation);
float *pantry_norm(struct pantry *p, int n, float rms);

/* Random or stored, as p->weights says. Where no group of the layout divides `cols`, these are bf16 instead. */
struct matrix *pantry_matrix(struct pantry *p, int rows, int cols, struct layout layout);
struct matrix *pantry_stored(struct pantry *p, int rows, int cols, struct layout layout, float gain);

/* For matrices that are stored as floats. */
float pantry_weight(const struct matrix *m, int row, int col);
void pantry_set(const struct matrix *m, int row, int col, float weight);

/* Multiplies half the rows and half the columns by these gains. Whole groups are loud, since a shared scale cannot hold
 * an outlier and its small neighbors too. With gains of 1, any matrix will do. */
struct matrix *pantry_louder(struct matrix *m, float loud_rows, float loud_cols);
