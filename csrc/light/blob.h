// at::from_blob.
#pragma torch when("from_blob|for_blob")
#pragma once

#include <functional>
#include <memory>

#include "tensor.h"

namespace c10 {
struct Allocator;
class DataPtr;
#pragma torch take("c10/util/UniqueVoidPtr.h", "using DeleterFnPtr")
}  // namespace c10

#pragma torch copy("ATen/ops/from_blob.h")

namespace torch {
#pragma torch take("torch/csrc/autograd/generated/variable_factories.h", "using Deleter")
}
