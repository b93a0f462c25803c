// CUDAStream, and the guards of a CUDA device and stream.
#pragma torch when("(Optional)?CUDA(Stream)?Guard|CUDAStream|get\w*Stream\w*|setCurrentCUDAStream")
#pragma torch uses("DeviceGuard")
#pragma once

#include "cuda.h"
#include "guard.h"

#pragma torch copy("c10/cuda/CUDAStream.h") without("std::tuple<int, int> priority_range(")

namespace c10::cuda::impl {

// It calls the CUDAGuardImpl that libc10_cuda has registered, whose definition would need the allocator's.
class CUDAGuardImpl {
 public:
  static constexpr DeviceType static_type = DeviceType::CUDA;
  explicit CUDAGuardImpl(DeviceType type = static_type) {
    TORCH_CHECK(type == static_type, "CUDAGuardImpl initialized with non-CUDA DeviceType: ", type);
  }
  Device getDevice() const { return real_->getDevice(); }
  Device exchangeDevice(Device device) const { return real_->exchangeDevice(device); }
  void setDevice(Device device) const { real_->setDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept { real_->uncheckedSetDevice(device); }
  Stream getStream(Device device) const { return real_->getStream(device); }
  Stream exchangeStream(Stream stream) const { return real_->exchangeStream(stream); }

 private:
  const c10::impl::DeviceGuardImplInterface* real_ = c10::impl::getDeviceGuardImpl(static_type);
};

}  // namespace c10::cuda::impl

#pragma torch copy("c10/core/impl/InlineStreamGuard.h")
#pragma torch copy("c10/cuda/CUDAGuard.h")
