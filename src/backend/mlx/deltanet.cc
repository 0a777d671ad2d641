/* Gated DeltaNet on MLX: from MLX's own ops for prefill, and as one fused Metal kernel for decode. */
#include "backend/mlx/deltanet.h"

#include "backend/mlx/own_kernel.h"

/* The Metal kernel takes the rows one by one. Prefill is better served by MLX's own recurrence, which works in
 * chunks. */
constexpr int KERNEL_ROWS = 1 + BACKEND_MAX_DRAFT, SIMD_GROUPS = 16;

bool DeltaNet::shares_projection(const deltanet_op &op) {
    return op.z.value == op.qkv.value && op.a.value == op.qkv.value && op.b.value == op.qkv.value;
}

DeltaNet::Columns DeltaNet::columns_of(const program &source, const deltanet_op &op) {
    if (shares_projection(op))
        return {op.qkv.offset, op.z.offset, op.a.offset, op.b.offset, source.values[op.qkv.value].width};
    const int z = deltanet_channels(&op), a = z + op.value_heads * op.value_dim;
    return {0, z, a, a + op.value_heads, a + 2 * op.value_heads};
}

RecurrentState DeltaNet::blank(const program &source, const deltanet_op &op, mx::Dtype type) {
    return {CONV_TAPS - 1, mx::zeros({CONV_TAPS - 1, columns_of(source, op).width}, type),
            mx::zeros({1, op.value_heads, op.value_dim, op.key_dim}, mx::float32)};
}

/* Returns the factors that turn the RMSNorm of each head of q, and then of k, into the L2 norm of program.h. */
static array qk_scales_of(const deltanet_op &op, Staging &staging) {
    std::vector<float> scales(op.key_heads, 1.0f / op.key_dim);
    scales.resize(2 * op.key_heads, 1 / sqrtf(op.key_dim));
    return staging.floats(scales.data(), {2 * op.key_heads, 1});
}

DeltaNet::DeltaNet(const program &p, const deltanet_op &node, ComputeMode how, Staging &staging)
    : source(p), op(node), mode(how), at(columns_of(p, op)),
      conv(staging.floats(op.conv, {deltanet_channels(&op), CONV_TAPS, 1})),
      decay(staging.floats(op.decay, {op.value_heads})), dt_bias(staging.floats(op.dt_bias, {op.value_heads})),
      norm(staging.floats(op.norm, {op.value_dim})), qk_scales(qk_scales_of(op, staging)) {
    const bool fits = op.key_dim % SIMD_LANES == 0 && op.value_dim % SIMD_GROUPS == 0;
    if (!has_own_kernels(mode) || !fits || op.value_dim > SIMD_GROUPS * SIMD_LANES) return;
    kernel = own_kernel("deltanet", {"rows", "past", "state", "conv", "decay", "dt_bias", "norm"},
                        {"epsilon", "n_draft"}, {"out", "next_past", "next_state"},
#include "deltanet.metal.inc"
    );
}

static Arrays decay_gate(const Arrays &x) {
    const array &a = x[0], &dt_bias = x[1], &decay = x[2];
    return {mx::exp(decay * mx::logaddexp(a + dt_bias, array(0.0f)))};
}

/* Returns q, k, v, the decay and beta, each [1, rows, heads, ...]. */
Arrays DeltaNet::recurrence_inputs(const array &with_past, const array &rows) const {
    const int n = rows.shape(1), channels = deltanet_channels(&op), keys = 2 * op.key_heads * op.key_dim;
    const mx::Dtype type = rows.dtype();
    const array convolved = mx::conv1d(cut(with_past, 2, at.qkv, channels), mx::astype(conv, type), 1, 0, 1, channels);
    const Arrays parts = mx::split(mode.apply(silu, {convolved}), mx::Shape{keys}, 2);
    array qk = mx::reshape(parts[0], {1, n, 2 * op.key_heads, op.key_dim});
    qk = mx::fast::rms_norm(qk, {}, 1e-6f / op.key_dim) * mx::astype(qk_scales, type);
    Arrays inputs = mx::split(qk, 2, 2);
    inputs.push_back(mx::reshape(parts[1], {1, n, op.value_heads, op.value_dim}));
    inputs.push_back(mode.apply(decay_gate, {cut(rows, 2, at.a, op.value_heads), dt_bias, decay}));
    inputs.push_back(mx::sigmoid(mx::astype(cut(rows, 2, at.b, op.value_heads), mx::float32)));
    return inputs;
}

/* Reads an axis as [outer, the rest], and transposes those. */
static array regroup(const array &x, int axis, int outer) {
    return mx::reshape(mx::swapaxes(mx::unflatten(x, axis, {outer, x.shape(axis) / outer}), axis, axis + 1), x.shape());
}

/* Runs MLX's gated delta rule, which gives each key head a run of value heads. GGUF's order is regrouped to that, since
 * repeating the key heads would make shapes that MLX has no kernel for. */
