#include "engine/watchdog.h"

#include "base/buf.h"

struct watchdog {
    const struct tokenizer *tokenizer;
    const int *tokens;
    int n_prompt;
    int first, n; /* the tokens that are watched */

    /* By period: how many tokens in a row have equalled the one that far back. Counting for every period costs less
     * than a microsecond, since the loop is vectorized, and unlike a table of hashes it misses nothing. */
    int matches[WATCHDOG_MAX_PERIOD + 1];

    struct cycle {
        int period, start;
        int allowed; /* tokens */
    } cycle;         /* the last one that was judged */
};

struct watchdog *watchdog_create(const struct tokenizer *t, const int *tokens, int n_prompt) {
    struct watchdog *w = allocate(1, sizeof *w);
    *w = (struct watchdog){t, tokens, n_prompt, n_prompt, n_prompt};
    return w;
}

/* Beyond ASCII, a character counts by its first byte. Those of punctuation, arrows and box drawing are C2 and E2. */
static bool is_letter(uint8_t byte) {
    return ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || (byte > 0xc2 && byte != 0xe2);
}

static struct buf spell(const struct watchdog *w, int begin, int end, bool only_letters) {
    struct buf text = {.cap = SIZE_MAX};
    for (int i = begin; i < end; i++) {
        struct str piece = tokenizer_piece(w->tokenizer, w->tokens[i]);
        for (size_t at = 0; at < piece.n; at++)
            if (!only_letters || is_letter((uint8_t)piece.p[at])) buf_add_byte(&text, piece.p[at]);
    }
    return text;
}

static int most_in_a_row(struct str text, struct str part) {
    int most = 0;
    for (const char *found; part.n && (found = memmem(text.p, text.n, part.p, part.n));) {
        int n = 0;
        for (text = str_slice(text, found - text.p, text.n); str_starts(text, part); n++)
            text = str_slice(text, part.n, text.n);
        most = MAX(most, n);
    }
    return most;
}

/* Reads the whole prompt, but only once for a cycle that is hundreds of tokens long. A cycle with letters is sought by
 * them alone, since agents show files with line numbers. A copy may begin and end in the middle of a round. */
static int tokens_allowed(const struct watchdog *w, int period) {
    struct buf round = spell(w, w->n - period, w->n, true);
    bool lettered = round.n;
    if (!lettered) round = spell(w, w->n - period, w->n, false);
    struct buf prompt = spell(w, 0, w->n_prompt, lettered);
    int copies = most_in_a_row(buf_str(&prompt), buf_str(&round));
    buf_free(&prompt);
    buf_free(&round);
    return (int)MIN(MAX((int64_t)(copies + 2) * period, lettered ? 0 : WATCHDOG_PLAIN_TOKENS), INT32_MAX);
}

static inline bool is_long(int period, int matches) {
    return (matches >= (WATCHDOG_ROUNDS - 1) * period) & (matches + period >= WATCHDOG_TOKENS);
}

/* Returns whether the tokens end in a long cycle. */
static bool count_matches(int *restrict matches, const int *restrict last, int max_period) {
    int any = 0;
    for (int period = 1; period <= max_period; period++) {
        matches[period] = last[-period] == *last ? matches[period] + 1 : 0;
        any |= is_long(period, matches[period]);
    }
    return any;
}

static int start_of(const struct watchdog *w, int period) {
    return w->n - period - w->matches[period];
}

bool watchdog_advance(struct watchdog *w) {
    int last = w->n++;
    if (!count_matches(w->matches, w->tokens + last, MIN(last - w->first, WATCHDOG_MAX_PERIOD))) return false;
    int period = 1;
    while (!is_long(period, w->matches[period])) period++;
    if (w->cycle.period != period || w->cycle.start != start_of(w, period))
        w->cycle = (struct cycle){period, start_of(w, period), tokens_allowed(w, period)};
    if (w->n - w->cycle.start < w->cycle.allowed) return false;
    memset(w->matches, 0, sizeof w->matches);
    w->first = w->n;
    return true;
}
