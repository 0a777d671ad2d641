/* Measures what converting a quantized model for MLX costs, beside what its own quantization does, as KL divergence
 * from the original. All three run on the CPU back end as 16-bit floats, so that only the weights differ.
 *
 *     mlx_conversion TEXT TOKENS ORIGINAL QUANTIZED...
 */
#include "divergence.h"

#include "model/model.h"
#include "weights/mlx_layout.h"

/* Has a matrix run as floats, after converting it if asked to. A tied head meets its matrix again, as floats. */
static void widen(struct program *p, const struct matrix *matrix, bool convert) {
    struct matrix *m = (struct matrix *)matrix;
    if (convert && m->layout.group) {
        struct mlx_conversion c = mlx_conversion_for(&matrix, 1, DTYPE_BF16, false);
        size_t n = (size_t)m->rows * m->cols, scale_bytes = layout_scale_bytes(c.to, n);
        struct plain_rows rows = {program_allocate(p, layout_data_bytes(c.to, n), 1),
                                  program_allocate(p, scale_bytes, 1), program_allocate(p, scale_bytes, 1)};
        mlx_read(m, c, 0, m->rows, rows);
        *m = (struct matrix){m->rows, m->cols, .stored = c.to, .at = rows};
    }
    m->layout = (struct layout){16, 0, DTYPE_F16};
}

/* Returns [tokens, *width] log-probabilities of a dense model. */
static float *score(const char *path, bool convert, const struct tokens *text, int *width) {
    struct model *model = model_load(path, &(struct model_options){0}, &err);
    check(model);
    struct program *p = &model->program;
    widen(p, p->embedding, convert);
    for (const struct op *op = p->ops; op < p->ops + p->n_ops; op++)
        for (int i = 0; op->kind == OP_LINEAR && i < op->linear.n_parts; i++) widen(p, op->linear.parts[i], convert);
    float *all = log_probabilities(p, "cpu", text);
    *width = p->n_tokens;
    model_free(model);
    return all;
}

int main(int argc, char **argv) {
    check(argc > 4 || fail(&err, "usage: mlx_conversion TEXT TOKENS ORIGINAL QUANTIZED..."));
    struct tokens text = read_tokens(argv[1], argv[2], argv[3]);
    int width;
    float *original = score(argv[3], false, &text, &width);
    for (int i = 4; i < argc; i++) {
        float *stored = score(argv[i], false, &text, &width), *converted = score(argv[i], true, &text, &width);
        printf("%s: stored %.5f, converted %.5f; converted from stored %.5f\n", argv[i],
               divergence(original, stored, text.n, width), divergence(original, converted, text.n, width),
               divergence(stored, converted, text.n, width));
        fflush(stdout);
        free(stored);
        free(converted);
    }
    free(original);
    free(text.ids);
}
