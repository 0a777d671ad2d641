/* The GPU, its memory, and how kernels are launched on it, with programmatic dependent launch (PDL) where it has that.
 * Inside this back end a failure is a Failure exception, which backend.cu turns into an error. */
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <unordered_set>

#include <cuda_bf16.h>
#include <cuda_runtime.h>

extern "C" {
#include "backend/step.h"
}

using bf16 = __nv_bfloat16;
using Failure = std::runtime_error;

inline void check(cudaError_t status, const char *doing) {
    if (status != cudaSuccess) throw Failure(std::string(doing) + ": " + cudaGetErrorString(status));
}

/* Values in device memory. Every stride is a multiple of 64 elements, but a view may start at any column. */
template <class T>
struct Rows {
    T *first;
    int stride;

    __host__ __device__ T *operator[](int row) const { return first + (size_t)row * stride; }
    Rows from_column(int column) const { return {first ? first + column : nullptr, stride}; }
    Rows from_row(int row) const { return {first ? (*this)[row] : nullptr, stride}; }
};

/* Carves one allocation into pieces. Run over a null base, the same code measures it. */
struct Arena {
    char *base = nullptr;
    size_t used = 0;

    template <class T>
    T *take(size_t count) {
        T *piece = base ? (T *)(base + used) : nullptr;
        used += ROUND_UP(count * sizeof(T), 256);
        return piece;
    }
    template <class T>
    Rows<T> take_rows(int rows, int width) {
        return {take<T>((size_t)rows * ROUND_UP(width, 64)), ROUND_UP(width, 64)};
    }
};

constexpr size_t RTX_SHARED_LIMIT = 99 << 10; /* the least that a supported card allows a block */

struct Shape {
    dim3 grid;
    int threads;
    size_t shared = 0;
};

struct Gpu {
    int index; /* CUDA's device ordinal */
    cudaStream_t stream;
    int n_sms;
    int threads;                            /* of the host, for loading */
    size_t card_shared_limit, shared_limit; /* for one block: what the card allows, and what is to be used */
    bool has_wgmma;                         /* it is Hopper itself, whose warpgroup MMA later cards lack */
    bool prefers_int8;                      /* prefill multiplies integer codes as int8 */
    bool has_pdl;                           /* it has dependent launch */

    /* Makes it the thread's current device, which it must be for all but copies, waits and frees. */
    const Gpu &use() const { return check(cudaSetDevice(index), "choosing the GPU"), *this; }

    /* Returns an amount of shared memory that keeps one block to an SM: over half of Hopper's. Under PDL, blocks that
     * ask for less pile up two to an SM, on those that have room first, which cost the GEMVs 25%. */
    size_t one_block_each() const { return std::min<size_t>(116 << 10, shared_limit); }

    template <class... Params, class... Args>
    void launch(void (*kernel)(Params...), Shape shape, Args... args) const {
        start(false, kernel, shape, args...);
    }

    /* Launches with PDL, so the kernel may start before those ahead of it have finished. Until pdl_wait(), it must not
     * touch anything that they write, nor write anything that they read. */
    template <class... Params, class... Args>
    void launch_pdl(void (*kernel)(Params...), Shape shape, Args... args) const {
        start(has_pdl, kernel, shape, args...);
    }

    /* Copies from pageable host memory, which may be reused as soon as this returns. */
    void send(void *to, const void *from, size_t bytes) const {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream), "copying to the GPU");
    }
    void receive(void *to, const void *from, size_t bytes) const {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "copying from the GPU");
        finish();
    }
    /* These two move `n` rows of `width` floats, which are contiguous on the host. */
    void send_rows(Rows<float> to, const float *from, int n, size_t width) const {
        check(cudaMemcpy2DAsync(to.first, sizeof(float) * to.stride, from, sizeof(float) * width, sizeof(float) * width,
                                n, cudaMemcpyHostToDevice, stream),
              "copying to the GPU");
    }
    void receive_rows(float *to, Rows<float> from, int n, size_t width) const {
        check(cudaMemcpy2DAsync(to, sizeof(float) * width, from.first, sizeof(float) * from.stride,
                                sizeof(float) * width, n, cudaMemcpyDeviceToHost, stream),
              "copying from the GPU");
        finish();
    }
    /* One of the two may be in pinned host memory. */
    void copy(void *to, const void *from, size_t bytes) const {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying on the GPU");
    }
    void clear(void *memory, size_t bytes) const {
        check(cudaMemsetAsync(memory, 0, bytes, stream), "clearing GPU memory");
    }
    void finish() const { check(cudaStreamSynchronize(stream), "running on the GPU"); }

  private:
    mutable std::unordered_set<const void *> ready; /* kernels whose attributes are set */

    cudaLaunchConfig_t prepare(bool early, const void *kernel, Shape shape) const;

    template <class... Params>
    void start(bool early, void (*kernel)(Params...), Shape shape, std::common_type_t<Params>... arguments) const {
        const cudaLaunchConfig_t config = prepare(early, (const void *)kernel, shape);
        check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
    }
};

/* Owns device memory, or host memory that the device can reach. */
template <bool ON_HOST>
class Allocation {
    char *memory = nullptr;

  public:
    Allocation() = default;
    Allocation(size_t bytes, const char *what) {
        cudaError_t status = ON_HOST ? cudaMallocHost(&memory, bytes + 1) : cudaMalloc(&memory, MAX(bytes, 1));
        if (status != cudaSuccess) cudaGetLastError(); /* the context survives this one */
        const std::string amount = std::to_string(bytes >> 20) + " MiB for " + what;
        check(
            status,
            (ON_HOST ? "pinning " + amount : "allocating " + amount + " (a lower --memory leaves more room)").c_str());
    }
    Allocation(Allocation &&other) noexcept { std::swap(memory, other.memory); }
    Allocation &operator=(Allocation &&other) noexcept { return std::swap(memory, other.memory), *this; }
    ~Allocation() {
        if (memory) ON_HOST ? cudaFreeHost(memory) : cudaFree(memory);
    }
    char *get() const { return memory; }
};

using DeviceMemory = Allocation<false>;
using PinnedMemory = Allocation<true>;

/* Owns a handle of the runtime. */
template <class Handle, auto DESTROY>
struct Destroy {
    void operator()(Handle handle) const { DESTROY(handle); }
};
template <class Handle, auto DESTROY>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, DESTROY>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;

inline Event create_event(unsigned flags = cudaEventDefault) {
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, flags), "creating an event");
    return Event(event);
}
