/* Loads matrices into MLX's arrays, and multiplies by them with quantized_matmul, or gather_qmm for MoE. */
#include "backend/mlx/weights.h"

constexpr int WEIGHTS_A_TASK = 1 << 20;

static mlx_conversion conversion_of(const std::vector<const matrix *> &experts, const ComputeMode &mode) {
    /* On the CPU, gather_mm() takes nothing but float32. */
    return mlx_conversion_for(experts.data(), experts.size(), on_gpu() ? DTYPE_BF16 : DTYPE_F32, mode.exact);
}

static size_t bytes_in(layout form, const std::vector<const matrix *> &experts) {
    return layout_bytes(form, experts.size() * experts[0]->rows * experts[0]->cols);
}

size_t Weights::bytes(const Parts &parts, const ComputeMode &mode) {
    size_t sum = 0;
    for (const auto &experts : parts) sum += bytes_in(conversion_of(experts, mode).to, experts);
    return sum;
}

size_t Weights::requantized_bytes(const Parts &parts, const ComputeMode &mode) {
    size_t sum = 0;
    for (const auto &experts : parts)
        if (const mlx_conversion c = conversion_of(experts, mode); mlx_requantizes(c)) sum += bytes_in(c.to, experts);
    return sum;
}

static mx::Dtype type_of(dtype floats) {
    return floats == DTYPE_F32 ? mx::float32 : floats == DTYPE_BF16 ? mx::bfloat16 : mx::uint8;
}

static char *row_address(std::optional<array> &x, size_t row) {
    return x ? x->data<char>() + row * x->shape(-1) * x->itemsize() : nullptr;
}

/* Some rows of a matrix, which one thread converts. */
struct Task {
    const matrix *source;
    mlx_conversion conversion;
    int first, n;
    plain_rows out;
};

static void run_task(void *tasks, int i) {
    const Task &t = ((const Task *)tasks)[i];
    mlx_read(t.source, t.conversion, t.first, t.n, t.out);
}

/* Returns matrix_row_scale() of every row, unless all are 1. */
static std::optional<array> row_scales_of(const Parts &parts, const mx::Shape &shape, mx::Dtype type,
                                          Staging &staging) {
    std::vector<float> scales;
    for (size_t expert = 0; expert < parts[0].size(); expert++)
        for (const auto &part : parts)
            for (int row = 0; row < part[expert]->rows; row++) scales.push_back(matrix_row_scale(part[expert], row));
    if (std::ranges::all_of(scales, [](float scale) { return scale == 1; })) return {};
    return staging.floats(scales.data(), shape, type);
}

Weights::Block Weights::load(const Parts &parts, const ComputeMode &mode, int threads, Staging &staging) {
    const int experts = parts[0].size(), cols = parts[0][0]->cols, step = DIV_UP(WEIGHTS_A_TASK, cols);
    int rows = 0;
    std::vector<mlx_conversion> conversions;
    for (const auto &part : parts) rows += part[0]->rows, conversions.push_back(conversion_of(part, mode));
    const layout form = conversions[0].to;
    const mx::Dtype floats = type_of(form.floats);
    const mx::Shape outputs = experts > 1 ? mx::Shape{experts, rows} : mx::Shape{rows};
    const auto make = [&](int width, mx::Dtype type) {
        mx::Shape shape = outputs;
        shape.push_back(width);
        return staging.blank(shape, type);
    };
    std::optional<array> data = form.group ? make(cols * form.bits / 32, mx::uint32) : make(cols, floats);
    std::optional<array> scales, biases;
    if (form.group) scales = make(cols / form.group, floats);
    if (form.group && form.coding == CODING_AFFINE) biases = make(cols / form.group, floats);

    std::vector<Task> tasks;
    size_t row = 0;
    for (int expert = 0; expert < experts; expert++)
        for (size_t part = 0; part < parts.size(); part++)
            for (int first = 0; first < parts[part][expert]->rows; first += step) {
                const matrix *m = parts[part][expert];
                const plain_rows out = {row_address(data, row), row_address(scales, row), row_address(biases, row)};
                tasks.push_back({m, conversions[part], first, MIN(step, m->rows - first), out});
                row += tasks.back().n;
            }
    parallel_for(threads, tasks.size(), run_task, tasks.data());
    for (std::optional<array> *filled : {&data, &scales, &biases})
        if (*filled) *filled = staging.upload(**filled);
    return {form, *data, scales, biases,
            form.floats == DTYPE_E4M3 ? row_scales_of(parts, outputs, mode.type, staging) : std::nullopt};
}

