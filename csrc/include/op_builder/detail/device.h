// What a binding does differently on each backend.
#pragma once

#include <op_builder/detail/shim.h>

#if defined(OP_BUILDER_CUDA)
extern "C" int cudaGetLastError();
extern "C" const char* cudaGetErrorString(int);
#elif defined(OP_BUILDER_ROCM)
extern "C" int hipGetLastError();
extern "C" const char* hipGetErrorString(int);
#endif

namespace op_builder::detail {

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
inline bool current_stream([[maybe_unused]] int32_t device, void** stream) {
#if defined(OP_BUILDER_SYCL)
  return shim.aoti_torch_get_current_sycl_queue && !shim.aoti_torch_get_current_sycl_queue(stream);
#else
  return shim.aoti_torch_get_current_cuda_stream && !shim.aoti_torch_get_current_cuda_stream(device, stream);
#endif
}

}  // namespace op_builder::detail
