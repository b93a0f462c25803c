// ArrayRef, and the lists and symbolic integers that torch's operators take.
#pragma once

#include "checks.h"
#include "small_vector.h"

namespace c10 {
template <class T, class U>
class SmallVectorTemplateCommon;
template <class T>
class SmallVectorImpl;
template <class T, unsigned N>
class SmallVector;
template <class T>
class List;
}  // namespace c10

#pragma torch copy("torch/headeronly/util/HeaderOnlyArrayRef.h") without("bool allMatch(")
#pragma torch copy("c10/util/ArrayRef.h")
#pragma torch copy("c10/util/OptionalArrayRef.h")
#pragma torch copy("c10/util/irange.h")

namespace c10 {

// Only ever a plain integer here. It is not trivially copyable, since that decides how it is passed.
class SymInt {
 public:
  SymInt(int64_t value = 0) : data_(value) {
    if (!check_range(value)) promote_to_negative();
  }
  SymInt(const SymInt& other) : SymInt(other.value()) {}
  SymInt& operator=(const SymInt& other) {
    data_ = SymInt(other).data_;
    return *this;
  }
  ~SymInt() {}

  struct Known {
    bool expect_true(const char*, int64_t) const { return holds; }
    bool holds;
  };
  Known sym_ne(int64_t other) const { return {value() != other}; }
  bool operator<(int other) const { return value() < other; }

#pragma torch take("c10/core/SymInt.h", "bool check_range(", "int64_t min_representable_int(", \
                   "int64_t guard_int(")

 private:
  int64_t value() const { return check_range(data_) ? data_ : guard_int(__FILE__, __LINE__); }
#pragma torch take("c10/core/SymInt.h", "void promote_to_negative(", "int64_t MAX_UNREPRESENTABLE_INT", \
                   "int64_t data_;")
};

using SymIntArrayRef = ArrayRef<SymInt>;
#pragma torch take("c10/core/SymIntArrayRef.h", "SymIntArrayRef fromIntArrayRefSlow(")

namespace detail {
#pragma torch take("c10/core/WrapDimMinimal.h", "T maybe_wrap_dim_slow(")
}
#pragma torch take("c10/core/WrapDimMinimal.h", "T _maybe_wrap_dim(", "int64_t maybe_wrap_dim(")

// What at::cat takes. Of torch's three forms of it, this is the first.
#pragma torch expect("ATen/core/IListRef.h", "FORALL_TAGS(_, ...) \ _(Unboxed,", \
                     "Payload() : boxed(nullptr) {} }; Payload payload_; IListRefTag tag_;")
template <class T>
class IListRef {
 public:
  IListRef(ArrayRef<T> items) : items_(items) {}
  IListRef(const std::initializer_list<T>& items) : items_(items) {}
  template <class... Args, class = std::enable_if_t<std::is_constructible_v<ArrayRef<T>, Args...>>>
  IListRef(Args&&... args) : items_(std::forward<Args>(args)...) {}

 private:
  ArrayRef<T> items_;
  int tag_ = 0;
};

}  // namespace c10
