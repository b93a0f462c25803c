// Element types, and calling a generic lambda with the C++ type of a dtype.
#pragma once

#include <op_builder/complex.h>
#include <op_builder/float8.h>
#include <op_builder/half.h>

// NVRTC takes no host code.
#if !defined(__CUDACC_RTC__)
#include <op_builder/error.h>
#endif

// The vendors' own types work with data<T>() too. Their headers are slow, so including them is left to the
// author.
struct __half;
struct __nv_bfloat16;
struct __hip_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace op_builder {

// Each dtype's name here, and in torch. Binaries pass these numbers to each other, so new ones go last.
// clang-format off
#define OP_BUILDER_DTYPES(X) \
  X(Bool, bool) X(UInt8, uint8) X(Int8, int8) X(Int16, int16) \
  X(Int32, int32) X(Int64, int64) X(UInt16, uint16) X(UInt32, uint32) \
  X(UInt64, uint64) X(Float16, float16) X(BFloat16, bfloat16) X(Float32, float32) \
  X(Float64, float64) X(Complex64, complex64) X(Complex128, complex128) X(Float8E4M3, float8_e4m3fn) \
  X(Float8E5M2, float8_e5m2) X(Float8E4M3FNUZ, float8_e4m3fnuz) X(Float8E5M2FNUZ, float8_e5m2fnuz) \
  X(Float8E8M0, float8_e8m0fnu) X(Float4E2M1x2, float4_e2m1fn_x2) X(Complex32, complex32)
// clang-format on

enum class DType : int32_t {
  Other,
#define OP_BUILDER_ENUMERATOR(ours, theirs) ours,
  OP_BUILDER_DTYPES(OP_BUILDER_ENUMERATOR)
#undef OP_BUILDER_ENUMERATOR
};

#if !defined(__CUDACC_RTC__)
inline const char* name_of(DType dtype) {
#define OP_BUILDER_NAME(ours, theirs) #theirs,
  static constexpr const char* names[] = {"an unsupported dtype", OP_BUILDER_DTYPES(OP_BUILDER_NAME)};
#undef OP_BUILDER_NAME
  return names[static_cast<int32_t>(dtype)];
}
#endif

namespace detail {

#if !defined(__CUDACC_RTC__)
#define OP_BUILDER_COUNT(ours, theirs) +1
constexpr int32_t kDTypeCount = 1 OP_BUILDER_DTYPES(OP_BUILDER_COUNT);
#undef OP_BUILDER_COUNT
#endif

template <class Element>
struct KnownDType;

template <DType kDType>
struct DTypeConstant {
#if !defined(__CUDACC_RTC__)  // NVRTC would put each in every binary
  static constexpr DType value = kDType;
#endif
};

#define OP_BUILDER_DTYPE_OF(type, dtype) \
  template <>                            \
  struct KnownDType<type> : DTypeConstant<DType::dtype> {}
OP_BUILDER_DTYPE_OF(bool, Bool);
OP_BUILDER_DTYPE_OF(uint8_t, UInt8);
OP_BUILDER_DTYPE_OF(int8_t, Int8);
OP_BUILDER_DTYPE_OF(int16_t, Int16);
OP_BUILDER_DTYPE_OF(int32_t, Int32);
OP_BUILDER_DTYPE_OF(int64_t, Int64);
OP_BUILDER_DTYPE_OF(uint16_t, UInt16);
OP_BUILDER_DTYPE_OF(uint32_t, UInt32);
OP_BUILDER_DTYPE_OF(uint64_t, UInt64);
OP_BUILDER_DTYPE_OF(half, Float16);
OP_BUILDER_DTYPE_OF(::__half, Float16);
OP_BUILDER_DTYPE_OF(bfloat16, BFloat16);
OP_BUILDER_DTYPE_OF(::__nv_bfloat16, BFloat16);
OP_BUILDER_DTYPE_OF(::__hip_bfloat16, BFloat16);
OP_BUILDER_DTYPE_OF(float, Float32);
OP_BUILDER_DTYPE_OF(double, Float64);
OP_BUILDER_DTYPE_OF(complex32, Complex32);
OP_BUILDER_DTYPE_OF(complex64, Complex64);
OP_BUILDER_DTYPE_OF(complex128, Complex128);
OP_BUILDER_DTYPE_OF(float8_e4m3fn, Float8E4M3);
OP_BUILDER_DTYPE_OF(::__nv_fp8_e4m3, Float8E4M3);
OP_BUILDER_DTYPE_OF(float8_e5m2, Float8E5M2);
OP_BUILDER_DTYPE_OF(::__nv_fp8_e5m2, Float8E5M2);
OP_BUILDER_DTYPE_OF(float8_e4m3fnuz, Float8E4M3FNUZ);
OP_BUILDER_DTYPE_OF(float8_e5m2fnuz, Float8E5M2FNUZ);
OP_BUILDER_DTYPE_OF(float8_e8m0fnu, Float8E8M0);
OP_BUILDER_DTYPE_OF(float4_e2m1fn_x2, Float4E2M1x2);
#undef OP_BUILDER_DTYPE_OF

}  // namespace detail

// Specialise this to use a type of your own with data<T>() and dispatch().
template <class Element>
struct DTypeOf : detail::KnownDType<Element> {};
template <class Element>
struct DTypeOf<const Element> : DTypeOf<Element> {};

#if !defined(__CUDACC_RTC__)
// Calls body(T{}) for the T among Types that is `dtype`, and raises if there is none.
//
//   op_builder::dispatch<float, op_builder::half>(x.dtype(), [&](auto zero) { using T = decltype(zero); ...
//   });
template <class... Types, class Body>
void dispatch(DType dtype, Body&& body) {
  if (!((dtype == DTypeOf<Types>::value && (body(Types{}), true)) || ...)) {
    throw Error("there is no kernel for ", dtype, ", only for:", Error(" ", DTypeOf<Types>::value).what()...);
  }
}

// dispatch() over float32, float16 and bfloat16.
template <class Body>
void dispatch_floats(DType dtype, Body&& body) {
  dispatch<float, half, bfloat16>(dtype, body);
}
#endif

}  // namespace op_builder
