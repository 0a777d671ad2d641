/* Runs a batch on MLX: builds one lazy graph from the passes of backend/step.h, and evaluates it asynchronously. */
#include "backend/mlx/runner.h"

Runner::Runner(const program &source, const limits &within, const ComputeMode &mode, int threads, KernelTrials &trials)
    : plan(source, mode, threads, trials), store{Kv(Plan::kv_layers(source), mode, within),
                                                 std::vector<Sequence>(within.slots),
                                                 std::vector<State>(within.snapshots)},
      bounds(within) {
    step_init(&schedule, &source, &bounds, {});
}

Runner::~Runner() {
    step_free(&schedule);
}

/* Returns a slot's recurrent state without the rejected drafts, which are those from `pos` on. */
State Runner::rolled_back(const Sequence &sequence, int pos) const {
    if (!pos) return Plan::blank_state(plan.source, plan.mode.type);
    State state = sequence.state;
    for (RecurrentState &recurrent : state) {
        assert(pos >= sequence.committed && pos - sequence.committed <= recurrent.drafts());
        recurrent.past = cut(recurrent.past, 0, 0, recurrent.history + pos - sequence.committed);
    }
    return state;
}

static array given_tokens(const span &s, const Sequence &sequence) {
    return s.tokens ? array(s.tokens, {span_given_tokens(&s)}, mx::uint32) : last_rows(*sequence.sampled, 1);
}

/* Rolls the span's slot back to its position, and returns the tokens that the span comes with. */
array Runner::begin(const span &s) {
    Sequence &sequence = store.sequences[s.slot];
    const size_t written = sequence.tokens().size();
    assert((size_t)s.pos <= written);
    sequence.known.resize(s.pos);
    sequence.state = rolled_back(sequence, s.pos);
    sequence.committed = s.pos + s.n_rows - s.n_draft;
    for (int i = 0; i < s.n_snapshot_points; i++)
        store.snapshots[s.snapshot_points[i].snapshot] = sequence.state; /* to be overwritten */
    return given_tokens(s, sequence);
}

static array as_floats(const array &x) {
    return mx::contiguous(mx::astype(x, mx::float32));
}

Draw Runner::draw_of(const Step &step, int index, const uint32_t *masks) const {
    const span &s = step.work.spans[index];
    return {*s.sampling, store.sequences[s.slot].known.data(), s.pos, step.tokens[index], masks};
}

/* Runs a draft pass, which appends one drafted token to each of its spans. */
void Runner::draft(Step &step, const step_pass &planned) {
    const program &p = plan.source;
    const int first_op = p.stages[STAGE_MTP].first;
    Arrays tokens, h;
    for (int row = 0; row < planned.n_spans; row++) {
        const State &state = store.sequences[planned.spans[row].slot].state;
        tokens.push_back(last_rows(step.tokens[planned.origins[row]], 1));
        h.push_back(planned.depth ? step.draft_hidden.at(planned.origins[row])
                                  : last_rows(state[plan.nodes[first_op].recurrent].past, 1));
    }
    Pass pass(plan, store, planned, mx::concatenate(tokens), step.op_seconds);
    pass.draft_hidden = mx::concatenate(h, 0);
    pass.lm_head_rows = step.work.draft_tokens ? planned.n_tokens : 0;
    pass.run();
    const array next_h = pass.normed(pass[p.stages[STAGE_MTP].out], p.ops[first_op].mtp_input.draft_norm);
    const array all_logits = cut(pass[p.stages[STAGE_MTP_LM_HEAD].out], 1, 0, planned.n_tokens);
    std::vector<Draw> draws;
    for (int row = 0; row < planned.n_spans; row++) draws.push_back(draw_of(step, planned.origins[row], nullptr));
    Arrays drawn;
    for (int row = 0, n; row < planned.n_spans; row += n) {
        for (n = 1; row + n < planned.n_spans && are_alike(draws[row], draws[row + n]);) n++;
        const array together = draw_tokens(cut(all_logits, 0, row, n), Draws(draws).subspan(row, n), plan.mode);
        for (int k = 0; k < n; k++) drawn.push_back(cut(together, 0, k, 1));
    }
    for (int row = 0; row < planned.n_spans; row++) {
        const int i = planned.origins[row];
        const span &s = step.work.spans[i];
        const array logits = cut(all_logits, 0, row, 1);
        step.tokens[i] = mx::concatenate({step.tokens[i], drawn[row]});
        step.draft_hidden.insert_or_assign(i, cut(next_h, 0, row, 1));
        if (s.draft_logits) step.results.push_back({as_floats(logits), planned.spans[row].logits});
        if (planned.depth == s.n_draft - 1) step.drafts.push_back({last_rows(step.tokens[i], s.n_draft), s.drafted});
    }
}

