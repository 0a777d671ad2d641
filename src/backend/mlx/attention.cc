/* Attention with GQA, RoPE and an optional sparse mask. Heads are normed and rotated for all rows at once as [rows,
 * heads, 1, dim], which to MLX's rope is a batch of sequences one row long, each with its own position. Short spans
 * then go to the paged attention kernel together, where that is in use, and the others to MLX's attention one by one.
 */
#include "backend/mlx/pass.h"

array Pass::heads_of(view v, int heads, int dim) const {
    return mx::reshape(viewed(v, heads * dim), {-1, heads, 1, dim});
}

namespace {
/* Collects RoPE positions on the host. */
struct PositionList {
    std::vector<int> axes[3];

    void add(const span &s, int position) {
        for (int axis = 0; axis < 3; axis++) axes[axis].push_back(rope_position(s.rope, position, axis));
    }

    /* Returns an array for each axis, or just one if the axes are all equal, as in text. */
    Arrays arrays() const {
        Arrays all;
        for (int axis = 0; axis < (axes[0] == axes[1] && axes[0] == axes[2] ? 1 : 3); axis++)
            all.push_back(array(axes[axis].begin(), {(int)axes[axis].size()}));
        return all;
    }
};
} // namespace

/* With fewer pairs in a sequence, MLX's CUDA build launches rope with a deeper block of threads than CUDA allows. Such
 * a row is repeated until it has them. */
constexpr int LEAST_CUDA_PAIRS = 16;

/* Applies RoPE to x [rows, heads, 1, dim]. MLX has no M-RoPE, so x is turned by each axis's positions, and every pair
 * is taken from the result for its own axis. */
array Pass::roped(const attention_op &op, const array &x, const Arrays &at) {
    const int copies = on_cuda() ? DIV_UP(LEAST_CUDA_PAIRS, (int)std::bit_floor((unsigned)op.rope_pairs)) : 1;
    const array longer = mx::concatenate(Arrays(copies, x), 2);
    const auto by = [&](int axis) {
        return cut(mx::fast::rope(longer, 2 * op.rope_pairs, false, {}, 1, at[axis], plan.periods(op)), 2, 0, 1);
    };
    if (at.size() == 1) return by(0);
    std::vector<int> axes(x.shape(-1));
    for (int i = 0; i < 2 * op.rope_pairs; i++) axes[i] = rope_pair_axis(&op, i % op.rope_pairs);
    const array axis_of(axes.begin(), {x.shape(-1)});
    return mx::where(axis_of == array(0), by(0), mx::where(axis_of == array(1), by(1), by(2)));
}

array Pass::rotated(const attention_op &op, const array &heads, const float *norm) {
    if (positions.empty()) {
        PositionList list;
        for (const span &s : spans)
            for (int i = 0; i < s.n_rows; i++) list.add(s, s.pos + i);
        positions = list.arrays();
    }
    return roped(op, normed(heads, norm), positions);
}

/* Returns sparse attention's mask, [rows, positions], for a sequence's last rows, from their indexer queries [1, heads,
 * rows, dim] and all its keys [1, 1, positions, dim]. Metal's kernel reads no KV that is masked out. */
