/* The ladder in the report for people. */
#include "report/write/sheet.h"
#include "report/write/write.h"

static void write_fits(const struct ladder *l, struct sheet *s) {
    static const char *const titles[] = {"effective GB/s", "fixed ms",  "models fitted", "nominal GB/s", "% of nominal",
                                         "nominal ratio",  "read GB/s", "% of read",     "read ratio"};
    sheet_text_column(s, "machine");
    for (int i = 0; i < COUNT(titles); i++) sheet_column(s, titles[i]);
    for (const struct ladder_machine *m = l->machines; m < l->machines + l->n_machines; m++) {
        sheet_text(s, m->title);
        sheet_number(s, 1, m->bandwidth / 1e9);
        sheet_number(s, 2, m->fixed_seconds * 1e3);
        sheet_number(s, 0, isnan(m->bandwidth) ? 0 : m->n_fitted);
        sheet_number(s, 0, m->nominal / 1e9);
        sheet_number(s, 1, 100 * m->bandwidth / m->nominal);
        sheet_number(s, 2, l->n_machines > 1 ? m->nominal_ratio : NAN);
        sheet_number(s, 1, m->measured / 1e9);
        sheet_number(s, 1, 100 * m->bandwidth / m->measured);
        sheet_number(s, 2, l->n_machines > 1 ? m->measured_ratio : NAN);
    }
    sheet_end_table(s);
}

static void write_rungs(const struct ladder_machine *m, struct sheet *s) {
    static const char *const titles[] = {"GB a token",   "prefill tok/s", "decode tok/s",    "prefill ratio",
                                         "decode ratio", "nominal ratio", "predicted tok/s", "residual ms"};
    bool is_base = m == m->base;
    sheet_add(s, "%s", m->name);
    if (group_condition(m->first, "prompt_tokens")) sheet_add(s, ": %s", group_test(m->first).text);
    sheet_heading(s, 3);
    sheet_text_column(s, "model");
    sheet_text_column(s, "quantization");
    for (int i = 0; i < COUNT(titles); i++) sheet_column(s, titles[i]);
    sheet_text_column(s, "note");
    for (const struct rung *r = m->rungs; r < m->rungs + m->n_rungs; r++) {
        sheet_text(s, r->size.text);
        sheet_text(s, r->group ? group_condition(r->group, "quantization") : NULL);
        sheet_number(s, 2, r->bytes / 1e9);
        sheet_number(s, 1, r->prefill);
        sheet_number(s, 1, r->decode);
        sheet_number(s, 1, is_base ? NAN : r->prefill_ratio);
        sheet_number(s, 1, is_base ? NAN : r->decode_ratio);
        sheet_number(s, 1, is_base || isnan(r->decode_ratio) ? NAN : m->nominal_ratio);
        sheet_number(s, 1, r->predicted);
        sheet_number(s, 2, r->residual * 1e3);
        sheet_add(s, "%s%s%s", r->group ? "" : "not run", !r->group && r->sparse ? "; " : "",
                  r->sparse ? "experts: outside the fit" : "");
        sheet_cell(s);
    }
    sheet_end_table(s);
}

void write_ladder(const struct findings *f, struct sheet *s) {
    const struct ladder *l = &f->ladder;
    sheet_add(s, "Ladder");
    sheet_heading(s, 2);
    sheet_add(
        s,
        "Seconds a token = bytes a token / effective bandwidth + fixed cost, by least squares over the dense models. "
        "Nominal bandwidth is the maker's figure, and read bandwidth is measured. A residual is the measured time "
        "less the predicted.");
    if (l->n_machines > 1) sheet_add(s, " Ratios are to %s.", l->base->name);
    sheet_paragraph(s);
    if (s->form == REPORT_HTML) chart_ladder(f, s);
    write_fits(l, s);
    for (int i = 0; i < l->n_machines; i++) write_rungs(&l->machines[i], s);
}