/* Runs the trunk pass up to sampling, and returns the logits of its output rows if any are sampled. The Pass ends here,
 * because MLX frees or reuses an array only if nothing holds it. */
std::optional<array> Runner::forward(Step &step, const step_pass &planned) {
    const program &p = plan.source;
    for (int i = 0; i < planned.n_spans; i++) store.sequences[planned.spans[i].slot].latest = step.tokens[i];
    Pass pass(plan, store, planned, mx::concatenate(step.tokens), step.op_seconds);
    const op_range part = planned.part;
    if (part.first) pass.set(p.ops[part.first].layer_norm.in, *between_parts);
    between_parts.reset();
    pass.run();
    if (!part_contains(part, p.n_ops - 1)) {
        between_parts = pass[p.ops[part.end].layer_norm.in];
        step.results.push_back({*between_parts});
        return {};
    }
    for (int i = 0, row = 0; i < planned.n_spans; row += planned.spans[i++].n_out) {
        const span &s = planned.spans[i];
        if (!s.hidden || !s.n_out) continue;
        const array rows = cut(pass[p.stages[STAGE_FINAL_NORM].out], 0, row, s.n_out);
        step.results.push_back({as_floats(pass.normed(rows, p.final_norm)), s.hidden});
    }
    if (!pass_runs(&planned, STAGE_LM_HEAD)) return {};
    return cut(pass[p.stages[STAGE_LM_HEAD].out], 1, 0, p.n_tokens);
}

/* Neighbouring spans that sample alike, and as many rows, share their ops, of which there are up to fifty. */
void Runner::sample(Step &step, const array &all_logits) {
    const double began = clock_seconds();
    const span *spans = step.work.spans;
    for (int first = 0, row = 0, n; first < step.work.n_spans; row += n * spans[first].n_out, first += n) {
        n = 1;
        if (!span_samples(&spans[first])) continue;
        const int rows = spans[first].n_out;
        std::vector<Draw> draws = {draw_of(step, first, spans[first].masks)};
        for (int i = first + 1; i < step.work.n_spans && span_samples(&spans[i]) && spans[i].n_out == rows; i++, n++) {
            const Draw draw = draw_of(step, i, spans[i].masks);
            if (!are_alike(draws[0], draw)) break;
            draws.push_back(draw);
        }
        const array logits = cut(all_logits, 0, row, n * rows);
        array tokens = draw_tokens(logits, draws, plan.mode);
        const array flagged = flag_not_finite(tokens, logits);
        for (int i = 0; i < n; i++) {
            const span &s = spans[first + i];
            store.sequences[s.slot].sampled = cut(tokens, 0, i * rows, rows);
            step.results.push_back({cut(flagged, 0, i * rows, rows), s.sampled});
            if (s.logits) step.results.push_back({as_floats(cut(logits, 0, i * rows, rows)), s.logits});
        }
        if (step.op_seconds) tokens.eval();
    }
    if (step.op_seconds) step.op_seconds[plan.source.stages[STAGE_SAMPLE].first] += clock_seconds() - began;
}

/* Evaluates the outputs and the slots' new state. KV that nothing has led to, such as the drafter's, follows in an
 * evaluation of its own, which the outputs do not wait for. */
void Runner::start(const Step &step, Arrays outputs) {
    store.add_states({step.work.spans, (size_t)step.work.n_spans}, outputs);
    mx::async_eval(std::move(outputs));
    mx::async_eval(store.kv.all_planes());
}

static Arrays arrays_of(const auto &results) {
    Arrays arrays;
    for (const auto &result : results) arrays.push_back(result.values);
    return arrays;
}

static void deliver(auto &results) {
    for (auto &[values, destination] : results) {
        const char *bytes = on_host<char>(values);
        if (destination) memcpy(destination, bytes, values.nbytes());
    }
    results.clear();
}

/* Builds the graph of any batch but one of DFlash blocks. */
void Runner::run_spans(Step &step) {
    const batch &work = step.work;
    for (int i = 0; i < work.n_spans; i++) step.tokens.push_back(begin(work.spans[i]));
    for (int i = 0; i < schedule.n_draft_passes; i++) draft(step, schedule.passes[i]);
    step.draft_hidden.clear();
    const bool masked = std::any_of(work.spans, work.spans + work.n_spans, [](const span &s) { return s.masks; });
    if (masked) mx::async_eval(arrays_of(step.drafts));
    std::optional<array> logits = forward(step, schedule.passes[schedule.n_draft_passes]);
    if (masked) { /* the host works out the masks, which follow the drafts, while the model runs */
        start(step, logits ? Arrays{*logits} : Arrays{});
        deliver(step.drafts);
    }
    if (work.fill_masks) work.fill_masks(work.context);
    if (logits) sample(step, *logits);
    logits.reset();
    step.results.insert(step.results.end(), step.drafts.begin(), step.drafts.end());
}

