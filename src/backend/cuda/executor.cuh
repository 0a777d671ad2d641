/* Runs the stages of one pass on the GPU: decode and drafts as CUDA graphs, and prefill kernel by kernel. */
#pragma once

#include <map>

#include "backend/cuda/launch.cuh"

class Executor {
  public:
    Executor(const Gpu &gpu, const Plan &plan);

    /* These two run EMBED, for decode rows, whose `inputs` count rows of the pass, or for prefill chunks whose tokens
     * are in their slots. */
    void run_decode_embed(const Pass &pass, const input_rows *inputs, int n_inputs);
    void run_prefill_embed(const Prefill &prefill);

    /* These two take decode rows through the shard's layers and, in the last shard, on to LM_HEAD and the drafters' KV.
     * The first stops before the PLE lookup, so that the host can fetch its rows meanwhile; the second is one CUDA
     * graph. */
    void start_decode(const Pass &pass);
    void finish_decode(const Pass &pass);

    /* These two replace finish_decode() where final_rows() is wanted, which the drafter would overwrite. They launch
     * the same kernels without a graph. */
    void decode_to_final_norm(const Pass &pass);
    void decode_from_lm_head(const Pass &pass);

    /* Runs a draft pass, up to the first `n_tokens` of its logits. */
    void run_draft(const Pass &pass, int n_tokens);

    /* Runs a pass of DFlash blocks, whose draws are greedy. `projected` is by row and `out` by draw. */
    void run_blocks(const Pass &pass, int n_tokens, Rows<float> projected, candidates *out);

    /* These take prefill chunks through the shard's layers, and later the drafters' KV. */
    void run_prefill(const Prefill &prefill);
    void run_draft_kv(const Prefill &prefill);

    /* Between those two, these run a stage on the decode kernels, for the chunks' rows from `first_row` on. */
    void run_final_norm(const Pass &pass, int first_row);
    void run_lm_head(const Pass &pass);

    /* Takes whole texts, whose tokens are in their slots, through an encoder. Returns where their output rows lie. */
    Rows<float> run_encoder(const Prefill &texts);

    /* Takes an image through a part of a vision tower. The last part gives the span its `hidden`. */
    void run_vision(const span &s, op_range part);

    /* Returns where the result of FINAL_NORM lies for the rows of a pass, before the program's final_norm. */
    Rows<float> final_rows(const Pass &pass) const;

    /* Launches the sample op at `index` for the pass's draws. */
    void run_sample(const Pass &pass, int index, int n_tokens);
    Rows<float> logits(int index) const { return plan.projection(plan.decode, {plan.nodes[index].sample.logits, 0}); }

    /* While set, ops run one at a time and add their seconds to it. */
    double *op_seconds = nullptr;

  private:
    using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

    struct Graphs {
        std::map<std::pair<int, int>, Graph> all;

        Graph &operator[](Bucket bucket) { return all[{bucket.rows, bucket.span_rows}]; }
    };

    const Gpu &gpu;
    const Plan &plan;
    const int embed;     /* the index of the embed op */
    const int ple_start; /* the first op of finish_decode() */
    Graphs starts, steps, drafts, blocks;
    const Event started = create_event(), ended = create_event();

    Bucket bucket_of(int rows, int span_rows) const;
    Bucket bucket_of(const Pass &pass) const;
    template <class F>
    void timed(int index, F launch);
    template <class F>
    Graph capture(F launch);
    template <class F>
    void replay(const Graph &graph, F launch);
    void launch_decode_ops(int first, int end, Purpose purpose, Bucket bucket);
    void send_inputs(Rows<float> stream, const input_rows *inputs, int n_inputs) const;
    void launch_decode_stage(stage_kind kind, Purpose purpose, Bucket bucket);
    void launch_start(Bucket bucket);
    void launch_to_final_norm(Bucket bucket);
    void launch_from_lm_head(Bucket bucket);
    void launch_step(Bucket bucket);
    void launch_draft(Bucket bucket);
    Sampler sampler_of(int index, int n_tokens) const;
    void launch_prefill_ops(int first, int end, const Prefill &prefill);
};