Weights::Weights(const Parts &parts, const ComputeMode &mode, int threads, Staging &staging) {
    for (auto first = parts.begin(), end = first; first != parts.end(); first = end) {
        const layout form = conversion_of(*first, mode).to;
        while (end != parts.end() && layout_equal(conversion_of(*end, mode).to, form)) end++;
        blocks.push_back(load(Parts(first, end), mode, threads, staging));
    }
}

array Weights::times(const array &x) const {
    Arrays products;
    for (const auto &[form, data, scales, biases, row_scales] : blocks) {
        const array y =
            form.group
                ? mx::quantized_matmul(x, data, *scales, biases, true, form.group, form.bits, layout_mlx_mode(form))
                : mx::astype(mx::matmul(mx::astype(x, data.dtype()), mx::transpose(data)), x.dtype());
        products.push_back(row_scales ? y * *row_scales : y);
    }
    return mx::concatenate(products, -1);
}

array Weights::times(const array &x, const array &experts, const std::optional<array> &rows) const {
    const bool sorted = !rows;
    Arrays products;
    for (const auto &[form, data, scales, biases, row_scales] : blocks) {
        const array y = form.group ? mx::gather_qmm(x, data, *scales, biases, rows, experts, true, form.group,
                                                    form.bits, layout_mlx_mode(form), {}, sorted)
                                   : mx::astype(mx::gather_mm(mx::astype(x, data.dtype()), mx::swapaxes(data, -1, -2),
                                                              rows, experts, sorted),
                                                x.dtype());
        products.push_back(row_scales ? y * mx::expand_dims(mx::take(*row_scales, experts, 0), -2) : y);
    }
    return mx::concatenate(products, -1);
}

/* Metal's gather_qmm shares weights only from 16 uses on, and from four for each expert. Its gather_mm always does, and
 * there 64 is mlx-lm's threshold. */
bool Weights::gains_from_sorting(int uses) const {
    const Block &block = blocks[0];
    return uses >= (block.form.group ? MAX(16, 4 * block.data.shape(0)) : 64);
}

array Weights::look_up(const array &rows, mx::Dtype type) const {
    const auto &[form, data, scales, biases, row_scales] = blocks[0];
    if (!form.group) return mx::astype(mx::take(data, rows, 0), type);
    const auto factors =
        [&, affine = biases.has_value()](const array &all) { /* clang 15 captures no bindings */
                                                             return affine ? mx::astype(mx::take(all, rows, 0), type)
                                                                           : mx::take(all, rows, 0);
        };
    const array values = mx::dequantize(mx::take(data, rows, 0), factors(*scales),
                                        biases ? std::optional(factors(*biases)) : std::nullopt, form.group, form.bits,
                                        layout_mlx_mode(form), {}, type);
    return row_scales ? values * mx::expand_dims(mx::take(*row_scales, rows, 0), -1) : values;
}

Weights Weights::first_rows(int n) const {
    Weights shorter = *this;
    auto &[form, data, scales, biases, row_scales] = shorter.blocks[0];
    data = cut(data, 0, 0, n);
    for (std::optional<array> *factors : {&scales, &biases, &row_scales})
        if (*factors) *factors = cut(**factors, 0, 0, n);
    return shorter;
}
