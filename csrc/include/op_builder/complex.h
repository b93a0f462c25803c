// Complex numbers laid out as torch's are, for host and device. <complex> would triple a small build.
#pragma once

#include <op_builder/half.h>

namespace op_builder {
namespace detail {

template <class Part>
struct alignas(2 * sizeof(Part)) Complex {
  Part real, imag;

  Complex() = default;
  OP_BUILDER_HOST_DEVICE Complex(Part real_part, Part imag_part = Part(0))
      : real(real_part), imag(imag_part) {}

  OP_BUILDER_HOST_DEVICE friend Complex operator+(Complex left, Complex right) {
    return {left.real + right.real, left.imag + right.imag};
  }
  OP_BUILDER_HOST_DEVICE friend Complex operator-(Complex left, Complex right) {
    return {left.real - right.real, left.imag - right.imag};
  }
  OP_BUILDER_HOST_DEVICE friend Complex operator*(Complex left, Complex right) {
    return {left.real * right.real - left.imag * right.imag, left.real * right.imag + left.imag * right.real};
  }
};

}  // namespace detail

using complex32 = detail::Complex<half>;
using complex64 = detail::Complex<float>;
using complex128 = detail::Complex<double>;

}  // namespace op_builder
