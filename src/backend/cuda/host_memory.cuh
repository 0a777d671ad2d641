/* Owns a large block of host memory, which is pinned unless it is asked to be pageable. */
#pragma once

#include "backend/cuda/gpu.cuh"

class HostMemory {
  public:
    HostMemory() = default;
    HostMemory(const Gpu &gpu, size_t bytes, bool pageable, const char *what);

    char *get() const { return mapped ? mapped.get() : pinned.get(); }

  private:
    struct Unmap {
        size_t bytes;
        bool registered;

        void operator()(char *memory) const;
    };

    std::unique_ptr<char, Unmap> mapped = {nullptr, {}};
    PinnedMemory pinned; /* where the driver does not register `mapped` */

    bool register_mapped(int threads);
};