/* Builds the graph of a batch of DFlash blocks, which leave their slots as they are. */
void Runner::run_blocks(Step &step) {
    const program &p = plan.source;
    const step_pass &planned = schedule.passes[0];
    const Spans blocks(planned.spans, planned.n_spans);
    for (const span &s : blocks) step.tokens.push_back(given_tokens(s, store.sequences[s.slot]));
    Pass pass(plan, store, planned, mx::concatenate(step.tokens), step.op_seconds);
    pass.lm_head_rows = step.work.draft_tokens ? planned.n_tokens : 0;
    pass.run();
    if (step.work.fill_masks) step.work.fill_masks(step.work.context);
    const array best = top_candidates(cut(pass[p.stages[STAGE_DFLASH_LM_HEAD].out], 1, 0, planned.n_tokens));
    int row = 0;
    for (const span &s : blocks) {
        const auto own = [&](stage_kind kind) { return cut(pass[p.stages[kind].out], 0, row, s.n_out); };
        step.results.push_back({mx::contiguous(cut(best, 0, row, s.n_out)), s.candidates});
        if (program_selector_rank(&p)) step.results.push_back({as_floats(own(STAGE_DFLASH_SELECTOR)), s.projected});
        if (s.hidden)
            step.results.push_back(
                {as_floats(pass.normed(own(STAGE_DFLASH_FINAL_NORM), p.dflash.final_norm)), s.hidden});
        row += s.n_out;
    }
}

void Runner::submit(const batch &work, double *op_seconds) {
    batch_check(&work, &plan.source, &bounds);
    assert(queue.size() < BACKEND_QUEUE);
    const span &first = work.spans[0];
    const bool decodes_alone = work.n_spans == 1 && (span_is_decode(&first) || span_is_block(&first));
    if (decodes_alone && plan.needs_sdpa(first)) store.kv.line_up(first);
    store.kv.prepare({work.spans, (size_t)work.n_spans}, !queue.empty());
    Step step = {work, op_seconds};
    step_plan(&schedule, &work);
    if (span_is_block(&first)) run_blocks(step);
    else run_spans(step);
    start(step, arrays_of(step.results));
    if (step.results.empty()) { /* something to wait for, behind all the rest */
        step.results.push_back({-array(0)});
        mx::async_eval(arrays_of(step.results));
    }
    queue.push_back(std::move(step.results));
}

void Runner::wait() {
    deliver(queue.front());
    queue.pop_front();
}

void Runner::snapshot_take(int slot, int pos, int snapshot) {
    State state = rolled_back(store.sequences[slot], pos);
    if (state.empty()) return;
    for (const Node &node : plan.nodes)
        if (node.deltanet) node.deltanet->commit_drafts(state[node.recurrent]);
    for (RecurrentState &recurrent : state) recurrent.past = last_rows(recurrent.past, recurrent.history);
    Arrays all;
    for_each_array(state, [&](array &x) { all.push_back(x); });
    mx::async_eval(std::move(all));
    store.snapshots[snapshot] = state;
}

void Runner::restore(int slot, int snapshot, const int *tokens, int n) {
    const bool has_state = !Plan::blank_state(plan.source, plan.mode.type).empty();
    store.sequences[slot] = {has_state && n ? store.snapshots[snapshot] : State(), n,
                             std::vector<int>(tokens, tokens + n)};
}

void Runner::snapshot_save(int snapshot, void *out) {
    char *next = (char *)out;
    for_each_array(store.snapshots[snapshot], [&](array &x) {
        x = mx::contiguous(x);
        memcpy(next, on_host<char>(x), x.nbytes());
        next += x.nbytes();
    });
}

void Runner::snapshot_load(int snapshot, const void *in) {
    const char *next = (const char *)in;
    store.snapshots[snapshot] = Plan::blank_state(plan.source, plan.mode.type);
    for_each_array(store.snapshots[snapshot], [&](array &x) {
        x = uninitialized(x.shape(), x.dtype());
        memcpy(x.data<char>(), next, x.nbytes());
        next += x.nbytes();
    });
}
