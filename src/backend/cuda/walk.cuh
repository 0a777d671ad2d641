/* Launches a plan's kernels for one pass. */
#pragma once

#include "backend/cuda/plan.cuh"

class Walker {
  public:
    Walker(const Gpu &gpu, const Plan &plan);

    void run_generated(const Pass &pass); /* up to the logits */

    /* Up to select. The pass's tokens must be in its slot. */
    void run_prompt(const Pass &pass);

    /* From select to the logits, for the pass's few rows, which are those from `first_row` on of the last prompt. */
    void run_outputs(const Pass &pass, int first_row);

    void run_sample(const Pass &pass);

    /* While set, ops run one at a time and add their seconds to it. */
    double *op_seconds = nullptr;

  private:
    static constexpr int BUCKETS = 6; /* graphs, for up to 1, 2, 4 and so on to FEW_ROWS rows */

    const Gpu &gpu;
    const Plan &plan;
    Blas blas;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> graphs[BUCKETS];
    const Event started = create_event(), ended = create_event();

    template <class F>
    void timed(int index, F launch);
    void capture(int bucket);
    void walk_few(int first, int most_rows);
    void launch_few(int index, int most_rows) const;
    void launch_many(int index, const Pass &pass) const;
};
