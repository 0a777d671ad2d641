/* Measures how far each device's arithmetic takes a model from `ref` with the same weights, as KL divergence.
 *
 *     device_error TEXT TOKENS MODEL DEVICE...
 */
#include "divergence.h"

#include "model/model.h"

int main(int argc, char **argv) {
    check(argc > 4 || fail(&err, "usage: device_error TEXT TOKENS MODEL DEVICE..."));
    struct tokens text = read_tokens(argv[1], argv[2], argv[3]);
    struct model *model = model_load(argv[3], &(struct model_options){0}, &err);
    check(model);
    float *exact = log_probabilities(&model->program, "ref", &text);
    for (int i = 4; i < argc; i++) {
        float *rounded = log_probabilities(&model->program, argv[i], &text);
        printf("%s: %.6f\n", argv[i], divergence(exact, rounded, text.n, model->program.n_tokens));
        fflush(stdout);
        free(rounded);
    }
    free(exact);
    free(text.ids);
    model_free(model);
}
