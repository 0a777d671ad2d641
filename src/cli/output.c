#include "cli/output.h"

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
