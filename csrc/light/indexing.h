// What Tensor::index and Tensor::index_put_ take.
#pragma torch when("indexing|\.index|index_put_")
#pragma once

#include "tensor.h"

namespace at::indexing {
#pragma torch take("ATen/TensorIndexing.h", "int64_t INDEX_M", "enum class TensorIndexType",       \
                   "nullopt_t None", "TORCH_API EllipsisIndexType", "EllipsisIndexType Ellipsis;", \
                   "TORCH_API Slice", "TORCH_API TensorIndex")
}  // namespace at::indexing
