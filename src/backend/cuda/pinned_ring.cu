/* Half of the ring is being filled while the other half crosses the link. */
#include "backend/cuda/pinned_ring.cuh"

constexpr int MOST_HELPERS = 8;

PinnedRing::PinnedRing(int threads) : memory(PIECES * PIECE_BYTES, "the ring that weights pass through") {
    try {
        for (int i = 0; i < std::clamp(threads - 1, 1, MOST_HELPERS); i++)
            helpers.emplace_back([this] { fill_pieces(); });
    } catch (...) {
        close();
        throw;
    }
}

PinnedRing::~PinnedRing() {
    close();
}

void PinnedRing::close() {
    std::unique_lock<std::mutex> held(lock);
    closing = true;
    held.unlock();
    offered.notify_all();
    for (std::thread &helper : helpers) helper.join();
}

void PinnedRing::fill_pieces() {
    std::unique_lock<std::mutex> held(lock);
    for (;;) {
        offered.wait(held, [&] { return closing || n_taken < n_offered; });
        if (closing) return;
        const size_t nth = n_taken++;
        Piece &piece = pieces[nth % PIECES];
        held.unlock();
        memcpy(bytes_of(nth), piece.copy.from, piece.copy.bytes);
        held.lock();
        piece.filled = true;
        filled.notify_one();
    }
}

void PinnedRing::offer(HostCopy copy) {
    Piece &piece = pieces[n_offered % PIECES];
    check(cudaEventSynchronize(piece.sent.get()), "copying weights to the GPU");
    const std::lock_guard<std::mutex> held(lock);
    piece.copy = copy, piece.filled = false;
    n_offered++;
    offered.notify_one();
}

void PinnedRing::wait_until_filled(size_t nth) {
    std::unique_lock<std::mutex> held(lock);
    filled.wait(held, [&] { return pieces[nth % PIECES].filled; });
}

void PinnedRing::send_next(cudaStream_t stream) {
    const Piece &piece = pieces[n_sent % PIECES];
    wait_until_filled(n_sent);
    check(cudaMemcpyAsync(piece.copy.to, bytes_of(n_sent++), piece.copy.bytes, cudaMemcpyHostToDevice, stream),
          "copying weights to the GPU");
    check(cudaEventRecord(piece.sent.get(), stream), "copying weights to the GPU");
}

void PinnedRing::copy(const std::vector<HostCopy> &copies, cudaStream_t stream) {
    try {
        for (const HostCopy &whole : copies) {
            for (size_t at = 0; at < whole.bytes; at += PIECE_BYTES) {
                if (n_offered - n_sent == PIECES / 2) send_next(stream);
                offer({whole.to + at, whole.from + at, std::min(+PIECE_BYTES, whole.bytes - at)});
            }
        }
        while (n_sent < n_offered) send_next(stream);
    } catch (...) {
        while (n_sent < n_offered) wait_until_filled(n_sent++); /* the caller may now free what the helpers read */
        throw;
    }
}
