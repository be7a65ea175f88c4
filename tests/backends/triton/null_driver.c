// A CUDA driver with no GPU behind it. It has the functions that Triton's launcher links to, and runs no kernel.

#include <stdint.h>

#include "cuda.h"

// Set from Python. While `on_launch` is null, a launch costs nothing but the count.
void (*on_launch)(const CUlaunchConfig *, CUfunction, void **);
int shared_bytes;
long launches;

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    launches++;
    if (on_launch) on_launch(config, function, parameters);
    return CUDA_SUCCESS;
}

// Handles are distinct numbers, and nothing lies behind them.
static void *new_handle(void) {
    static uintptr_t last;
    return (void *)++last;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = new_handle();
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = new_handle();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)&launches;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    int memory = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ||
                 attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
    *value = memory ? shared_bytes : 1;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 128
                                                                  : 0;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "the null driver does not support this call";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

// A launch of ours must need none of these, but the launcher does not load without them.
#define UNSUPPORTED(name, ...) CUresult name(__VA_ARGS__) { return CUDA_ERROR_NOT_SUPPORTED; }
UNSUPPORTED(cuCtxGetDevice, CUdevice *device)
UNSUPPORTED(cuCtxGetLimit, size_t *value, CUlimit limit)
UNSUPPORTED(cuCtxSetCurrent, CUcontext context)
UNSUPPORTED(cuCtxSetLimit, CUlimit limit, size_t value)
UNSUPPORTED(cuDevicePrimaryCtxRetain, CUcontext *context, CUdevice device)
UNSUPPORTED(cuPointerGetAttribute, void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
UNSUPPORTED(cuPointerGetAttributes, unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr pointer)