array Pass::visible(const attention_op &op, const span &s, const array &queries, const array &keys) {
    const indexer &index = op.indexer;
    const int rows = queries.shape(2), end = keys.shape(2), n_blocks = end / INDEX_BLOCK;
    array blocks = mx::reshape(cut(keys, 2, 0, n_blocks * INDEX_BLOCK), {1, n_blocks, INDEX_BLOCK, index.dim});
    blocks = normed(mx::mean(mx::astype(blocks, mx::float32), 2), index.k_norm);
    if (s.rope.n || s.rope.shift) {
        PositionList list;
        for (int block = 0; block < n_blocks; block++) list.add(s, block * INDEX_BLOCK);
        blocks =
            mx::reshape(roped(op, mx::reshape(blocks, {n_blocks, 1, 1, index.dim}), list.arrays()), blocks.shape());
    } else { /* plain text needs no list of positions, which would grow with the context */
        blocks = mx::fast::rope(blocks, 2 * op.rope_pairs, false, {}, INDEX_BLOCK, 0, plan.periods(op));
    }
    const array products = mx::matmul(mx::squeeze(queries, 0), mx::swapaxes(blocks, 1, 2));
    const array scores = mx::sum(mx::maximum(products, array(0.0f)), 0); /* [rows, n_blocks] */

    const array own = mx::expand_dims(mx::arange(end - rows, end), 1), all = mx::arange(end),
                size = array((int)INDEX_BLOCK);
    const array complete = mx::floor_divide(own + 1, size), block_of = mx::floor_divide(all, size);
    const array order = mx::argsort(mx::where(mx::arange(n_blocks) < complete, -scores, array(INFINITY)), 1);
    const array chosen =
        mx::put_along_axis(mx::zeros({rows, n_blocks + 1}, mx::bool_), cut(order, 1, 0, index.budget), array(true), 1);
    return (mx::take(chosen, block_of, 1) || block_of >= complete) && all <= own;
}

void Pass::append_kv(const attention_op &op, const Node &node) {
    const indexer &index = op.indexer;
    std::optional<array> index_keys;
    if (index.heads) index_keys = heads_of({index.qk.value, index.qk.offset + index.heads * index.dim}, 1, index.dim);
    if (!kv_positions) kv_positions = store.kv.positions_of(spans);
    store.kv.append(node.layer, *kv_positions, rotated(op, heads_of(op.k, op.kv_heads, op.head_dim), op.k_norm),
                    heads_of(op.v, op.kv_heads, op.head_dim), index_keys);
}

/* Attends on MLX's SDPA for the span that starts at `row` of the pass. */
array Pass::attend(const attention_op &op, const Node &node, const span &s, int row, const array &queries) {
    const KvArrays kv = store.kv.read(node.layer, s, seen_by(op, s, 0).first);
    return attend_with_sdpa(op, s, cut(queries, 0, row, s.n_rows), kv, [&](int first, int n) {
        const indexer &index = op.indexer;
        const array all = rotated(op, heads_of(index.qk, index.heads, index.dim), index.q_norm);
        return visible(op, s, swap_rows_and_heads(cut(all, 0, row + first, n)),
                       cut(*kv.index_keys, 2, 0, s.pos + first + n));
    });
}

array Pass::attention(int index) {
    const attention_op &op = plan.source.ops[index].attention;
    const Node &node = plan.nodes[index];
    append_kv(op, node);
    Arrays q = {heads_of(op.q, op.heads, op.head_dim << op.gated)}; /* and then the gates */
    if (op.gated) q = mx::split(q[0], 2, 3);
    const array queries = rotated(op, q[0], op.q_norm);

    const bool gathers = spans.size() > 1 || !store.kv.is_lined_up(spans[0]);
    Arrays results;
    for (int i = 0, row = 0; i < (int)spans.size(); row += results.back().shape(0)) {
        int n = 0, rows = 0; /* of the spans from here on that the kernel takes */
        while (i + n < (int)spans.size() && node.kernel_use.takes(op, spans[i + n], gathers))
            rows += spans[i + n++].n_rows;
        if (n) {
            results.push_back(
                paged_attention(op, store.kv, node.layer, spans.subspan(i, n), cut(queries, 0, row, rows)));
        } else {
            if (!store.kv.admit_copy(node.layer, spans[i], seen_by(op, spans[i], 0).first))
                finish_up_to(index - 1, results.empty() ? Arrays{queries} : results);
            results.push_back(attend(op, node, spans[i], row, queries));
        }
        i += MAX(n, 1);
    }
    array out = mx::concatenate(results, 0);
    if (op.gated) out = plan.mode.apply(sigmoid_times, {q[1], out});
    return mx::reshape(out, {out.shape(0), -1});
}
