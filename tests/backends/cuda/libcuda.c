// A driver with two GPUs, built against NVIDIA's own header: that checks our constants and symbol names.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

CUresult cuInit(unsigned flags) {
  switch (*getenv("FAKE_DRIVER")) {
    case 'n': return CUDA_ERROR_NO_DEVICE;
    case 's': return CUDA_ERROR_STUB_LIBRARY;
    case 'm': return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    default: return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
  }
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH ? "driver mismatch" : NULL;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = 2;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = 10 + index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  snprintf(name, size, "%s", device == 10 ? "Tesla T4" : "NVIDIA H100");
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  *bytes = (size_t)(device == 10 ? 16 : 80) << 30;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = device == 10 ? 7 : 9; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = device == 10 ? 5 : 0; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = device == 10 ? 40 : 132; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}
