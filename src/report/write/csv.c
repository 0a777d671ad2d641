/* The report as one table of RFC 4180: a row for each figure of each group, or for each rung of the ladder. What is
 * unknown is empty. */
#include <stdio.h>

#include "report/write/write.h"

/* A spreadsheet would run a cell that starts as a formula does, so that gets the apostrophe which means text. */
static void add_text(struct buf *out, const char *text) {
    buf_add_byte(out, ',');
    if (!text || !*text) return;
    char first = text[strspn(text, " ")];
    buf_add(out, first && strchr("=+-@", first) ? STR("\"'") : STR("\""));
    for (const char *quote; (quote = strchr(text, '"')); text = quote + 1)
        buf_printf(out, "%.*s\"\"", (int)(quote - text), text);
    buf_add(out, str_of(text));
    buf_add_byte(out, '"');
}

static void add_numbers(struct buf *out, const double *numbers, int n) {
    for (int i = 0; i < n; i++) {
        if (isfinite(numbers[i])) buf_printf(out, ",%.12g", numbers[i]);
        else buf_add_byte(out, ',');
    }
}

static void add_flags(struct buf *out, unsigned caveats) {
    buf_add_byte(out, ',');
    for (int c = 0; c < N_CAVEATS; c++)
        if (caveats >> c & 1) buf_printf(out, "%s%s", caveats & ((1U << c) - 1) ? " " : "", caveat_kinds[c].key);
}

/* The cells that all of a group's rows start with. */
static void add_group(struct buf *out, const struct findings *f, const struct group *g) {
    static const char *const names[] = {"tool", "model", "quantization", "machine", "label", "job"};
    buf_printf(out, "%d", group_id(f, g));
    for (int i = 0; i < COUNT(names); i++) add_text(out, group_condition(g, names[i]));
    double numbers[] = {group_number(g, "prompt_tokens"),
                        group_number(g, "generated_tokens"),
                        group_number(g, "depth"),
                        group_number(g, "batch"),
                        g->n_failures,
                        correct_a_minute(g->outcomes)};
    add_numbers(out, numbers, COUNT(numbers));
    add_flags(out, g->caveats);
    struct buf conditions = {.cap = SIZE_MAX};
    for (const struct condition *c = g->conditions; c < g->conditions + g->n_conditions; c++) {
        if (!condition_is_shown(f->report, c->key)) continue;
        if (conditions.n) buf_add(&conditions, STR("; "));
        buf_add(&conditions, str_of(c->key));
        buf_add(&conditions, STR(": "));
        buf_add(&conditions, str_of(c->value));
    }
    add_text(out, conditions.p);
    buf_free(&conditions);
}

static void add_figure(struct buf *out, const struct group *g, enum figure figure) {
    const struct summary *s = &g->summaries[figure];
    buf_printf(out, ",%s,%s", figure_kinds[figure].key, origin_names[group_origin(g, figure)]);
    if (s->n == 1) { /* the value is every statistic at once, and is spelled once */
        char v[32];
        snprintf(v, sizeof v, "%.12g", s->mean);
        buf_printf(out, ",1,%s,%s,,%s,%s,true,%s\r\n", v, v, v, v, v);
        return;
    }
    double numbers[] = {s->n ? (double)s->n : NAN, s->median, s->mean, s->sd, group_best(g, figure), s->p95};
    add_numbers(out, numbers, COUNT(numbers));
    buf_add(out, !s->n ? STR(",,") : s->p95_is_most ? STR(",true,") : STR(",false,"));
    for (int i = 0; i < s->n; i++) buf_printf(out, i ? " %.12g" : "%.12g", g->samples[figure].values[i]);
    buf_add(out, STR("\r\n"));
}

static void write_group(const struct findings *f, int index, struct buf *out) {
    const struct group *g = &f->report->groups[index];
    struct buf start = {.cap = SIZE_MAX};
    add_group(&start, f, g);
    for (int figure = 0; figure < N_FIGURES; figure++) {
        if (figure >= N_MAIN_FIGURES && !g->samples[figure].n) continue;
        buf_add(out, buf_str(&start));
        add_figure(out, g, figure);
    }
    buf_free(&start);
}

static void write_groups(const struct findings *f, struct buf *out) {
    buf_add(out,
            STR("group,tool,model,quantization,machine,label,job,prompt_tokens,generated_tokens,depth,batch,failures,"
                "correct_per_minute,flags,conditions,figure,origin,n,median,mean,sd,best,p95,p95_is_max,values\r\n"));
    write_items(f, f->report->n_groups, write_group, out);
}

static void write_rungs(const struct findings *f, struct buf *out) {
    buf_add(out,
            STR("group,machine,size,weight_bytes_per_token,prompt_tps,generation_tps,prompt_ratio,generation_ratio,"
                "nominal_ratio,predicted_tps,residual_ms,effective_gbps,fixed_ms,nominal_gbps,measured_gbps\r\n"));
    for (int i = 0; i < f->ladder.n_machines; i++) {
        const struct ladder_machine *m = &f->ladder.machines[i];
        for (const struct rung *r = m->rungs; r < m->rungs + m->n_rungs; r++) {
            if (r->group) buf_printf(out, "%d", group_id(f, r->group));
            add_text(out, m->name);
            add_text(out, r->size.text);
            double numbers[] = {
                r->bytes,         r->prefill,       r->decode,         r->prefill_ratio,   r->decode_ratio,
                m->nominal_ratio, r->predicted,     1e3 * r->residual, m->bandwidth / 1e9, 1e3 * m->fixed_seconds,
                m->nominal / 1e9, m->measured / 1e9};
            add_numbers(out, numbers, COUNT(numbers));
            buf_add(out, STR("\r\n"));
        }
    }
}

void write_as_csv(const struct findings *f, struct buf *out) {
    if (f->options->ladder) write_rungs(f, out);
    else write_groups(f, out);
}
