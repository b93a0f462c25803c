// What a binding does differently on each backend.
#pragma once

#include <op_builder/tensor.h>

#if defined(OP_BUILDER_CUDA)
extern "C" int cudaGetDevice(int*);
extern "C" int cudaGetLastError();
extern "C" const char* cudaGetErrorString(int);
#elif defined(OP_BUILDER_ROCM)
extern "C" int hipGetLastError();
extern "C" const char* hipGetErrorString(int);
#endif

namespace op_builder::detail {

// torch's name for the back end's devices.
#if defined(OP_BUILDER_SYCL)
constexpr const char* kGpuType = "xpu";
#elif defined(OP_BUILDER_CUDA) || defined(OP_BUILDER_ROCM)
constexpr const char* kGpuType = "cuda";
#else
constexpr const char* kGpuType = "none";
#endif

// The GPU that a launch would go to, or -1 where only torch can tell.
int32_t current_gpu() {
  int device = -1;
#if defined(OP_BUILDER_CUDA)
  if (cudaGetDevice(&device)) device = -1;
#endif
  return device;
}

// The error of a launch since the last time that this was asked, or null.
inline const char* take_launch_error() {
#if defined(OP_BUILDER_CUDA)
  if (const int error = cudaGetLastError()) return cudaGetErrorString(error);
#elif defined(OP_BUILDER_ROCM)
  if (const int error = hipGetLastError()) return hipGetErrorString(error);
#endif
  return nullptr;
}

// Call this with the device's guard in place. Under ROCm, torch's "cuda" functions give HIP streams.
void* stream_on(int32_t device) {
  void* stream = nullptr;
  if (device < 0) return stream;
#if defined(OP_BUILDER_SYCL)
  const bool found =
      shim.aoti_torch_get_current_sycl_queue && !shim.aoti_torch_get_current_sycl_queue(&stream);
#else
  const bool found =
      shim.aoti_torch_get_current_cuda_stream && !shim.aoti_torch_get_current_cuda_stream(device, &stream);
#endif
  if (!found) throw Error("torch gave no stream for the GPU");
  return stream;
}

}  // namespace op_builder::detail
