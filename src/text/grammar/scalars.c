#include "text/grammar/scalars.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "text/grammar.h"

enum {
    MAX_PASSES = 256,   /* in one grammar; later patterns and lengths are not held */
    LENGTH_PASSES = 16, /* what one pair of lengths costs */
    MAX_LENGTH = 1 << 16,
};

#define MAX_BOUND 1e15 /* one further out is as good as none, and doubles are exact up to here */

bool scalar_bound(const json *schema, const char *key, double *out) {
    const json *value = json_get(schema, key);
    if (!json_object_is_type(value, json_type_int) && !json_object_is_type(value, json_type_double)) return false;
    if (isnan(json_object_get_double(value))) return false;
    *out = json_object_get_double(value);
    return true;
}

void scalar_constant(struct ebnf *e, struct buf *body, const json *value, bool bare) {
    ebnf_or(body);
    ebnf_spell(e, body,
               bare && json_object_is_type(value, json_type_string) ? json_str(value) : str_of(json_text(value)));
    if (bare && !value) buf_add(body, STR(" | \"None\""));
    if (bare && json_object_is_type(value, json_type_boolean))
        buf_printf(body, " | \"%s\"", json_object_get_boolean(value) ? "True" : "False");
}

void scalar_boolean(struct buf *body, bool bare) {
    ebnf_or(body);
    buf_printf(body, "\"true\" | \"false\"%s", bare ? " | \"True\" | \"False\"" : "");
}

static bool is_one_of(char c, const char *set) {
    return c && strchr(set, c);
}

/* About how many states a pattern has, or more than MAX_PASSES if it is not to be held. One that is held is anchored
 * and names its characters. Any other could match what JSON escapes or what ends an XML value. */
static int pattern_passes(struct str p) {
    if (!str_starts(p, STR("^")) || !str_ends(p, STR("$")) || p.n > MAX_PASSES) return MAX_PASSES + 1;
    int64_t passes = 0, group = 0;
    bool in_class = false;
    for (const char *c = p.p + 1; c < p.p + p.n - 1 && passes <= MAX_PASSES; c++) {
        bool escaped = *c == '\\';
        c += escaped;
        bool plain =
            escaped ? is_one_of(*c, "dw.-+*?/()[]{}|")
                    : isalnum((unsigned char)*c) || is_one_of(*c, in_class ? "._-+*:/@#%~, ]" : "_-+*?|()[{},:/@#%~ ");
        if (!plain) return MAX_PASSES + 1;
        if (escaped || in_class) {
            passes += !in_class;
            in_class &= escaped || *c != ']';
        } else if (*c == '{') { /* what it repeats is one atom, or a group that is at most all that came before */
            char *end;
            int64_t count = strtoll(c + 1, &end, 10);
            if (*end == ',') count = MAX(count, strtoll(end + 1, NULL, 10));
            passes += MIN(MAX(count, 0), MAX_PASSES) * (c[-1] == ')' ? group : 1);
        } else {
            in_class = *c == '[';
            group = ++passes;
        }
    }
    return (int)MIN(passes, MAX_PASSES + 1);
}

static bool add_pattern(struct ebnf *e, struct buf *body, struct str pattern, bool bare) {
    int passes = MAX(pattern_passes(pattern), 1);
    if (e->passes + passes > MAX_PASSES) return false;
    e->passes += passes;
    struct buf probe = EBNF_BODY;
    buf_add(&probe, STR("root ::= "));
    size_t start = probe.n;
    buf_add(&probe, STR("Regex("));
    ebnf_quote(&probe, str_slice(pattern, 1, pattern.n - 1));
    buf_add(&probe, STR(", json_string=true)"));
    bool valid = grammar_is_valid(buf_str(&probe));
    const char *quote = bare ? "" : "\"\\\"\"";
    if (valid) buf_printf(body, "%s %s %s", quote, probe.p + start, quote);
    buf_free(&probe);
    return valid;
}

/* Only a repeat of single characters is counted fast, so a string goes uncounted from its first escape on. */
static void add_lengths(struct buf *body, int least, int most) {
    const char *plain = "[^\"\\\\\\u0000-\\u001f]";
    buf_printf(body, "\"\\\"\" %s{%d,%d} \"\\\"\"", plain, least, most);
    if (most) buf_printf(body, " | \"\\\"\" %s{0,%d} \"\\\\\" escaped", plain, most - 1);
}

void scalar_string(struct ebnf *e, struct buf *body, const json *schema, bool bare) {
    double least = 0, most = INFINITY;
    scalar_bound(schema, "minLength", &least);
    scalar_bound(schema, "maxLength", &most);
    if (MAX(least, 0) > most) return;
    ebnf_or(body);
    if (add_pattern(e, body, json_str(json_get(schema, "pattern")), bare)) return;
    if (bare) {
        buf_add(body, STR("text"));
    } else if (most <= MAX_LENGTH && e->passes + LENGTH_PASSES <= MAX_PASSES) {
        e->passes += LENGTH_PASSES;
        add_lengths(body, (int)MAX(least, 0), (int)most);
    } else {
        buf_add(body, least > 0 ? STR("filled_string") : STR("string"));
    }
}

/* Covers low to high, neither below 0, with runs of the form: fixed digits, a range of one digit, then any digits. */
static void add_runs(struct buf *body, const char *sign, int64_t low, int64_t high) {
    while (low <= high) {
        int64_t step = 1;
        while (low && low % (step * 10) == 0 && low + step * 10 - 1 <= high) step *= 10;
        int64_t head = low / step, n = MIN(10 - head % 10, (high - low + 1) / step);
        ebnf_or(body);
        buf_printf(body, "\"%s%.0" PRId64 "\" [%d-%d]", sign, head / 10, (int)(head % 10), (int)(head % 10 + n - 1));
        for (int64_t left = step; left > 1; left /= 10) buf_add(body, STR(" [0-9]"));
        low += n * step;
    }
}

static void add_magnitudes(struct buf *body, const char *sign, double low, double high) {
    if (low > high) return;
    int64_t from = (int64_t)MIN(low, MAX_BOUND), next_power = 10;
    if (high < MAX_BOUND) {
        add_runs(body, sign, from, (int64_t)high);
        return;
    }
    int digits = 1;
    for (; next_power <= from; digits++) next_power *= 10;
    add_runs(body, sign, from, next_power - 1);
    buf_printf(body, " | \"%s\" [1-9] [0-9]{%d,}", sign, digits);
}

void scalar_integer(struct ebnf *e, struct buf *body, const json *schema) {
    double low = -INFINITY, high = INFINITY, bound;
    if (scalar_bound(schema, "minimum", &bound)) low = ceil(bound);
    if (scalar_bound(schema, "maximum", &bound)) high = floor(bound);
    if (scalar_bound(schema, "exclusiveMinimum", &bound)) low = MAX(low, floor(bound) + 1);
    if (scalar_bound(schema, "exclusiveMaximum", &bound)) high = MIN(high, ceil(bound) - 1);
    if (low <= -MAX_BOUND && high >= MAX_BOUND) {
        ebnf_or(body);
        buf_add(body, STR("integer"));
        return;
    }
    size_t before = body->n;
    add_magnitudes(body, "", MAX(low, 0), high);
    add_magnitudes(body, "-", MAX(-high, 1), -low);
    e->spelled += (body->n - before) / 8; /* about a state for each class of digits */
}

void scalar_number(struct buf *body, const json *schema) {
    double low, high;
    if (scalar_bound(schema, "minimum", &low) && scalar_bound(schema, "maximum", &high) && low > high) return;
    ebnf_or(body);
    buf_add(body, STR("number"));
}
