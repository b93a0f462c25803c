// ScalarType, TypeMeta and the dispatch macros.
#pragma once

#include "checks.h"
#include "complex.h"
#include "float8.h"
#include "half.h"
#include "shim.h"

namespace c10 {
struct Half;
struct BFloat16;
struct Float8_e4m3fn;
struct Float8_e4m3fnuz;
struct Float8_e5m2;
struct Float8_e5m2fnuz;
struct Float8_e8m0fnu;
template <class T>
struct complex;

#ifndef OP_BUILDER_LIGHT_COMPLEX
template <class T>
struct is_complex : std::false_type {};
template <class T>
struct scalar_value_type {
  using type = T;
};
#endif
}  // namespace c10

#pragma torch copy("torch/headeronly/util/Float4_e2m1fn_x2.h")
#pragma torch copy("torch/headeronly/util/bits.h")
#pragma torch copy("torch/headeronly/util/qint32.h")
#pragma torch copy("torch/headeronly/util/qint8.h")
#pragma torch copy("torch/headeronly/util/quint2x4.h")
#pragma torch copy("torch/headeronly/util/quint4x2.h")
#pragma torch copy("torch/headeronly/util/quint8.h")
#pragma torch copy("torch/headeronly/core/ScalarType.h")

namespace c10 {
// torch's own takes the sizeof every type.
inline size_t elementSize(ScalarType type) {
  TORCH_CHECK(type < ScalarType::Undefined, "Unknown ScalarType");
  return op_builder::light::aoti_torch_dtype_element_size(static_cast<int32_t>(type));
}
}  // namespace c10

#pragma torch copy("c10/core/ScalarType.h") \
    without("size_t elementSize(", "bool isSignedType(", "getStringToDtypeMap(")

namespace caffe2 {

#pragma torch expect("c10/util/typeid.h", "uint16_t index_;", "return typeMetaDatas()[index_];", \
                     "at::IdWrapper<TypeIdentifier, c10::util::type_index>")
struct TypeIdentifier {
  static constexpr TypeIdentifier uninitialized() { return {0}; }
  uint64_t value;
};

namespace detail {
#pragma torch take("c10/util/typeid.h", "struct TypeMetaData final")
}

using c10::NumScalarTypes;
using c10::ScalarType;

class TypeMeta final {
 public:
  TypeMeta() noexcept = default;
  static TypeMeta fromScalarType(ScalarType type) { return TypeMeta(static_cast<uint16_t>(type)); }
  template <class T>
  static TypeMeta Make() {
    return fromScalarType(c10::CppTypeToScalarType<T>::value);
  }
  size_t itemsize() const noexcept { return data().itemsize_; }
#pragma torch take("c10/util/typeid.h", "TypeMeta& operator=(ScalarType", "bool isScalarType(", \
                   "bool Match()", "ScalarType toScalarType()", "string_view name()")
  friend bool operator==(const TypeMeta& a, const TypeMeta& b) noexcept { return a.index_ == b.index_; }
  friend bool operator!=(const TypeMeta& a, const TypeMeta& b) noexcept { return a.index_ != b.index_; }

 private:
  explicit TypeMeta(uint16_t index) noexcept : index_(index) {}
#pragma torch take("c10/util/typeid.h", "void error_unsupported_typemeta(", "TypeMetaData* typeMetaDatas()", \
                   "TypeMetaData& data() const")
  uint16_t index_ = static_cast<uint16_t>(ScalarType::Undefined);
};

#pragma torch take("c10/util/typeid.h", "std::ostream& stream, caffe2::TypeMeta typeMeta)")

}  // namespace caffe2

#pragma torch copy("c10/core/ScalarTypeToTypeMeta.h")
#pragma torch copy("c10/core/DefaultDtype.h")
#pragma torch copy("torch/headeronly/core/Dispatch.h")
#pragma torch copy("ATen/Dispatch.h")
