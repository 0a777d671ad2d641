/* Builds MLX's lazy graph for one pass of backend/step.h.
 *
 * Matmuls take all rows together. The ops with recurrent state, and most attention, go span by span. What no result
 * depends on is never evaluated, so it costs nothing to build the last layer of a chunk that samples no row. */
#pragma once

#include "backend/mlx/plan.h"

constexpr const char *BUFFER_SIZE_LIMIT = "MLX_MAX_MB_PER_BUFFER";

/* The host's side of a slot. Tokens are uint32 arrays, as argmax gives them. */
struct Sequence {
    State state;
    int committed = 0;            /* the position after the last row that is not a draft */
    std::vector<int> known;       /* its tokens, up to where `latest` starts */
    std::optional<array> latest;  /* the tokens of its last span, which the device may yet have to choose */
    std::optional<array> sampled; /* by that span, or by an earlier one */

    const std::vector<int> &tokens(); /* waits for `latest` */
};

/* All that lasts from one step to the next. */
struct Store {
    Kv kv;
    std::vector<Sequence> sequences; /* by slot */
    std::vector<State> snapshots;

    void add_states(Spans spans, Arrays &to); /* those of the spans' slots and snapshot points */
};

class Pass {
  public:
    Pass(Plan &plan, Store &store, const step_pass &planned, array tokens, double *op_seconds);

    std::optional<array> draft_hidden; /* in a draft pass: each row's h (see mtp_input_op), in place of the slot's */
    int lm_head_rows = 0;              /* if not 0, the drafter's LM head is cut to so many rows */

    /* Builds the graph of the pass's stages, except for sampling and top-k. */
    void run();
    const array &operator[](int value) const { return *values[value]; }
    void set(int value, const array &x) { values[value] = x; } /* for one that an earlier part computed */
    array normed(const array &x, const float *norm);           /* as it is, if the norm is NULL */

  private:
    /* The row that each use of an expert takes, each [rows, n_active]. MLX would make these anew for every matmul. */
    struct ExpertRows {
        array of_input, of_features;
    };

    Plan &plan;
    Store &store;
    const step_pass &planned;
    const Spans spans;
    const array tokens;
    double *const op_seconds;
    std::vector<std::optional<array>> values; /* each [rows, width] */
    std::optional<array> gains;               /* [rows, hc_streams, 1], from the last hyper-connection */
    Arrays positions;                  /* RoPE's, each [rows]: of the three axes, or just one if they are all equal */
    std::optional<array> kv_positions; /* of the rows, in the KV pool */
    std::optional<ExpertRows> expert_rows;
    std::optional<array> last_block; /* the stream that evaluate_block() has started */

    array viewed(view v, int width) const { return cut((*this)[v.value], 1, v.offset, width); }
    array hc_normed(const array &x, const float *norm);
    array swiglu(const array &both);
    array added(const array &y, int residual);
    template <class F>
    array in_sequence(const Node &node, const array &rows, F advance);

    array embed();
    array with_inputs(array embeddings) const;
    array linear(const linear_op &op, const Node &node, bool is_lm_head);
    array routed(const array &x, const array &chosen, const Node &node);
    array moe(const moe_op &op, const Node &node);
    array deltanet(const deltanet_op &op, const Node &node);
    array hyper_connection(const hyper_connection_op &op, const Node &node);
    array ple_embeddings(const ple_lookup_op &op, int width);
    array ple(const ple_op &op, const Node &node);
    array mtp_input(const mtp_input_op &op, const Node &node);
    array select(const select_op &op);
    array output_of(int index);
    void start_up_to(int last_op, Arrays outputs);
    void finish_up_to(int last_op, Arrays outputs);
    void evaluate_block(int last_op);
    void run_stage(stage s);

    /* These are defined in attention.cc. */
    array heads_of(view v, int heads, int dim) const;
    array rotated(const attention_op &op, const array &heads, const float *norm);
    array roped(const attention_op &op, const array &x, const Arrays &at);
    array visible(const attention_op &op, const span &s, const array &queries, const array &keys);
    void append_kv(const attention_op &op, const Node &node);
    array attend(const attention_op &op, const Node &node, const span &s, int row, const array &queries);
    array attention(int index);

    /* These are defined in dflash.cc. */
    array aux_hidden(const aux_hidden_op &op, int joined_width) const;
    array block_input(const block_input_op &op);
    array dynamic_conv(const dynamic_conv_op &op);

    /* These are defined in encoder.cc. */
    array with_positions_and_types(array embeddings, const embed_op &op, const Node &node) const;
    array interpolated(const embed_op &op, const Node &node) const;
    array patches(const patches_op &op, int width) const;
    array layer_norm(const layer_norm_op &op);
    array activated(const array &x, gelu kind) const;
    array encoder_attention(const attention_op &op);
};
