/* The CPU time that grammars take with a coding agent's tools and a vocabulary of Qwen3.5's size. Run it in tests/. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <utf8proc.h>

#include "base/random.h"
#include "text/grammar/rules.h"
#include "text/tokenizer.h"

enum { N_TOKENS = 248320, MAX_PIECE = 32, ROUNDS = 10 };

static const char code[] =
    "def total(rows):\n    \"\"\"Adds up <rows>.\"\"\"\n    return sum(row[\"n\"] for row in rows)\n";
static const char todos[] =
    "[{\"content\": \"Read the parser\", \"status\": \"completed\", \"active_form\": \"Reading\"}, "
    "{\"status\": \"pending\", \"content\": \"Test it\", \"active_form\": \"Testing\"}]";
static const char question[] =
    "{\"questions\": [{\"question\": \"Which of them?\", \"header\": \"Choice\", \"options\": ["
    "{\"label\": \"One\", \"description\": \"The first\"}, {\"label\": \"Two\", "
    "\"description\": \"The second\"}], \"multi_select\": false}]}";

struct bench {
    struct tokenizer *tokenizer;
    struct grammar_compiler *compiler;
    const json *tools;
};

static double cpu_ms(void) {
    return 1e3 * (double)clock() / CLOCKS_PER_SEC;
}

/* Half are Latin words, a quarter Chinese, a fifth Cyrillic and the rest punctuation. Many start with a space. */
static struct str invent_piece(int id, char *out) {
    static const char marks[] = "\"'(),.:;<=>[]{}/\\_-*\n";
    int kind = (int)(random_bits(id, 0) % 100), n = 0;
    bool latin = kind < 52, chinese = !latin && kind < 77, cyrillic = kind >= 77 && kind < 97;
    if (!chinese && random_bits(id, 1) % 2) out[n++] = ' ';
    int length = 2 + (int)(random_bits(id, 2) % (latin || cyrillic ? 8 : 3));
    for (int i = 0; i < length; i++) {
        int r = (int)(random_bits(id, 3 + i) >> 33);
        int character = latin      ? 'a' + r % 26
                        : chinese  ? 0x4e00 + r % 3000
                        : cyrillic ? 0x430 + r % 32
                                   : marks[r % (COUNT(marks) - 1)];
        n += (int)utf8proc_encode_char(character, (uint8_t *)out + n);
    }
    return (struct str){out, n};
}

/* The toy's tokens, which spell the samples, and invented ones after them. */
static struct grammar_compiler *create_compiler(const struct tokenizer *t) {
    struct str *pieces = allocate(N_TOKENS, sizeof *pieces);
    char *bytes = allocate(N_TOKENS, MAX_PIECE);
    for (int i = 0; i < N_TOKENS; i++)
        pieces[i] = i < tokenizer_size(t) ? tokenizer_piece(t, i) : invent_piece(i, bytes + (size_t)i * MAX_PIECE);
    int stop = tokenizer_find(t, STR("<|im_end|>"));
    double start = cpu_ms();
    struct grammar_compiler *compiler = grammar_compiler_create(pieces, N_TOKENS, &stop, 1);
    printf("vocabulary of %d tokens: %.0f ms\n", N_TOKENS, cpu_ms() - start);
    free(bytes);
    free(pieces);
    return compiler;
}

static struct grammar *time_compile(const struct bench *b, enum call_form form, const char *label, struct error *err) {
    double start = cpu_ms();
    struct grammar *g =
        grammar_of_call(b->compiler, form, b->tools, tokenizer_find(b->tokenizer, STR("</tool_call>")), err);
    printf("compile %d tools, %s: %.1f ms\n", json_count(b->tools), label, cpu_ms() - start);
    return g;
}

/* Frees the text. */
static bool time_masks(const struct bench *b, struct grammar *g, const char *label, char *text, struct error *err) {
    static uint32_t mask[DIV_UP(N_TOKENS, 32)];
    struct tokens tokens = {0};
    bool ok = tokenizer_encode(b->tokenizer, str_of(text), false, &tokens, err);
    double total = 0, worst = 0;
    for (int i = 0; ok && i < ROUNDS * tokens.n; i++) {
        if (i % tokens.n == 0) grammar_restart(g);
        double start = cpu_ms();
        grammar_mask(g, mask);
        ok = grammar_accept(g, tokens.ids[i % tokens.n]) || fail(err, "%s: token %d is refused", label, i);
        double spent = cpu_ms() - start;
        total += spent;
        worst = MAX(worst, spent);
    }
    if (ok) printf("  %s: %.3f ms a token, at worst %.3f\n", label, total / (ROUNDS * tokens.n), worst);
    free(tokens.ids);
    free(text);
    return ok;
}

static bool time_xml(const struct bench *b, struct error *err) {
    grammar_free(time_compile(b, CALLS_XML, "XML", err));
    struct grammar *g = time_compile(b, CALLS_XML, "XML again", err);
    const char *end = "\n</parameter>\n</function>\n</tool_call>";
    bool ok = g &&
              time_masks(b, g, "a file",
                         format("\n<function=write>\n<parameter=file_path>\nsum.py\n</parameter>\n"
                                "<parameter=content>\n%s%s%s%s",
                                code, code, code, end),
                         err) &&
              time_masks(b, g, "a search",
                         format("\n<function=search>\n<parameter=pattern>\ntotal\n</parameter>\n"
                                "<parameter=-n>\ntrue\n</parameter>\n<parameter=head_limit>\n20%s",
                                end),
                         err) &&
              time_masks(b, g, "a list", format("\n<function=write_todos>\n<parameter=todos>\n%s%s", todos, end), err);
    grammar_free(g);
    return ok;
}

static bool time_json(const struct bench *b, struct error *err) {
    struct grammar *g = time_compile(b, CALLS_JSON, "then JSON", err);
    bool ok = g && time_masks(b, g, "a question",
                              format("\n{\"name\": \"ask_user\", \"arguments\": %s}\n</tool_call>", question), err);
    grammar_free(g);
    return ok;
}

int main(void) {
    struct error err;
    json *file = json_load("data/agent_tools.json", &err);
    struct bench b = {file ? tokenizer_load("data/toy-qwen3.5/tokenizer.json", &err) : NULL,
                      .tools = json_get(file, "tools")};
    if (b.tokenizer) b.compiler = create_compiler(b.tokenizer);
    bool ok = b.tokenizer && time_xml(&b, &err) && time_json(&b, &err);
    if (!ok) fprintf(stderr, "%s\n", err.text);
    grammar_compiler_free(b.compiler);
    tokenizer_free(b.tokenizer);
    json_object_put(file);
    return !ok;
}
