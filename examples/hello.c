/* Streams a model's answer to one question.
 *
 *     cc hello.c -o hello $(pkg-config --cflags --libs ridge)
 *     ./hello HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
 */
#include <ridge.h>
#include <stdio.h>

static void print_piece(void *context, enum ridge_part part, const char *text, size_t length) {
    (void)context;
    if (part != RIDGE_TEXT) return;
    fwrite(text, 1, length, stdout);
    fflush(stdout);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL QUESTION\n", argv[0]);
        return 2;
    }
    struct ridge_message question = {"user", argv[2], NULL};
    struct ridge_request request = RIDGE_REQUEST_INIT;
    request.messages = &question;
    request.n_messages = 1;
    request.temperature = 0;

    struct ridge_error error;
    struct ridge_model *model = ridge_load(argv[1], NULL, &error);
    enum ridge_finish finish = model ? ridge_generate(model, &request, print_piece, NULL, &error) : RIDGE_FAILED;
    if (finish == RIDGE_FAILED) fprintf(stderr, "%s\n", error.text);
    else putchar('\n');
    ridge_free(model);
    return finish == RIDGE_FAILED;
}
