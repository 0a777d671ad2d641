#include "cli/output.h"

#include <math.h>
#include <unistd.h>

static void write_escaped(FILE *to, struct str text) {
    const uint8_t *bytes = (const uint8_t *)text.p;
    for (size_t i = 0; i < text.n; i++) {
        bool c0 = (bytes[i] < ' ' && bytes[i] != '\n' && bytes[i] != '\t') || bytes[i] == 0x7f;
        bool c1 = bytes[i] == 0xc2 && i + 1 < text.n && bytes[i + 1] < 0xa0; /* U+0080 to U+009F */
        i += c1;
        if (c0 || c1) fprintf(to, "\\u%04x", bytes[i]);
        else putc(bytes[i], to);
    }
}

void output_text(FILE *to, struct str text, bool dim) {
    if (!isatty(fileno(to))) {
        fwrite(text.p, 1, text.n, to);
        return;
    }
    if (dim) fputs("\x1b[2m", to);
    write_escaped(to, text);
    if (dim) fputs("\x1b[0m", to);
}

void output_json(json *value) {
    output_text(stdout, str_of(json_text(value)), false);
    putchar('\n');
    json_object_put(value);
}

json *put(json *object, const char *key, json *value) {
    json_object_object_add(object, key, value);
    return value;
}

void put_text(json *object, const char *key, struct str text) {
    put(object, key, json_object_new_string_len(text.p, (int)text.n));
}

void put_int(json *object, const char *key, int64_t number) {
    put(object, key, json_object_new_int64(number));
}

void put_real(json *object, const char *key, double number) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.7g", number);
    put(object, key, isfinite(number) ? json_object_new_double_s(number, digits) : NULL);
}

void put_bool(json *object, const char *key, bool flag) {
    put(object, key, json_object_new_boolean(flag));
}
