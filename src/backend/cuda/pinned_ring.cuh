/* Copies from pageable memory to the device through a small ring of pinned pieces, for hosts that can pin little, such
 * as WSL2. Helper threads fill the pieces, since one core copies slower than PCIe does. Only the caller talks to CUDA.
 */
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/cuda/gpu.cuh"

struct HostCopy {
    char *to; /* on the device */
    const char *from;
    size_t bytes;
};

class PinnedRing {
  public:
    explicit PinnedRing(int threads);
    ~PinnedRing();

    /* Returns once the last piece is on the stream. So it waits for the stream, if the copies are more than the ring.
     */
    void copy(const std::vector<HostCopy> &copies, cudaStream_t stream);

  private:
    static constexpr size_t PIECES = 32, PIECE_BYTES = 512 << 10;

    struct Piece {
        HostCopy copy;
        bool filled;
        Event sent = create_event(cudaEventDisableTiming);
    };

    const PinnedMemory memory;
    Piece pieces[PIECES];
    size_t n_offered = 0, n_taken = 0, n_sent = 0; /* since the start: to the helpers, by them, and to the stream */
    bool closing = false;
    std::mutex lock; /* over `filled`, n_offered, n_taken and `closing` */
    std::condition_variable offered, filled;
    std::vector<std::thread> helpers;

    char *bytes_of(size_t nth) const { return memory.get() + nth % PIECES * PIECE_BYTES; }
    void fill_pieces();
    void offer(HostCopy copy);
    void wait_until_filled(size_t nth);
    void send_next(cudaStream_t stream);
    void close();
};
