/* Tables with a line of names: CSV as RFC 4180 and spreadsheets have it, with commas, semicolons or tabs, and Markdown.
 * Names are read in lower case with _ between words, so "TTFT (ms)" is ttft_ms. */
#include <ctype.h>
#include <stdlib.h>

#include "report/read/input.h"

struct table {
    char delimiter;
    struct row names; /* as its values */
    char decimal;     /* '.' or ',', or 0 if no number shows which */
    struct str build; /* what llama-bench prints below its table */
};

static struct str unquote(struct row *row, struct str inside) {
    if (!memchr(inside.p, '"', inside.n)) return inside;
    char *plain = allocate(inside.n + 1, 1);
    for (size_t i = 0, n = 0; i < inside.n; i += 1 + (inside.p[i] == '"')) plain[n++] = inside.p[i];
    return row_own(row, plain);
}

/* Moves past a cell and its delimiter or newline. A quoted cell may hold both. */
static bool take_cell(struct input *in, char delimiter, struct row *row, bool *last) {
    const char *p = in->text.p;
    size_t at = in->at, n = in->text.n;
    while (at < n && p[at] == ' ') at++;
    size_t begin = at, quote = 0;
    if (at < n && p[at] == '"' && delimiter != '|') {
        for (at++; at < n && (p[at] != '"' || (at + 1 < n && p[at + 1] == '"'));) at += 1 + (p[at] == '"');
        if (at == n) return false;
        quote = at;
    }
    while (at < n && p[at] != delimiter && p[at] != in->newline) at++;
    row_add(row, STR(""),
            trimmed(quote ? unquote(row, str_slice(in->text, begin + 1, quote)) : str_slice(in->text, begin, at)));
    *last = at == n || p[at] != delimiter;
    in->at = MIN(at + 1, n);
    return true;
}

/* Fails at a quote that is never closed. Markdown's outer bars leave an empty cell at each end, under an empty name. */
static bool take_cells(struct input *in, char delimiter, struct row *row) {
    row_clear(row);
    in->fault = in->at;
    for (bool last = false; !last;)
        if (!take_cell(in, delimiter, row, &last)) return false;
    return true;
}

static struct str normal_name(struct row *row, struct str name) {
    char *normal = allocate(name.n + 1, 1);
    size_t n = 0;
    for (size_t i = 0; i < name.n; i++) {
        uint8_t c = (uint8_t)name.p[i];
        bool no_break_space = c == 0xc2 && i + 1 < name.n && name.p[i + 1] == '\xa0';
        i += no_break_space;
        if (!no_break_space && (isalnum(c) || c >= 0x80)) normal[n++] = (char)tolower(c);
        else if (n && normal[n - 1] != '_') normal[n++] = '_';
    }
    normal[n - (n && normal[n - 1] == '_')] = 0;
    return row_own(row, normal);
}

/* Reads one line alone, and returns the first column that holds a figure, or -1. */
static int take_names(struct input *in, char delimiter, struct row *names) {
    struct input line = {.text = input_take_line(in), .newline = in->newline};
    if (delimiter == '\t') line.text = str_slice(in->text, in->fault, in->at); /* a first name may be empty */
    if (!take_cells(&line, delimiter, names) || names->broken) return -1;
    int found = -1;
    for (int i = names->n - 1; i >= 0; i--) {
        struct str name = names->cells[i].value = normal_name(names, names->cells[i].value);
        if (names_a_figure(name) || str_equal(name, STR("avg_ts"))) found = i;
    }
    return found;
}

/* A title may have a figure's name in it too, but no row follows it. */
static bool has_row_below(struct input below, const struct table *t, int column, struct row *scratch) {
    input_skip_blank_lines(&below);
    struct input again = below;
    if (take_names(&again, t->delimiter, scratch) >= 0 || below.at == below.text.n) return false;
    return scratch->n == t->names.n ? scratch->n > 1 || isdigit((uint8_t)*scratch->cells->value.p)
                                    : scratch->n > column && isdigit((uint8_t)*scratch->cells[column].value.p);
}

static bool take_header(struct input *in, struct table *t) {
    struct str line = input_line(in);
    for (const char *delimiter = "\t;|,"; *delimiter; delimiter++) {
        if (*delimiter != ',' && !memchr(line.p, *delimiter, line.n)) continue;
        struct input after = *in;
        t->delimiter = *delimiter;
        int column = take_names(&after, t->delimiter, &t->names);
        if (column < 0 || !has_row_below(after, t, column, &in->row)) continue;
        in->at = after.at;
        return true;
    }
    return false;
}

static int count_filled(const struct row *row) {
    int n = 0;
    for (int i = 0; i < row->n; i++) n += row->cells[i].value.n > 0;
    return n;
}

/* A table ends at a fence, at a line of prose, or at the names of another. */
static bool ends_here(const struct input *in, const struct table *t, struct row *scratch) {
    struct str line = input_line(in);
    if (in->at == in->text.n || str_starts(line, STR("```")) || str_starts(line, STR("{"))) return true;
    if (t->delimiter == '|' && !memchr(line.p, '|', line.n)) return true;
    struct input after = *in;
    if (!take_cells(&after, t->delimiter, scratch)) return false;
    int n_numbers = 0;
    for (int i = 0; i < scratch->n; i++)
        n_numbers += scratch->cells[i].value.n && isdigit((uint8_t)*scratch->cells[i].value.p);
    if (n_numbers || !count_filled(scratch)) return false;
    after = *in;
    return (count_filled(scratch) == 1 && count_filled(&t->names) > 1 &&
            after.text.p[after.text.n - 1] == in->newline) ||
           take_names(&after, t->delimiter, scratch) >= 0;
}

