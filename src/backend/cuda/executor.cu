/* Launches a pass's stages. Decode and draft passes replay CUDA graphs, captured for each bucket of rows. */
#include "backend/cuda/executor.cuh"

static int round_up_rows(int rows) {
    int power = 1;
    while (power < rows) power *= 2;
    return power;
}

/* DeltaNet's kernel for long spans takes so much shared memory that it slows a batch, whose spans are mostly short. So
 * passes of more than an octet have a bucket for each kind. */
Bucket Executor::bucket_of(int rows, int span_rows) const {
    const int most_rows = round_up_rows(rows);
    const bool short_spans = most_rows > OCTET && span_rows <= LAZY_ROWS;
    return {most_rows, std::min({most_rows, 1 + plan.bounds.draft, short_spans ? LAZY_ROWS : DECODE_ROWS})};
}

Bucket Executor::bucket_of(const Pass &pass) const {
    int longest = 0;
    for (int i = 0; i < pass.n_spans; i++) longest = std::max(longest, pass.spans[i].n_rows);
    return bucket_of(pass.n_rows, longest);
}

template <class F>
void Executor::timed(int index, F launch) {
    if (!op_seconds) return launch();
    float milliseconds;
    check(cudaEventRecord(started.get(), gpu.stream), "timing an op");
    launch();
    check(cudaEventRecord(ended.get(), gpu.stream), "timing an op");
    gpu.finish();
    check(cudaEventElapsedTime(&milliseconds, started.get(), ended.get()), "timing an op");
    op_seconds[index] += milliseconds / 1e3;
}

void Executor::launch_decode_ops(int first, int end, Purpose purpose, Bucket bucket) {
    for (int i = first; i < end; i++)
        timed(i, [&] {
            if (plan.streamer) plan.streamer->before(i, first);
            launch_decode(gpu, plan, i, purpose, bucket);
        });
}

void Executor::launch_start(Bucket bucket) {
    launch_decode_ops(plan.layers.first, ple_start, Purpose::TRUNK, bucket);
}

void Executor::launch_to_final_norm(Bucket bucket) {
    launch_decode_ops(ple_start, plan.stage(STAGE_FINAL_NORM).end, Purpose::TRUNK, bucket);
}

void Executor::launch_decode_stage(stage_kind kind, Purpose purpose, Bucket bucket) {
    launch_decode_ops(plan.stage(kind).first, plan.stage(kind).end, purpose, bucket);
}

void Executor::launch_from_lm_head(Bucket bucket) {
    launch_decode_stage(STAGE_LM_HEAD, Purpose::TRUNK, bucket);
    launch_decode_stage(STAGE_MTP_KV, Purpose::MTP_KV, bucket);
    launch_decode_stage(STAGE_DFLASH_KV, Purpose::DFLASH, bucket);
}

void Executor::launch_step(Bucket bucket) {
    if (!plan.is_last()) return launch_decode_ops(ple_start, plan.layers.end, Purpose::TRUNK, bucket);
    launch_to_final_norm(bucket);
    launch_from_lm_head(bucket);
}

void Executor::launch_draft(Bucket bucket) {
    launch_decode_stage(STAGE_MTP, Purpose::MTP, bucket);
    launch_decode_stage(STAGE_MTP_FINAL_NORM, Purpose::MTP, bucket);
}

void Executor::launch_prefill_ops(int first, int end, const Prefill &prefill) {
    for (int i = first; i < end; i++)
        timed(i, [&] {
            if (plan.streamer) plan.streamer->before(i, first);
            launch_prefill(gpu, plan, i, prefill);
        });
}

template <class F>
Executor::Graph Executor::capture(F launch) {
    Owned<cudaGraph_t, cudaGraphDestroy> graph;
    const auto end_capture = [&] {
        cudaGraph_t captured = nullptr;
        const cudaError_t status = cudaStreamEndCapture(gpu.stream, &captured);
        graph.reset(captured);
        return status;
    };
    check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
    try {
        launch();
    } catch (...) {
        end_capture(); /* or no memory could be freed */
        throw;
    }
    check(end_capture(), "capturing a graph");
    cudaGraphExec_t ready;
    check(cudaGraphInstantiate(&ready, graph.get()), "building a graph");
    Graph owned(ready);
    check(cudaGraphUpload(ready, gpu.stream), "building a graph");
    return owned;
}

/* `launch` makes the graph's launches one by one, where ops are timed or there is no graph. */
template <class F>
void Executor::replay(const Graph &graph, F launch) {
    if (graph && !op_seconds) return check(cudaGraphLaunch(graph.get(), gpu.stream), "launching a graph");
    gpu.finish(); /* as in decode_to_final_norm() */
    launch();
}

