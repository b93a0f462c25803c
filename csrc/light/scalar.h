// c10::Scalar, laid out as torch's. torch's own definition would need every dtype and the symbolic types.
#pragma once

#include "dtype.h"

#pragma torch copy("c10/util/overflows.h")
#pragma torch copy("c10/util/TypeCast.h") without("c10::complex<")

#ifdef OP_BUILDER_LIGHT_HALF
#define OP_BUILDER_CONVERTIBLE(X) \
  AT_FORALL_SCALAR_TYPES(X) X(bool, Bool) X(at::Half, Half) X(at::BFloat16, BFloat16)
#else
#define OP_BUILDER_CONVERTIBLE(X) AT_FORALL_SCALAR_TYPES(X) X(bool, Bool)
#endif

namespace c10 {

class Scalar {
#pragma torch take("c10/core/Scalar.h", "enum class Tag")

 public:
  Scalar() : Scalar(int64_t{0}) {}
#define OP_BUILDER_FROM(type, kind, member) \
  Scalar(type value) : tag(Tag::kind) { v.member = value; }
  OP_BUILDER_FROM(int8_t, HAS_i, i)
  OP_BUILDER_FROM(int16_t, HAS_i, i)
  OP_BUILDER_FROM(int32_t, HAS_i, i)
  OP_BUILDER_FROM(int64_t, HAS_i, i)
  OP_BUILDER_FROM(long long, HAS_i, i)
  OP_BUILDER_FROM(uint8_t, HAS_i, i)
  OP_BUILDER_FROM(uint16_t, HAS_i, i)
  OP_BUILDER_FROM(uint32_t, HAS_i, i)
  OP_BUILDER_FROM(float, HAS_d, d)
  OP_BUILDER_FROM(double, HAS_d, d)
#ifdef OP_BUILDER_LIGHT_HALF
  OP_BUILDER_FROM(Half, HAS_d, d)
  OP_BUILDER_FROM(BFloat16, HAS_d, d)
#endif
#undef OP_BUILDER_FROM
  Scalar(uint64_t value) : tag(value > INT64_MAX ? Tag::HAS_u : Tag::HAS_i) { v.u = value; }
  template <class T, std::enable_if_t<std::is_same_v<T, bool>, int> = 0>
  Scalar(T value) : tag(Tag::HAS_b) {
    v.i = value;
  }
#ifdef OP_BUILDER_LIGHT_COMPLEX
  Scalar(complex<double> value) : tag(Tag::HAS_z) { v.z[0] = value.real(), v.z[1] = value.imag(); }
  Scalar(complex<float> value) : Scalar(complex<double>(value)) {}
  Scalar(complex<Half> value) : Scalar(complex<float>(value)) {}
#endif
  Scalar(const Scalar& other) : tag(other.tag), v(other.v) {}
  Scalar& operator=(const Scalar&) = default;

#define OP_BUILDER_TO(type, name) \
  type to##name() const { return converted<type>(#type); }
  OP_BUILDER_CONVERTIBLE(OP_BUILDER_TO)
#undef OP_BUILDER_TO
  template <class T>
  T to() const = delete;

#pragma torch take("c10/core/Scalar.h", "bool isFloatingPoint(", "bool isIntegral(", "bool isComplex(", \
                   "bool isBoolean(", "ScalarType type(", "Scalar operator-(")

 private:
  template <class T>
  T converted(const char* name) const {
    if (tag == Tag::HAS_d) return checked_convert<T, double>(v.d, name);
    if (tag == Tag::HAS_i) return checked_convert<T, int64_t>(v.i, name);
    if (tag == Tag::HAS_u) return checked_convert<T, uint64_t>(v.u, name);
    if (tag == Tag::HAS_b) return checked_convert<T, bool>(v.i, name);
    TORCH_CHECK(tag == Tag::HAS_z, "a symbolic Scalar has no value");
    if (v.z[1] == 0) return checked_convert<T, double>(v.z[0], name);
    if (!std::is_same_v<T, bool>) report_overflow(name);
    return T(1);
  }

#pragma torch expect("c10/core/Scalar.h", "Tag tag; union v_t { double d{}; int64_t i; uint64_t u;", \
                     "c10::complex<double> z; c10::intrusive_ptr_target* p; v_t() {} } v;")
  Tag tag;
  union alignas(16) {
    double d;
    int64_t i;
    uint64_t u;
    double z[2];
  } v{};
};

#define OP_BUILDER_TO(type, name)        \
  template <>                            \
  inline type Scalar::to<type>() const { \
    return to##name();                   \
  }
OP_BUILDER_CONVERTIBLE(OP_BUILDER_TO)
#undef OP_BUILDER_TO
#undef OP_BUILDER_CONVERTIBLE

#pragma torch take("ATen/core/Formatting.h", "const Scalar& s);")

}  // namespace c10
