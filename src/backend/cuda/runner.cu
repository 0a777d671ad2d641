#include "backend/cuda/runner.cuh"

static bool is_generated(const span &s) {
    return s.n_rows == 1 + s.n_draft;
}

footprint Runner::measure(const program &source, const limits &bounds) {
    footprint size = Plan(source, bounds).size;
    if (size.state) size.state += sizeof(SlotState);
    return size;
}

Runner::Runner(const Gpu &gpu, const program &source, const limits &bounds)
    : gpu(gpu), plan(source, bounds), tables((size_t)bounds.slots * plan.slots.pages.stride), slots(bounds.slots) {
    plan.load(gpu);
    walker = std::make_unique<Walker>(gpu, plan);
    for (Pending &pending : queue) {
        pending.sampled = PinnedMemory(sizeof(int) * bounds.out_rows, "sampled tokens");
        pending.destinations.reserve(bounds.out_rows);
    }
    gpu.finish();
}

Runner::~Runner() {
    cudaStreamSynchronize(gpu.stream);
}

void Runner::reserve(int n_pages) {
    assert(n_pages <= plan.bounds.pages);
    const int missing = n_pages - (int)pages.size();
    if (missing <= 0) return;
    slabs.emplace_back(missing * plan.size.page, "KV pages");
    gpu.clear(slabs.back().get(), missing * plan.size.page); /* a page is saved whole, however little it holds */
    for (int i = 0; i < missing; i++) pages.push_back(slabs.back().get() + i * plan.size.page);
}

/* Sends the end of the slot's page table, from the first entry that differs. */
void Runner::send_pages(const span &s) {
    char **table = &tables[(size_t)s.slot * plan.slots.pages.stride];
    const int n = DIV_UP(s.pos + s.n_rows, PAGE_TOKENS);
    int same = 0;
    while (same < n && table[same] == pages.at(s.pages[same])) same++;
    for (int i = same; i < n; i++) table[i] = pages.at(s.pages[i]);
    if (same < n) gpu.send(plan.slots.pages[s.slot] + same, table + same, (n - same) * sizeof *table);
}

void Runner::add_span(Pass &pass, const span &s, bool generated) {
    int &settled = slots[s.slot].settled;
    const int n_accepted = s.pos && plan.size.state ? s.pos - settled : 0;
    assert(n_accepted >= 0 && n_accepted <= 1 + plan.bounds.draft);
    settled = generated ? s.pos : s.pos + s.n_rows;
    send_pages(s);
    for (int i = 0; generated && i < s.n_rows; i++) {
        pass.span_of[pass.n_rows + i] = pass.n_spans;
        pass.tokens[pass.n_rows + i] = s.tokens ? s.tokens[i] : -1;
    }
    pass.spans[pass.n_spans++] = {s.slot, s.pos, pass.n_rows, s.n_rows, n_accepted};
    pass.n_rows += s.n_rows;
}

/* For `n` of the span's outputs, whose rows in the pass start at `first_row`. */
void Runner::add_draws(Builder &b, const span &s, int first_out, int n, int first_row) {
    if (!n) return;
    Pending &pending = queue[submitted % BACKEND_QUEUE];
    const int n_tokens = plan.sampler.n_tokens, mask_words = DIV_UP(n_tokens, 32);
    sampling settings = *s.sampling;
    settings.biases = plan.biases[b.pass.n_draws];
    if (settings.top_k >= n_tokens) settings.top_k = 0;
    if (settings.n_biases)
        gpu.send(plan.biases[b.pass.n_draws], s.sampling->biases, settings.n_biases * sizeof(logit_bias));
    for (int out = first_out; out < first_out + n; out++) {
        const int index = b.pass.n_draws++;
        b.masks[index] = s.masks ? s.masks + (size_t)out * mask_words : nullptr;
        b.pass.draws[index] = {settings,
                               first_row + out - first_out,
                               s.slot,
                               s.pos + s.n_rows - s.n_out + out,
                               out == s.n_out - 1,
                               s.masks ? plan.masks[index] : nullptr,
                               (int *)pending.sampled.get() + pending.destinations.size()};
        b.logits[index] = s.logits ? s.logits + (size_t)out * n_tokens : nullptr;
        pending.destinations.push_back(s.sampled + out);
    }
}

