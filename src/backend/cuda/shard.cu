/* Loads a program's shards onto their cards, and copies a pass's residual from one to the next. */
#include "backend/cuda/shard.cuh"

#include <utility>

Shards load_shards(const std::vector<Gpu> &cards, const program &source, const limits &bounds) {
    op_range layers[MAX_CARDS];
    const int n = split_list_shards(&source, &bounds, cards.size(), layers);
    Shards shards;
    for (int i = 0; i < n; i++) shards.emplace_back(cards[cards.size() - n + i], source, bounds, layers[i]);
    return shards;
}

Relay::Relay(const Shards &shards) : last(shards.back()) {
    if (shards.size() == 1) return;
    buffer_bytes = cuda_relay_bytes(&last.plan.source, &last.plan.bounds);
    buffer = PinnedMemory(buffer_bytes, "the rows that cross between cards");
}

namespace {
/* Copies pieces of a card's memory to a buffer, one after another, or back from it. */
struct Copier {
    const Gpu &gpu;
    const cudaMemcpyKind direction;
    const int n_rows;
    char *next;

    void copy(void *on_card, size_t pitch, size_t bytes, int runs) {
        check(direction == cudaMemcpyDeviceToHost
                  ? cudaMemcpy2DAsync(next, bytes, on_card, pitch, bytes, runs, direction, gpu.stream)
                  : cudaMemcpy2DAsync(on_card, pitch, next, bytes, bytes, runs, direction, gpu.stream),
              "copying between GPUs");
        next += runs * bytes;
    }

    template <class T>
    void copy(Rows<T> rows) {
        copy(rows.first, sizeof(T) * rows.stride, sizeof(T) * rows.stride, n_rows);
    }

    void copy_blocked(Operand rows, int width) {
        copy(rows.first, sizeof(bf16) * rows.block_stride, sizeof(bf16) * n_rows * rows.row_stride,
             DIV_UP(width, Operand::BLOCK));
    }
};
} // namespace

/* Copies what is alive between two layers. In decode, that includes the residual's weighted copy and its sums of
 * squares. Kernels add those up in different orders, so working them out again would change bits. */
void Relay::copy_rows(const Shard &shard, cudaMemcpyKind direction, int n_rows, bool decode, int aux_hidden) const {
    const Plan &plan = shard.plan;
    Copier copier = {shard.gpu, direction, n_rows, buffer.get()};
    copier.copy(decode ? plan.decode_stream.values : plan.stream);
    if (decode) {
        copier.copy_blocked(plan.decode_stream.weighted, program_stream_width(&plan.source));
        copier.copy(plan.decode_stream.squares);
    }
    if (aux_hidden != NO_VALUE) {
        const Operand plain = plan.feature(plan.prefill, aux_hidden);
        if (decode) copier.copy_blocked(plan.feature(plan.decode, aux_hidden), plan.source.values[aux_hidden].width);
        else copier.copy(Rows<bf16>{plain.first, plain.row_stride});
    }
    assert(copier.next <= buffer.get() + buffer_bytes);
}

void Relay::bring(const Pass &pass, bool decode, const Shard &to) {
    const Shard &from = *std::exchange(holder, &to);
    if (&from == &to) return;
    const int aux_hidden = split_aux_hidden_before(&to.plan.source, to.plan.layers.first);
    copy_rows(from, cudaMemcpyDeviceToHost, pass.n_rows, decode, aux_hidden);
    check(cudaEventRecord(from.sent.get(), from.gpu.stream), "copying between GPUs");

    /* The pass points to the last shard's M-RoPE positions. Every shard has them in the same places. */
    Pass local = pass;
    for (Span *s = local.spans; s < local.spans + local.n_spans; s++)
        if (s->rope) s->rope = to.plan.rope + (s->rope - last.plan.rope);
    to.gpu.use();
    if (&to != &last) publish_pass(to.gpu, local, to.plan.pass, to.plan.slots, 0);
    check(cudaStreamWaitEvent(to.gpu.stream, from.sent.get()), "copying between GPUs");
    copy_rows(to, cudaMemcpyHostToDevice, pass.n_rows, decode, aux_hidden);
}
