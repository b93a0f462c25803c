// std::numeric_limits for the small floats. Without this, it would compile and give 0 for every limit.
#pragma once

#include <op_builder/float8.h>

#include <limits>

namespace op_builder::detail {

// The codes are bits. `kInfinity` is 0 for a format that has none.
template <class Value, int kMantissa, int kBias, uint32_t kSign, uint32_t kLargest, uint32_t kInfinity,
          uint32_t kNaN>
class Limits {
  OP_BUILDER_HOST_DEVICE static Value of(uint32_t code) {
    return bit_cast<Value>(static_cast<decltype(Value::bits)>(code));
  }

 public:
  static constexpr bool is_specialized = true, is_signed = kSign != 0, is_integer = false, is_exact = false;
  static constexpr bool is_bounded = true, is_modulo = false;
  static constexpr bool has_infinity = kInfinity != 0, has_quiet_NaN = true;
  static constexpr int radix = 2, digits = kMantissa + 1;
  static constexpr int min_exponent = 2 - kBias, max_exponent = int{kLargest >> kMantissa} - kBias + 1;

  OP_BUILDER_HOST_DEVICE static Value min() { return of(is_signed ? 1 << kMantissa : 0); }
  OP_BUILDER_HOST_DEVICE static Value max() { return of(kLargest); }
  OP_BUILDER_HOST_DEVICE static Value lowest() { return is_signed ? of(kSign | kLargest) : min(); }
  OP_BUILDER_HOST_DEVICE static Value epsilon() { return of((kBias - kMantissa) << kMantissa); }
  OP_BUILDER_HOST_DEVICE static Value denorm_min() { return is_signed ? of(1) : min(); }
  OP_BUILDER_HOST_DEVICE static Value quiet_NaN() { return of(kNaN); }
  OP_BUILDER_HOST_DEVICE static Value infinity() {
    static_assert(has_infinity, "this type has no infinity");
    return of(kInfinity);
  }
};

}  // namespace op_builder::detail

#define OP_BUILDER_LIMITS(type, ...)                                                                         \
  template <>                                                                                                \
  struct std::numeric_limits<op_builder::type> : op_builder::detail::Limits<op_builder::type, __VA_ARGS__> { \
  }
OP_BUILDER_LIMITS(half, 10, 15, 0x8000, 0x7bff, 0x7c00, 0x7e00);
OP_BUILDER_LIMITS(bfloat16, 7, 127, 0x8000, 0x7f7f, 0x7f80, 0x7fc0);
OP_BUILDER_LIMITS(float8_e4m3fn, 3, 7, 0x80, 0x7e, 0, 0x7f);
OP_BUILDER_LIMITS(float8_e5m2, 2, 15, 0x80, 0x7b, 0x7c, 0x7f);
OP_BUILDER_LIMITS(float8_e4m3fnuz, 3, 8, 0x80, 0x7f, 0, 0x80);
OP_BUILDER_LIMITS(float8_e5m2fnuz, 2, 16, 0x80, 0x7f, 0, 0x80);
OP_BUILDER_LIMITS(float8_e8m0fnu, 0, 127, 0, 0xfe, 0, 0xff);
#undef OP_BUILDER_LIMITS