static Arrays delta_update(const deltanet_op &op, Arrays x, const array &matrix) {
    if (!op.heads_cycle) return mx::fast::gated_delta_update(x[0], x[1], x[2], x[3], x[4], matrix);
    const int cycles = op.value_heads / op.key_heads;
    for (int i = 2; i < 5; i++) x[i] = regroup(x[i], 2, cycles);
    const Arrays outputs = mx::fast::gated_delta_update(x[0], x[1], x[2], x[3], x[4], regroup(matrix, 1, cycles));
    return {regroup(outputs[0], 2, op.key_heads), regroup(outputs[1], 1, op.key_heads)};
}

array DeltaNet::with_ops(RecurrentState &recurrent, const array &rows, int n_draft) const {
    const int n = rows.shape(0), survivors = recurrent.drafts(), certain = survivors + n - n_draft;
    const array with_past = mx::expand_dims(recurrent.extend(rows, n_draft), 0);
    const Arrays inputs = recurrence_inputs(with_past, cut(with_past, 1, recurrent.history, survivors + n));
    Arrays results;
    const auto recur = [&](int first, int count) {
        Arrays x;
        for (const array &input : inputs) x.push_back(cut(input, 1, first, count));
        const Arrays outputs = delta_update(op, x, *recurrent.matrix);
        results.push_back(mx::astype(outputs[0], rows.dtype()));
        return outputs[1];
    };
    recurrent.matrix = recur(0, certain);
    if (n_draft) recur(certain, n_draft);

    array out = cut(mx::concatenate(results, 1), 1, survivors, n);
    out = mx::reshape(mx::fast::rms_norm(out, mx::astype(norm, rows.dtype()), source.epsilon), {n, -1});
    return mode.apply(op.sigmoid_gate ? sigmoid_times : silu_times, {cut(rows, 1, at.z, out.shape(1)), out});
}

array DeltaNet::with_kernel(RecurrentState &recurrent, const array &rows, int n_draft) const {
    const Arrays outputs = kernel(
        {rows, recurrent.past, *recurrent.matrix, conv, decay, dt_bias, norm, array(source.epsilon), array(n_draft)},
        {{rows.shape(0), op.value_heads * op.value_dim},
         {recurrent.history + n_draft, at.width},
         recurrent.matrix->shape()},
        {mode.type, mode.type, mx::float32}, {SIMD_GROUPS * SIMD_LANES, op.value_heads, 1},
        {SIMD_GROUPS * SIMD_LANES, 1, 1},
        {{"T", mode.type},
         {"GROUPS", SIMD_GROUPS},
         {"KEY_HEADS", op.key_heads},
         {"VALUE_HEADS", op.value_heads},
         {"KEY_DIM", op.key_dim},
         {"VALUE_DIM", op.value_dim},
         {"HEADS_CYCLE", op.heads_cycle},
         {"SIGMOID_GATE", op.sigmoid_gate},
         {"WIDTH", at.width},
         {"QKV_AT", at.qkv},
         {"Z_AT", at.z},
         {"A_AT", at.a},
         {"B_AT", at.b}},
        /* fill the outputs first */ std::nullopt, /* print the source */ false, {});
    recurrent.past = outputs[1];
    recurrent.matrix = outputs[2];
    return outputs[0];
}

array DeltaNet::advance(RecurrentState &recurrent, const array &rows, int n_draft) const {
    return kernel && rows.shape(0) <= KERNEL_ROWS ? with_kernel(recurrent, rows, n_draft)
                                                  : with_ops(recurrent, rows, n_draft);
}

void DeltaNet::commit_drafts(RecurrentState &recurrent) const {
    if (!recurrent.drafts()) return;
    const array drafts = last_rows(recurrent.past, recurrent.drafts());
    recurrent.past = cut(recurrent.past, 0, 0, recurrent.history);
    advance(recurrent, drafts, 0);
}

/* The test has two accepted drafts, then three rows of which two are drafts. The ops get the same numbers in float32,
 * so what is left is the kernel's last rounding, of 2^-8 at most. */
double DeltaNet::kernel_error() const {
    RecurrentState fused = blank(source, op, mode.type);
    fused.past = random_array({fused.history + 2, at.width}, mode.type, 1);
    fused.matrix = random_array(fused.matrix->shape(), mx::float32, 2) / (float)op.key_dim;
    RecurrentState plain = {fused.history, mx::astype(fused.past, mx::float32), fused.matrix};
    const array rows = random_array({3, at.width}, mode.type, 3);
    const array got = with_kernel(fused, rows, 2), wanted = with_ops(plain, mx::astype(rows, mx::float32), 2);
    double largest = 0;
    for (const auto &[a, b] : {std::pair(got, wanted), {fused.past, plain.past}, {*fused.matrix, *plain.matrix}})
        largest = fmax(largest, relative_error(mx::flatten(a), mx::flatten(b)));
    return largest;
}
