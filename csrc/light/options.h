// Device, Layout, MemoryFormat and TensorOptions.
#pragma once

#include "arrays.h"
#include "dtype.h"

#pragma torch copy("torch/headeronly/core/DeviceType.h")
#pragma torch copy("c10/core/DeviceType.h")
#pragma torch copy("c10/core/Device.h")
#pragma torch copy("torch/headeronly/core/Layout.h")
#pragma torch copy("c10/core/Layout.h") without("Layout layout_from_backend(")
#pragma torch copy("torch/headeronly/core/MemoryFormat.h")

namespace c10 {

#pragma torch take("c10/core/MemoryFormat.h", "at::MemoryFormat memory_format) {")
#pragma torch take("c10/core/TensorOptions.h", "ScalarType dtype_or_default(", "TypeMeta dtype_or_default(", \
                   "Layout layout_or_default(", "Device device_or_default(",                                 \
                   "bool pinned_memory_or_default(")
#pragma torch take("c10/core/TensorOptions.h", "struct C10_API TensorOptions") \
    without("bool type_equal(", "Backend backend(", "DispatchKey computeDispatchKey(")
#pragma torch take("c10/core/TensorOptions.h", "inline TensorOptions") without("dispatchKeyToTensorOptions(")
#pragma torch take("c10/core/TensorOptions.h", "const TensorOptions& options);")

}  // namespace c10

#pragma torch copy("ATen/core/CheckMemoryFormat.h")
