// A libcuda.so.1 with one GPU like an H100. It is built against the real header, and refuses what the real
// driver refuses. Python supplies what loads a module and what runs a kernel.
#include <cuda.h>

#include <string>

struct CUctx_st {
} primary;
struct CUfunc_st {
  int module;
  std::string symbol;
  int shared = 48 * 1024 - 16;
  bool has_large_clusters = false;
};

static thread_local CUcontext current;

extern "C" {
int fake_major = 9, fake_most_threads = 1024;
// A module's number, or a status below zero.
int (*fake_load)(const void* image);
void (*fake_run)(int module, const char* symbol, const unsigned* shape, void* stream, void** parameters);

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "CUDA_ERROR_FAKED", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "refused", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = &primary, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return *value = 1024, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return *value = 64, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return *value = 2147483647, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return *value = 65535, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = fake_major, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *value = 0, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return *value = 232448, CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  const long number = fake_load(image);
  *module = reinterpret_cast<CUmodule>(number);
  return static_cast<CUresult>(number < 0 ? -number : 0);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
  *function = new CUfunc_st{static_cast<int>(reinterpret_cast<long>(module)), symbol};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return *value = fake_most_threads, CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      return *value = 16, CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return *value = function->shared, CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value + 16 <= 232448) {
    return function->shared = value, CUDA_SUCCESS;
  }
  if (which != CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return CUDA_ERROR_INVALID_VALUE;
  return function->has_large_clusters = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  unsigned shape[10] = {config->gridDimX,  config->gridDimY,  config->gridDimZ,      config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes};
  const double threads = double(shape[3]) * shape[4] * shape[5];
  if (extra || !shape[0] || !shape[1] || !shape[2] || shape[0] >> 31 || shape[1] >> 16 || shape[2] >> 16 ||
      !threads || threads > fake_most_threads || shape[5] > 64 || shape[6] > unsigned(function->shared)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (config->numAttrs) {
    if (config->numAttrs > 1 || config->attrs->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    const auto [x, y, z] = config->attrs->value.clusterDim;
    if (x * y * z > (function->has_large_clusters ? 16 : 8)) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    shape[7] = x, shape[8] = y, shape[9] = z;
  }
  if (fake_run) fake_run(function->module, function->symbol.c_str(), shape, config->hStream, parameters);
  return CUDA_SUCCESS;
}
}
