/* One Gated DeltaNet layer, in two forms: from MLX's ops, and for the few rows of a decode or a verify as one Metal
 * kernel. */
#pragma once

#include "backend/mlx/staging.h"
#include "backend/mlx/state.h"

class DeltaNet {
  public:
    DeltaNet(const program &source, const deltanet_op &op, ComputeMode mode, Staging &staging);

    /* Returns the state before position 0. */
    static RecurrentState blank(const program &source, const deltanet_op &op, mx::Dtype type);

    /* Returns whether qkv, z, a and b are views of one projection. The layer's input is then that whole projection, and
     * otherwise the four views side by side. */
    static bool shares_projection(const deltanet_op &op);

    /* Takes in one sequence's next rows of input, and returns [rows, value_heads * value_dim]. */
    array advance(RecurrentState &recurrent, const array &rows, int n_draft) const;
    void commit_drafts(RecurrentState &recurrent) const; /* commits the logged drafts */

    bool has_kernel() const { return kernel != nullptr; }
    double kernel_error() const; /* runs both forms on random rows, and returns how far they differ */
    void drop_kernel() { kernel = nullptr; }

  private:
    struct Columns {
        int qkv, z, a, b, width;
    };
    static Columns columns_of(const program &source, const deltanet_op &op);

    const program &source;
    const deltanet_op &op;
    const ComputeMode mode;
    const Columns at;
    const array conv, decay, dt_bias, norm, qk_scales; /* float32 */
    mx::fast::CustomKernelFunction kernel;             /* or null */

    Arrays recurrence_inputs(const array &with_past, const array &rows) const;
    array with_ops(RecurrentState &recurrent, const array &rows, int n_draft) const;
    array with_kernel(RecurrentState &recurrent, const array &rows, int n_draft) const;
};
