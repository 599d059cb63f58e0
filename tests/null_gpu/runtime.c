/* libcudart. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "calls.h"

/* The device */

cudaError_t cudaGetDeviceCount(int *count) GIVES(count, 1)
cudaError_t cudaGetDevice(int *device) GIVES(device, 0)
cudaError_t cudaRuntimeGetVersion(int *version) GIVES(version, CUDART_VERSION)
cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) GIVES(value, device_attribute(which))
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) GIVES(greatest, (*least = 0) - 5)
const char *cudaGetErrorName(cudaError_t status) { return "cudaErrorNullGpu"; }
const char *cudaGetErrorString(cudaError_t status) {
    if (status == cudaErrorNoKernelImageForDevice) return "no kernel image is available for execution on the device";
    return status == cudaErrorMemoryAllocation ? "out of memory" : "a null GPU's error";
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
#define OF(name) device_attribute(cudaDevAttr##name)
    *properties = (struct cudaDeviceProp){
        .name = DEVICE_NAME,
        .totalGlobalMem = DEVICE_MEMORY,
        .major = OF(ComputeCapabilityMajor),
        .multiProcessorCount = OF(MultiProcessorCount),
        .warpSize = OF(WarpSize),
        .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
        .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
        .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
        .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
        .regsPerBlock = OF(MaxRegistersPerBlock),
        .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
        .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
        .unifiedAddressing = 1,
    };
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    return (cudaError_t)cuGetProcAddress(name, function, version, flags, (CUdriverProcAddressQueryResult *)result);
}

/* Memory: two reserved ranges that are never reused, so that an address tells which kind it is. */

static char *ranges[2]; /* pinned, then device */
static atomic_size_t used[2];

__attribute__((constructor)) static void reserve(void) {
    for (int kind = 0; kind < 2; kind++)
        ranges[kind] = mmap(NULL, DEVICE_MEMORY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void *allocate(int kind, size_t size) { return ranges[kind] + atomic_fetch_add(&used[kind], (size | 4095) + 1); }
static int within(int kind, const void *address) { return (size_t)((const char *)address - ranges[kind]) < DEVICE_MEMORY; }

cudaError_t cudaMalloc(void **address, size_t size) GIVES(address, allocate(1, size))
cudaError_t cudaMallocHost(void **address, size_t size) GIVES(address, allocate(0, size))
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) GIVES(address, allocate(0, size))
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) GIVES(free, *total = DEVICE_MEMORY)

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    *attributes = (struct cudaPointerAttributes){
        .type = within(1, address) ? cudaMemoryTypeDevice : within(0, address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered,
        .devicePointer = (void *)address,
        .hostPointer = (void *)address,
    };
    return cudaSuccess;
}

/* Streams and graphs. Waiting is an error while a graph is being captured, as on a real GPU. */

static cudaStream_t captured_stream;
static unsigned long long capture_id;
#define NOT_WHILE_CAPTURING \
    if (captured_stream) return cudaErrorStreamCaptureUnsupported

cudaError_t cudaStreamCreate(cudaStream_t *stream) GIVES(stream, new_handle())
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) GIVES(stream, new_handle())
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) GIVES(stream, new_handle())
cudaError_t cudaEventCreate(cudaEvent_t *event) GIVES(event, new_handle())
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) GIVES(event, new_handle())
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) GIVES(milliseconds, 10)
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) GIVES(count, 1)
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) GIVES(ready, new_handle())
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags)
    GIVES(ready, new_handle())

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    COUNTED;
    memmove(target, source, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    COUNTED;
    NOT_WHILE_CAPTURING;
    memmove(target, source, size);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    NOT_WHILE_CAPTURING;
    return count_call(__func__);
}

cudaError_t cudaDeviceSynchronize(void) {
    NOT_WHILE_CAPTURING;
    return count_call(__func__);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    COUNTED;
    captured_stream = stream, capture_id++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    captured_stream = NULL, *graph = new_handle();
    return count_call(__func__);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = stream && stream == captured_stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count) {
    if (id) *id = capture_id;
    if (graph) *graph = (cudaGraph_t)captured_stream;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* Kernels. Each is counted as "launch", however it was started. */

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel)
    GIVES(attributes, ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90}))
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads, size_t shared,
                                                                   unsigned flags) GIVES(blocks, 2)
cudaError_t __cudaGetKernel(void **kernel, void *function) GIVES(kernel, function)
cudaError_t __cudaLaunchKernel() { return count_call("launch"); }
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return count_call("launch");
}
void *__cudaRegisterFatBinary() { return new_handle(); }
void __cudaRegisterFunction() {} /* called for each of tens of thousands of kernels, so not counted */

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    function(data);
    return cudaSuccess;
}
