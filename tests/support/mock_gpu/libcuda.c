// A stand-in for libcuda.so.1, as far as Triton calls it. It holds each call to the limits that
// cuda.h documents, and leaves devices, memory and kernels to driver.py.

#include <stdint.h>
#include <string.h>

#include "cuda.h"

struct {
  int (*attribute)(int device, const char *name);
  int (*current_context)(void); // Its device, or -1.
  void (*set_context)(int device);
  int (*is_allocated)(uint64_t address);
  int (*load)(const void *cubin); // A handle, or 0.
  const char *(*launch)(int handle, unsigned ctas, unsigned threads, unsigned shared_bytes,
                        uint64_t stream, int dependent, void **parameters); // Why not, or NULL.
  int (*resource)(int handle, const char *name);
} mock;

static _Thread_local const char *reason = "no error";

#define REQUIRE(condition)                                                                         \
  if (!(condition)) {                                                                              \
    reason = "the mock driver requires " #condition;                                               \
    return CUDA_ERROR_INVALID_VALUE;                                                               \
  }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = reason;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  REQUIRE(ordinal >= 0 && ordinal < mock.attribute(0, "gpus"));
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
    *value = mock.attribute(device, "major");
    break;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    *value = mock.attribute(device, "minor");
    break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
    *value = mock.attribute(device, "shared_memory_per_block_optin");
    break;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
    *value = mock.attribute(device, "multi_processor_count");
    break;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    *value = 65536;
    break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    *value = 32;
    break;
  default:
    *value = 0;
  }
  return CUDA_SUCCESS;
}

// A context is its device's number, plus one.

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)(intptr_t)(mock.current_context() + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  REQUIRE((*device = mock.current_context()) >= 0);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)(intptr_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  mock.set_context((intptr_t)context - 1);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && mock.is_allocated(address));
  *(CUdeviceptr *)value = address;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *cubin) {
  REQUIRE(*module = (CUmodule)(intptr_t)mock.load(cubin));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  switch (attribute) {
  case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    *value = 1024;
    break;
  case CU_FUNC_ATTRIBUTE_NUM_REGS:
    *value = mock.resource((intptr_t)function, "registers");
    break;
  case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
    *value = mock.resource((intptr_t)function, "local_bytes");
    break;
  default:
    *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int v) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache cache) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

// Triton links these, and nothing here calls them.
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *c) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  int device = mock.current_context(), dependent = 0;
  REQUIRE(device >= 0);
  REQUIRE(config->gridDimX >= 1 && config->gridDimX <= INT32_MAX);
  REQUIRE(config->gridDimY == 1 && config->gridDimZ == 1 && config->blockDimX <= 1024);
  REQUIRE(config->sharedMemBytes <= mock.attribute(device, "shared_memory_per_block_optin"));
  for (unsigned i = 0; i < config->numAttrs; i++) {
    REQUIRE(config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    REQUIRE(mock.attribute(device, "major") >= 9);
    dependent = config->attrs[i].value.programmaticStreamSerializationAllowed;
  }
  reason = mock.launch((intptr_t)function, config->gridDimX, config->blockDimX,
                       config->sharedMemBytes, (uint64_t)config->hStream, dependent, parameters);
  return reason ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const uint64_t itemsizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  uint64_t itemsize = itemsizes[type];
  REQUIRE((uintptr_t)map % 64 == 0 && rank == 2 && !interleave && !fill);
  REQUIRE((uintptr_t)address % 16 == 0 && mock.is_allocated((uintptr_t)address));
  REQUIRE(strides[0] % 16 == 0 && strides[0] < 1ull << 40);
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(shape[i] >= 1 && shape[i] <= 1ull << 32);
    REQUIRE(box[i] >= 1 && box[i] <= 256 && steps[i] == 1);
  }
  REQUIRE(box[0] * itemsize % 16 == 0 && (!swizzle || box[0] * itemsize <= 16u << swizzle));
  // Triton clears a bit of the second word.
  uint64_t words[16] = {(uintptr_t)address, 0,          itemsize, swizzle, shape[0],
                        shape[1],           strides[0], box[0],   box[1]};
  memcpy(map, words, sizeof words);
  return CUDA_SUCCESS;
}
