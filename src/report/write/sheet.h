/* Headings, paragraphs and tables, written as plain text, Markdown or HTML. Whatever is given is text and never markup.
 */
#pragma once

#include "report/report.h"

enum { SHEET_MAX_COLUMNS = 24 };

struct sheet {
    enum report_form form;
    struct buf *out;
    struct buf text; /* of the paragraph under way, or the table's cells with a NUL after each */
    int n_columns;
    bool is_text[SHEET_MAX_COLUMNS]; /* the others hold numbers, and are set to the right */
};

struct sheet sheet_open(enum report_form form, const char *title, struct buf *out);
void sheet_close(struct sheet *s);

void sheet_add(struct sheet *s, const char *pattern, ...) PRINTF_LIKE(2, 3); /* to what one of the next three ends */
void sheet_heading(struct sheet *s, int level);                              /* 2 or 3 */
void sheet_paragraph(struct sheet *s);
void sheet_cell(struct sheet *s);

/* A table is its columns, then its cells row by row, then its end. A column whose cells are all empty is left out. */
void sheet_text_column(struct sheet *s, const char *title);
void sheet_column(struct sheet *s, const char *title);
void sheet_text(struct sheet *s, const char *text);              /* a whole cell; NULL is empty */
void sheet_number(struct sheet *s, int decimals, double number); /* a whole cell; empty unless finite */
void sheet_end_table(struct sheet *s);

/* In HTML, what comes between these two is folded away under `title`. */
void sheet_fold(struct sheet *s, const char *title);
void sheet_end_fold(struct sheet *s);

void html_escape(struct buf *out, struct str text);
