/* The shards of a compiled program (backend/split.h), and the relay that takes a pass from one card to the next. A
 * program on one card is one shard, and its relay does nothing. */
#pragma once

#include <deque>

#include "backend/cuda/executor.cuh"

struct Shard {
    const Gpu &gpu;
    const Plan plan;
    Executor executor;
    const Event sent = create_event(cudaEventDisableTiming); /* the relay has copied a pass's rows off this card */

    Shard(const Gpu &card, const program &source, const limits &bounds, op_range layers)
        : gpu(card.use()), plan(source, bounds, layers, &gpu), executor(gpu, plan) {
        gpu.finish();
    }
};

using Shards = std::deque<Shard>;

/* Loads the program. The last shard's card is then the current device. */
Shards load_shards(const std::vector<Gpu> &cards, const program &source, const limits &bounds);

/* Rows cross through pinned memory, so the cards need no peer access, and streams wait for events, so the host does not
 * wait. A pass starts and ends on the last shard. That puts all crossings in one order, and one buffer serves them. */
class Relay {
  public:
    explicit Relay(const Shards &shards);

    /* Takes a pass from the shard that has it to this one, whose card becomes the current device. */
    void bring(const Pass &pass, bool decode, const Shard &to);

  private:
    const Shard &last;
    const Shard *holder = &last;
    size_t buffer_bytes = 0;
    PinnedMemory buffer;

    void copy_rows(const Shard &shard, cudaMemcpyKind direction, int n_rows, bool decode, int aux_hidden) const;
};
