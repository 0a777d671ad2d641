/* A program's weights as MLX's arrays, and the shapes of what it keeps between steps. */
#pragma once

#include "backend/mlx/kernel_trials.h"
#include "backend/mlx/weights.h"

/* An op's weights are in this order. */
enum { MOE_ROUTER, MOE_GATE_UP, MOE_DOWN, SHARED_GATE, SHARED_GATE_UP, SHARED_DOWN };
enum { HC_DOWN, HC_UP, HC_INJECT };

struct Node {
    std::vector<Weights> weights;
    int layer;     /* the place of an attention or an append_kv in the KV cache */
    int recurrent; /* its place in a State */
    std::optional<DeltaNet> deltanet;
    KernelUse kernel_use; /* an attention's */
};

class Plan {
  public:
    Plan(const program &source, const ComputeMode &mode, int threads, KernelTrials &trials);

    static Kv::Layers kv_layers(const program &source);
    static State blank_state(const program &source, mx::Dtype type); /* before position 0 */
    static footprint measure(const program &source, const limits &bounds, const ComputeMode &mode);

    /* Returns one of the program's vectors in the compute type. It is converted when first asked for. */
    const array &constant(const float *values, const mx::Shape &shape);

    /* Returns the inverse of RoPE's frequencies, which is what MLX's rope takes. */
    const array &periods(const attention_op &op);

    /* Returns whether any layer would take a span that is alone in its batch through MLX's attention. */
    bool needs_sdpa(const span &s) const;

    const program &source;
    const ComputeMode mode;
    std::deque<Node> nodes; /* by op */
    size_t requantized_bytes = 0;

  private:
    Staging staging;
    std::map<std::pair<const float *, size_t>, array> constants;
    std::map<const attention_op *, array> rope_periods;
};
