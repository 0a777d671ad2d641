#include "engine/plan.h"

#include <limits.h>

/* Leaves a margin for the driver, the rest of this process and the other programs of the machine. */
size_t plan_budget(size_t free_bytes, size_t memory) {
    return MIN(memory ? memory : SIZE_MAX, free_bytes - MIN(free_bytes / 16, (size_t)2 << 30));
}

static struct limits with_pages(struct limits limits, int pages) {
    limits.pages = pages;
    limits.context = MIN(limits.context, pages * PAGE_TOKENS);
    return limits;
}

static size_t bytes_needed(struct backend *backend, const struct program *program, struct limits limits) {
    struct footprint size = backend->calls->footprint(backend, program, &limits);
    return size.weights + size.scratch + size.state * limits.slots + size.page * limits.pages;
}

static int pages_for(int slots, int context) {
    return (int)MIN(slots * DIV_UP((int64_t)context, PAGE_TOKENS), INT_MAX / PAGE_TOKENS);
}

/* Judged by the embedding: --quant leaves alone what a file holds quantized. */
static bool could_quantize(const struct program *program) {
    const struct matrix *table = program->ops[0].embed.table;
    return table->layout.bits > 4 && (table->source == MATRIX_RANDOM || !table->stored.group);
}

/* Ends the line with the remedies that apply. */
static void add_remedies(struct error *err, const char *const *remedies, int n) {
    bool any = false;
    for (int i = 0; i < n; i++) {
        if (!remedies[i]) continue;
        error_set(err, "%s%s%s", err->text, !any ? "; use " : i < n - 1 ? ", " : " or ", remedies[i]);
        any = true;
    }
}

bool plan_memory(struct backend *backend, const struct program *program, size_t memory, int min_context,
                 struct limits *limits, struct error *err) {
    size_t budget = plan_budget(backend->calls->free_memory(backend), memory);
    int low = pages_for(1, min_context), high = pages_for(limits->slots, limits->context);
    size_t least = bytes_needed(backend, program, with_pages(*limits, low));
    if (least > budget) {
        error_set(err, "the model needs %.2f GB of memory on %s and %.2f GB is %s", (double)least / 1e9, backend->name,
                  (double)budget / 1e9, budget == memory ? "allowed" : "free");
        const char *remedies[] = {
            budget == memory ? "a larger --memory" : NULL, could_quantize(program) ? "--quant q4" : NULL,
            limits->slots > 1 ? "fewer slots" : NULL, low > 1 ? "a shorter --context" : NULL, "a smaller model"};
        add_remedies(err, remedies, COUNT(remedies));
        return false;
    }

    /* Scratch may grow with the context and the pages too, so search instead of dividing. */
    while (low < high) {
        int middle = high - (high - low) / 2;
        if (bytes_needed(backend, program, with_pages(*limits, middle)) <= budget) low = middle;
        else high = middle - 1;
    }
    *limits = with_pages(*limits, low);
    return true;
}