Executor::Executor(const Gpu &gpu, const Plan &plan)
    : gpu(gpu), plan(plan), embed(plan.stage(STAGE_EMBED).first),
      ple_start(plan.holds_ple_lookup() ? plan.ple_lookup->out : plan.layers.first) {
    if (plan.source.encoder) return;  /* it never decodes, so it needs no graphs */
    if (plan.bounds.pageable) return; /* the host takes part in every layer */
    const int most_rows = std::min({plan.decode_rows(), plan.bounds.rows, plan.bounds.slots * (1 + plan.bounds.draft)});
    for (int rows = 1; rows <= round_up_rows(most_rows); rows *= 2) {
        for (const Bucket bucket : {bucket_of(rows, 1), bucket_of(rows, DECODE_ROWS)}) {
            if (steps[bucket]) continue;
            if (ple_start > plan.layers.first) starts[bucket] = capture([&] { launch_start(bucket); });
            steps[bucket] = capture([&] { launch_step(bucket); });
        }
    }
    if (!plan.is_last()) return;
    const int draft_rows = std::min(plan.decode_rows(), plan.bounds.slots);
    for (int rows = 1; program_has_mtp(&plan.source) && rows <= round_up_rows(draft_rows); rows *= 2) {
        const Bucket bucket = bucket_of(rows, 1);
        drafts[bucket] = capture([&] { launch_draft(bucket); });
    }
    const int block = plan.source.dflash.block,
              block_rows = std::min({DECODE_ROWS, plan.bounds.rows, plan.bounds.slots * block});
    for (int rows = round_up_rows(block); block && rows <= round_up_rows(block_rows); rows *= 2) {
        const Bucket bucket = bucket_of(rows, block);
        blocks[bucket] = capture([&] { launch_decode_stage(STAGE_DFLASH, Purpose::DFLASH, bucket); });
    }
}

/* Overwrites embeddings in every hyper-connection stream. */
void Executor::send_inputs(Rows<float> stream, const input_rows *inputs, int n_inputs) const {
    const int width = plan.source.hidden_size;
    for (int i = 0; i < n_inputs; i++)
        for (int column = 0; column < program_stream_width(&plan.source); column += width)
            gpu.send_rows(stream.from_row(inputs[i].first).from_column(column), inputs[i].rows, inputs[i].n, width);
}

void Executor::run_decode_embed(const Pass &pass, const input_rows *inputs, int n_inputs) {
    const DecodeStream &stream = plan.decode_stream;
    timed(embed, [&] {
        embed_decode(gpu, pass, plan.pass, plan.slots, plan.embedding(), stream, plan.nodes[embed].out_norm);
        send_inputs(stream.values, inputs, n_inputs);
        /* Selecting the rows in place works out their weighted copies and sums of squares again. */
        if (n_inputs) select_rows(gpu, pass, plan.pass, stream.values, stream, plan.nodes[embed].out_norm);
    });
}

void Executor::start_decode(const Pass &pass) {
    const Bucket bucket = bucket_of(pass);
    if (plan.streamer) plan.streamer->count_decode_pass();
    if (ple_start > plan.layers.first) replay(starts[bucket], [&] { launch_start(bucket); });
}

void Executor::finish_decode(const Pass &pass) {
    const Bucket bucket = bucket_of(pass);
    replay(steps[bucket], [&] { launch_step(bucket); });
}

void Executor::decode_to_final_norm(const Pass &pass) {
    gpu.finish(); /* kernels read the Pass before their PDL wait, so the kernel that wrote it must be over */
    launch_to_final_norm(bucket_of(pass));
}

void Executor::decode_from_lm_head(const Pass &pass) {
    launch_from_lm_head(bucket_of(pass));
}

void Executor::run_draft(const Pass &pass, int n_tokens) {
    const Bucket bucket = bucket_of(pass);
    publish_pass(gpu, pass, plan.pass, plan.slots, pass.n_rows);
    replay(drafts[bucket], [&] { launch_draft(bucket); });
    timed(plan.stage(STAGE_MTP_LM_HEAD).first,
          [&] { launch_draft_lm_head(gpu, plan, STAGE_MTP_LM_HEAD, bucket.rows, n_tokens); });
}

