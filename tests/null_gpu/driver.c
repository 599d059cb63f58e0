/* libcuda. Handles are made up, and memory is the host's. */
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "calls.h"

#define CONTEXT ((CUcontext)64)

/* An H100's. The runtime numbers its attributes alike. */
int device_attribute(int attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 0x7fffffff;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 228 << 10;
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
        default: return 0;
    }
}

static int driver_version(void) {
    const char *chosen = getenv("NULL_GPU_CUDA_VERSION");
    return chosen ? atoi(chosen) : CUDA_VERSION;
}

CUresult cuDriverGetVersion(int *version) GIVES(version, driver_version())
CUresult cuDeviceGetCount(int *count) GIVES(count, 1)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) GIVES(value, device_attribute(which))
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) GIVES(active, 1)
CUresult cuCtxGetCurrent(CUcontext *context) GIVES(context, CONTEXT)
CUresult cuCtxGetDevice(CUdevice *device) GIVES(device, 0)
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) GIVES(address, (CUdeviceptr)calloc(size, 1))
CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) GIVES(address, calloc(size, 1))
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) GIVES((CUdeviceptr *)value, address)
CUresult cuStreamCreate(CUstream *stream, unsigned flags) GIVES(stream, new_handle())
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) GIVES(graph, new_handle())
CUresult cuGraphInstantiate(CUgraphExec *ready, CUgraph graph, unsigned long long flags) GIVES(ready, new_handle())
CUresult cuModuleLoad(CUmodule *module, const char *path) GIVES(module, new_handle())
CUresult cuModuleLoadData(CUmodule *module, const void *image) GIVES(module, new_handle())
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) GIVES(function, new_handle())
CUresult cuGetErrorName(CUresult status, const char **text) GIVES(text, "a null GPU's error")
CUresult cuGetErrorString(CUresult status, const char **text) GIVES(text, "a null GPU's error")
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function)
    GIVES(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)

CUresult cuDeviceGet(CUdevice *device, int index) {
    *device = index;
    return index ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

/* In exclusive mode, the device belongs to the first process that locks the file NULL_GPU_EXCLUSIVE, until it ends. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    static int is_ours;
    const char *lock = getenv("NULL_GPU_EXCLUSIVE");
    if (lock && !is_ours && flock(open(lock, O_CREAT | O_RDWR, 0600), LOCK_EX | LOCK_NB)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    is_ours = 1;
    GIVES(context, CONTEXT)
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    strncpy(name, DEVICE_NAME, length);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    COUNTED;
    memcpy((void *)target, source, size);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    COUNTED;
    memcpy(target, (void *)source, size);
    return CUDA_SUCCESS;
}

/* A caller asks by the plain name for the version that cuda.h has renamed to NAME_v2. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *result) {
    char second[128];
    *function = dlsym(RTLD_DEFAULT, strcat(strcpy(second, name), "_v2")) ?: dlsym(RTLD_DEFAULT, name);
    if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

/* NULL_GPU_FREE_MIB holds two numbers: what is free when a process first asks, and from then on. */
CUresult cuMemGetInfo(size_t *free, size_t *total) {
    static int asked;
    size_t mib[2];
    const char *setting = getenv("NULL_GPU_FREE_MIB");
    *free = *total = DEVICE_MEMORY;
    if (setting && sscanf(setting, "%zu %zu", mib, mib + 1) == 2) *free = mib[asked++ > 0] << 20;
    return CUDA_SUCCESS;
}
