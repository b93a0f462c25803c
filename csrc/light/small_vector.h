// c10::SmallVector, which at::parallel_reduce also needs.
#pragma torch when("SmallVector|DimVector|parallel_reduce")
#pragma once

#include "macros.h"

#pragma torch copy_with_includes("c10/util/SmallVector.h")

#pragma torch take("c10/core/impl/SizesAndStrides.h", "#define C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE")

namespace c10 {
#pragma torch take("c10/util/DimVector.h", "size_t kDimVectorStaticSize", "using DimVector")
}
