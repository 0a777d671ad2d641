/* The part of the CUDA runtime that the back end uses, for the simulated GPU. */
#pragma once

#include <functional>

#include "device_functions.h"

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaErrorInvalidDevice };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum {
    cudaEventDefault,
    cudaEventDisableTiming,
    cudaHostRegisterMapped,
    cudaStreamNonBlocking,
    cudaStreamCaptureModeThreadLocal,
    cudaFuncAttributePreferredSharedMemoryCarveout,
    cudaFuncAttributeMaxDynamicSharedMemorySize,
    cudaLaunchAttributeProgrammaticStreamSerialization,
};

using cudaStream_t = struct Stream *;
using cudaEvent_t = struct CudaEvent *;
using cudaGraph_t = struct Graph *;
using cudaGraphExec_t = struct Graph *;

struct cudaDeviceProp {
    char name[256];
    int major, multiProcessorCount, maxThreadsPerMultiProcessor;
    size_t sharedMemPerBlockOptin;
    bool integrated;
};

struct cudaFuncAttributes {
    size_t sharedSizeBytes = 0;
    int ptxVersion = 80;
};

struct cudaLaunchAttribute {
    int id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

const char *cudaGetErrorString(cudaError_t status);
cudaError_t cudaSetDevice(int index);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int index);
cudaError_t cudaMemGetInfo(size_t *free, size_t *total);
cudaError_t cudaMalloc(char **memory, size_t bytes);
cudaError_t cudaMallocHost(char **memory, size_t bytes);
cudaError_t cudaFree(void *memory);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags = 0);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph);
cudaError_t cudaGraphUpload(cudaGraphExec_t graph, cudaStream_t stream);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaFuncSetAttribute(const void *kernel, int attribute, int value);
cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream);

inline cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}
inline cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
    memcpy(to, from, bytes); /* the default stream waits for no stream of the back end */
    return cudaSuccess;
}
inline cudaError_t cudaFreeHost(void *memory) {
    return cudaFree(memory);
}
inline cudaError_t cudaHostRegister(void *, size_t, unsigned) {
    return cudaErrorInvalidValue; /* pinned memory is known by its address, so only cudaMallocHost() makes it */
}
inline cudaError_t cudaHostUnregister(void *) {
    return cudaErrorInvalidValue;
}
inline cudaError_t cudaHostGetDevicePointer(void **, void *, unsigned) {
    return cudaErrorInvalidValue;
}
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return cudaStreamSynchronize(stream);
}
inline cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    return cudaGraphDestroy(graph);
}
inline cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, Kernel) {
    *attributes = {};
    return cudaSuccess;
}

namespace simulator {
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, void (*thread)(const void *),
                   const void *arguments, size_t bytes);
}

template <class... Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Params...), Params... arguments) {
    const auto call = [=] { kernel(arguments...); };
    const auto thread = [](const void *copy) { (*(decltype(&call))copy)(); };
    return simulator::launch(*config, (const void *)kernel, thread, &call, sizeof call);
}