/* The length of the digits and separators that the text starts with. */
static size_t numeral_length(struct str text) {
    size_t n = 0;
    while (n < text.n && (isdigit((uint8_t)text.p[n]) || (n && (text.p[n] == '.' || text.p[n] == ',')))) n++;
    return n;
}

/* Whether `mark` could stand between thousands, before any `decimal`. */
static bool reads_as(struct str numeral, char mark, char decimal) {
    struct str whole = take_until(&numeral, decimal), first = take_until(&(struct str){whole.p, whole.n}, mark);
    if (memchr(numeral.p, mark, numeral.n) || memchr(numeral.p, decimal, numeral.n)) return false;
    if (first.n == whole.n) return true;
    for (size_t i = first.n; i < whole.n; i++)
        if ((whole.p[i] == mark) != ((i - first.n) % 4 == 0)) return false;
    return first.n <= 3 && *whole.p != '0' && (whole.n - first.n) % 4 == 0;
}

/* Of a cell that is a number, with or without a unit or an exponent. */
static struct str numeral_of(struct str cell) {
    size_t n = numeral_length(cell);
    bool ends = n == cell.n || cell.p[n] == ' ' ||
                (toupper((uint8_t)cell.p[n]) == 'E' && n + 2 < cell.n && strchr("+-", cell.p[n + 1]));
    return str_slice(cell, 0, ends ? n : 0);
}

static bool holds_numbers(struct str name) {
    return names_a_figure(name) || is_among(name, "avg_ts|stddev_ts");
}

/* 1,234 may be either of two numbers, so the figures of the whole table are looked through for one that tells. */
static void survey(struct input in, struct table *t, struct row *row) {
    bool figures[ROW_MAX_CELLS];
    for (int i = 0; i < t->names.n; i++) figures[i] = holds_numbers(t->names.cells[i].value);
    for (; !ends_here(&in, t, row) && take_cells(&in, t->delimiter, row); input_skip_blank_lines(&in)) {
        for (int i = 0; !t->decimal && i < MIN(row->n, t->names.n); i++) {
            struct str numeral = figures[i] ? numeral_of(row->cells[i].value) : STR("");
            if (numeral.n && reads_as(numeral, ',', '.') != reads_as(numeral, '.', ','))
                t->decimal = reads_as(numeral, ',', '.') ? '.' : ',';
        }
    }
    if (!t->decimal && (t->delimiter == ',' || t->delimiter == '|')) t->decimal = '.';
    struct str below = input_line(&in);
    if (str_equal(take_until(&below, ':'), STR("build"))) t->build = take_word(&below);
}

/* Rewrites a number with a point for its decimals and nothing between its thousands. */
static bool respell(struct row *row, struct cell *cell, char decimal, struct error *err) {
    struct str numeral = numeral_of(cell->value), rest = str_slice(cell->value, numeral.n, cell->value.n);
    char point = decimal ? decimal : '.', mark = point == '.' ? ',' : '.';
    if (!numeral.n || (point == '.' && !memchr(numeral.p, ',', numeral.n)) || !reads_as(numeral, mark, point))
        return true;
    if (!decimal)
        return fail(err, "%.*s may have a decimal comma or one between thousands; save the file with decimal points",
                    (int)MIN(numeral.n, 40), numeral.p);
    char *plain = allocate(cell->value.n + 1, 1), *to = plain;
    for (size_t i = 0; i < numeral.n; i++)
        if (numeral.p[i] != mark) *to++ = numeral.p[i] == point ? '.' : numeral.p[i];
    memcpy(to, rest.p, rest.n);
    cell->value = row_own(row, plain);
    return true;
}

static struct str first_filled(const struct row *row) {
    for (int i = 0; i < row->n; i++)
        if (row->cells[i].value.n) return row->cells[i].value;
    return STR("");
}

static bool is_rule(struct str cell) {
    for (size_t i = 0; i < cell.n; i++)
        if (cell.p[i] != '-' && cell.p[i] != ':') return false;
    return cell.n > 1;
}

static bool read_row(struct input *in, const struct table *t, struct error *err) {
    struct row *row = &in->row;
    if (!take_cells(in, t->delimiter, row)) return fail(err, "a quote is never closed");
    struct str first = first_filled(row);
    if (!first.n || (t->delimiter == '|' && is_rule(first))) return true;
    if (is_among(first, "total|totals|sum|mean|average|avg|median|sd|std|stdev|stddev|min|max")) {
        input_warn(in, "this row sums up the others, and is left out");
        return true;
    }
    int n = t->names.n;
    while (row->n > n && !row->cells[row->n - 1].value.n) row->n--;
    while (n > row->n && !t->names.cells[n - 1].value.n) n--;
    if (row->n != n) return fail(err, "this row has %d cells, but the table has %d columns", row->n, n);
    for (struct cell *cell = row->cells; cell < row->cells + n; cell++) {
        cell->key = t->names.cells[cell - row->cells].value;
        if (is_among(cell->value, "true|false"))
            cell->value = tolower(*cell->value.p) == 't' ? STR("true") : STR("false");
        if (!respell(row, cell, t->decimal, err)) return false;
    }
    if (t->build.n) row_set(row, "build_commit", t->build);
    return import_row(in, err);
}

bool read_table(struct input *in, struct error *err) {
    struct table t = {0};
    bool ok = true;
    if (take_header(in, &t)) {
        input_skip_blank_lines(in);
        survey(*in, &t, &in->row);
        for (; ok && !ends_here(in, &t, &in->row); input_skip_blank_lines(in)) ok = read_row(in, &t, err);
    }
    row_free(&t.names);
    return ok;
}
