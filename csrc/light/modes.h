// The guards that turn autograd off. torch's factories, such as torch::zeros, run under one.
#pragma once

#include "macros.h"

namespace c10 {

#pragma torch take("c10/core/DispatchKey.h", "#define C10_FORALL_BACKEND_COMPONENTS(",      \
                   "#define C10_FORALL_FUNCTIONALITY_KEYS(", "enum class BackendComponent", \
                   "enum class DispatchKey", "uint8_t num_backends =")

// It holds only keys that belong to no back end.
#pragma torch expect("c10/core/DispatchKeySet.h", "1ULL << (num_backends + static_cast<uint8_t>(k) - 1);")
class DispatchKeySet {
 public:
  constexpr explicit DispatchKeySet(DispatchKey key) : DispatchKeySet({key}) {}
  constexpr explicit DispatchKeySet(std::initializer_list<DispatchKey> keys) {
    for (DispatchKey key : keys) {
      if (key > DispatchKey::EndOfFunctionalityKeys) throw std::invalid_argument("not a functionality key");
      bits_ |= 1ULL << (num_backends + static_cast<uint8_t>(key) - 1);
    }
  }
  constexpr DispatchKeySet operator|(DispatchKeySet other) const {
    other.bits_ |= bits_;
    return other;
  }

 private:
  uint64_t bits_ = 0;
};

#pragma torch take("c10/core/DispatchKeySet.h", "DispatchKeySet autograd_dispatch_keyset =", \
                   "DispatchKeySet autograd_dispatch_keyset_with_ADInplaceOrView =")

namespace impl {
struct PODLocalDispatchKeySet;
#pragma torch take("c10/core/impl/LocalDispatchKeySet.h", "class C10_API ExcludeDispatchKeyGuard")
}  // namespace impl

#pragma torch take("c10/core/GradMode.h", "C10_API GradMode", "C10_API AutoGradMode", "C10_API NoGradGuard")

}  // namespace c10

namespace at {
#pragma torch take("ATen/core/LegacyTypeDispatch.h", "struct TORCH_API AutoDispatchBelow")
namespace tracer::impl {
#pragma torch take("ATen/TracerMode.h", "struct NoTracerDispatchMode")
}
}  // namespace at
