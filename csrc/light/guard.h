// at::DeviceGuard and at::OptionalDeviceGuard.
#pragma torch when("(Optional)?(Device|CUDA|CUDAStream)Guard|CUDAStream|get\w*Stream\w*|setCurrentCUDAStream")
#pragma once

#include <atomic>

#include "tensor.h"

namespace c10 {
class DataPtr;
}

#pragma torch copy("c10/core/DeviceCapability.h")
#pragma torch copy("c10/core/impl/DeviceGuardImplInterface.h") \
    without("struct NoOpDeviceGuardImpl", "struct FakeGuardImpl", "#define C10_REGISTER_GUARD_IMPL(")
#pragma torch copy("c10/core/impl/VirtualGuardImpl.h")
#pragma torch copy("c10/core/impl/InlineDeviceGuard.h")
#pragma torch copy("c10/core/DeviceGuard.h")