void Executor::run_blocks(const Pass &pass, int n_tokens, Rows<float> projected, candidates *out) {
    const Bucket bucket = bucket_of(pass);
    const Node &input = plan.first_node(STAGE_DFLASH);
    const int selector = plan.stage(STAGE_DFLASH_SELECTOR).first, head = plan.stage(STAGE_DFLASH_LM_HEAD).first;
    timed(input.out, [&] {
        embed_blocks(gpu, pass, plan.pass, plan.embedding().table, input.block_input.mask, plan.decode_stream,
                     input.out_norm);
    });
    replay(blocks[bucket], [&] { launch_decode_stage(STAGE_DFLASH, Purpose::DFLASH, bucket); });
    if (selector != head) timed(selector, [&] { launch_selector(gpu, plan, bucket.rows, projected); });
    timed(head, [&] { launch_draft_lm_head(gpu, plan, STAGE_DFLASH_LM_HEAD, bucket.rows, n_tokens); });
    const int top_k = plan.stage(STAGE_DFLASH_TOP_K).first;
    timed(top_k, [&] { list_candidates(gpu, sampler_of(top_k, n_tokens), pass.n_draws, out); });
}

void Executor::run_prefill_embed(const Prefill &prefill) {
    timed(embed, [&] {
        embed_prefill(gpu, prefill.pass, plan.pass, plan.slots, plan.embedding(), plan.stream);
        for (int i = 0; i < prefill.pass.n_spans; i++) {
            const span &s = prefill.chunks[i];
            const Rows<float> rows = plan.stream.from_row(prefill.pass.spans[i].first_row);
            send_inputs(rows, s.inputs, s.n_inputs);
            if (plan.source.encoder)
                add_embeddings(gpu, plan.nodes[embed].added, s.second_text, s.n_rows, plan.source.hidden_size, rows);
        }
    });
}

void Executor::run_prefill(const Prefill &prefill) {
    launch_prefill_ops(plan.layers.first, plan.layers.end, prefill);
}

void Executor::run_draft_kv(const Prefill &prefill) {
    publish_pass(gpu, prefill.pass, plan.pass, plan.slots, 0);
    for (const stage_kind kind : {STAGE_MTP_KV, STAGE_DFLASH_KV})
        launch_prefill_ops(plan.stage(kind).first, plan.stage(kind).end, prefill);
}

void Executor::run_final_norm(const Pass &pass, int first_row) {
    const stage s = plan.stage(STAGE_FINAL_NORM);
    timed(s.first, [&] {
        select_rows(gpu, pass, plan.pass, plan.stream.from_row(first_row), plan.decode_stream,
                    plan.nodes[s.first].out_norm);
    });
    launch_decode_ops(s.first + 1, s.end, Purpose::TRUNK, bucket_of(pass));
}

void Executor::run_lm_head(const Pass &pass) {
    launch_decode_stage(STAGE_LM_HEAD, Purpose::TRUNK, bucket_of(pass));
}

Rows<float> Executor::run_encoder(const Prefill &texts) {
    run_prefill_embed(texts);
    const stage last = plan.stage(STAGE_FINAL_NORM);
    for (int i = embed + 1; i < last.end; i++) timed(i, [&] { launch_encoder(gpu, plan, i, texts); });
    const value &result = plan.source.values[last.out];
    if (result.kind == VALUE_STREAM) return plan.encoder_stream(last.out);
    widen_rows(gpu, plan.prefill_operand(last.out), texts.n_out(), result.width, plan.sums);
    return plan.sums;
}

void Executor::run_vision(const span &s, op_range part) {
    for (int i = 0; i < plan.source.n_ops; i++)
        if (part_contains(part, i)) timed(i, [&] { launch_vision(gpu, plan, i, s); });
    receive_vision(gpu, plan, s, part);
}

Rows<float> Executor::final_rows(const Pass &pass) const {
    const int out = plan.stage(STAGE_FINAL_NORM).out;
    const value &v = plan.source.values[out];
    if (v.kind == VALUE_STREAM) return plan.decode_stream.values;
    if (v.kind == VALUE_PROJECTION) return plan.projection(plan.decode, {out, 0});
    widen_rows(gpu, plan.feature(plan.decode, out), pass.n_rows, v.width, plan.widened);
    return plan.widened;
}

Sampler Executor::sampler_of(int index, int n_tokens) const {
    Sampler sampler = plan.sampler;
    sampler.n_tokens = n_tokens;
    sampler.logits = logits(index);
    return sampler;
}

void Executor::run_sample(const Pass &pass, int index, int n_tokens) {
    timed(index, [&] { sample(gpu, sampler_of(index, n_tokens), pass.n_draws); });
}