void Runner::fill_masks() {
    if (unfilled && unfilled->fill_masks) unfilled->fill_masks(unfilled->context);
    unfilled = nullptr;
}

/* The device is busy with the pass meanwhile, so its masks cost no time. */
void Runner::run_draws(const Builder &b) {
    if (!b.pass.n_draws) return;
    fill_masks();
    for (int i = 0; i < b.pass.n_draws; i++)
        if (b.masks[i]) gpu.send(plan.masks[i], b.masks[i], DIV_UP(plan.sampler.n_tokens, 32) * sizeof(uint32_t));
    walker->run_sample(b.pass);
    for (int i = 0; i < b.pass.n_draws; i++)
        if (b.logits[i])
            gpu.receive(b.logits[i], plan.sampler.logits[b.pass.draws[i].row], plan.sampler.n_tokens * sizeof(float));
}

void Runner::run_generated(const batch &work) {
    for (const span *s = work.spans, *end = s + work.n_spans; s < end;) {
        Builder b;
        for (; s < end && (!is_generated(*s) || b.pass.n_rows + s->n_rows <= FEW_ROWS); s++) {
            if (!is_generated(*s)) continue;
            add_span(b.pass, *s, true);
            add_draws(b, *s, 0, s->n_out, b.pass.n_rows - s->n_out);
        }
        if (b.pass.n_rows) walker->run_generated(b.pass);
        run_draws(b);
    }
}

void Runner::run_prompt(const span &s) {
    Pass prompt = {};
    add_span(prompt, s, false);
    gpu.send(plan.slots.tokens[s.slot] + s.pos, s.tokens, s.n_rows * sizeof *s.tokens);
    walker->run_prompt(prompt);
    for (int out = 0; out < s.n_out; out += FEW_ROWS) {
        Builder b;
        b.pass.n_rows = std::min(FEW_ROWS, s.n_out - out);
        add_draws(b, s, out, b.pass.n_rows, 0);
        walker->run_outputs(b.pass, s.n_rows - s.n_out + out);
        run_draws(b);
    }
}

void Runner::submit(const batch &work, double *op_seconds) {
    batch_check(&work, &plan.source, &plan.bounds);
    assert(submitted - waited < BACKEND_QUEUE);
    walker->op_seconds = op_seconds;
    unfilled = &work;
    run_generated(work);
    for (const span *s = work.spans; s < work.spans + work.n_spans; s++)
        if (!is_generated(*s)) run_prompt(*s);
    fill_masks();
    check(cudaEventRecord(queue[submitted++ % BACKEND_QUEUE].done.get(), gpu.stream), "submitting a step");
}

void Runner::wait() {
    assert(waited != submitted);
    Pending &pending = queue[waited++ % BACKEND_QUEUE];
    check(cudaEventSynchronize(pending.done.get()), "running a step");
    const int *token = (const int *)pending.sampled.get();
    for (int *destination : pending.destinations) *destination = *token++;
    pending.destinations.clear();
}

void Runner::seq_save(int slot, void *state) const {
    if (!plan.size.state) return;
    gpu.receive(state, plan.slots.states + slot * plan.size.state, plan.size.state);
    memcpy((char *)state + plan.size.state, &slots[slot], sizeof(SlotState));
}

void Runner::seq_load(int slot, const void *state, const int *tokens, int n) {
    gpu.send(plan.slots.tokens[slot], tokens, n * sizeof *tokens);
    if (!plan.size.state) return;
    gpu.send(plan.slots.states + slot * plan.size.state, state, plan.size.state);
    memcpy(&slots[slot], (const char *)state + plan.size.state, sizeof(SlotState));
}

void Runner::page_save(int page, void *kv) const {
    gpu.receive(kv, pages.at(page), plan.size.page);
}

void Runner::page_load(int page, const void *kv) {
    gpu.send(pages.at(page), kv, plan.size.page);
}
