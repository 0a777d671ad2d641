/* A program compiled for MLX, which turns each batch into one graph and starts it without waiting for the one
 * before. */
#pragma once

#include "backend/mlx/pass.h"
#include "backend/mlx/sample.h"

class Runner {
  public:
    Runner(const program &source, const limits &bounds, const ComputeMode &mode, int threads, KernelTrials &trials);
    Runner(const Runner &) = delete;
    ~Runner();

    void submit(const batch &work, double *op_seconds);
    void wait();

    void snapshot_take(int slot, int pos, int snapshot);
    void restore(int slot, int snapshot, const int *tokens, int n);
    void snapshot_save(int snapshot, void *out);
    void snapshot_load(int snapshot, const void *in);

    Plan plan;
    Store store;

  private:
    /* An array of a step, and where the caller wants it, if anywhere. */
    struct Result {
        array values;
        void *destination;
    };

    /* A batch on its way into the graph. */
    struct Step {
        const batch &work;
        double *op_seconds;
        Arrays tokens;                     /* of each span */
        std::map<int, array> draft_hidden; /* by span: the h that its next draft starts from */
        std::vector<Result> drafts, results;
    };

    const limits bounds;
    struct step schedule; /* the passes of the batch being submitted */
    std::deque<std::vector<Result>> queue;
    std::optional<array> between_parts; /* a vision tower's residual stream, from one part to the next */

    State rolled_back(const Sequence &sequence, int pos) const;
    array begin(const span &s);
    Draw draw_of(const Step &step, int index, const uint32_t *masks) const;
    void draft(Step &step, const step_pass &planned);
    std::optional<array> forward(Step &step, const step_pass &planned);
    void sample(Step &step, const array &logits);
    void run_spans(Step &step);
    void run_blocks(Step &step);
    void start(const Step &step, Arrays outputs);
};
