// What a device op's sources start with. It also spells a kernel's parameters as numbers in the name of a
// variable, which NVRTC reports. op_builder/build/rtc/program.py reads them from there.
#pragma once

#include <op_builder/detail/standard.h>
// These need the types above.
#include <op_builder/detail/intrinsics.h>
#include <op_builder/detail/launchers.h>
#include <op_builder/dtype.h>

#pragma nv_diag_error 940  // a function that forgets to return

// NVRTC refuses a function that is marked only __host__, even if nothing calls it. Unmarked, it is
// __device__.
#undef __host__
#define __host__

// nvcc has these without a header. As templates, they give way to those of <cuda_runtime.h>. Before 9.0, a
// dependent launch is an ordinary one.
template <class = void>
__device__ inline void cudaGridDependencySynchronize() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
template <class = void>
__device__ inline void cudaTriggerProgrammaticLaunchCompletion() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct __half2;
struct __nv_bfloat162;
namespace cutlass {
struct bfloat16_t;
struct half_t;
struct float_e4m3_t;
struct float_e5m2_t;
}  // namespace cutlass

namespace op_builder::detail {

// A type as `kLanes` elements of one dtype. Other stands for any type that has no dtype.
template <DType kDType, unsigned kCount = 1>
struct Lanes {
  enum : unsigned { dtype = static_cast<unsigned>(kDType), lanes = kCount };
};

template <DType kDType>
__device__ Lanes<kDType> lanes_of(DTypeConstant<kDType>);

template <class Type, bool kIsEnum = __is_enum(Type), class = void>
struct Elements : Lanes<DType::Other> {};
template <class Type>
struct Elements<Type, false, decltype(void(KnownDType<Type>{}))> : decltype(lanes_of(KnownDType<Type>{})){};
template <class Type>
struct Elements<Type, true> : Elements<__underlying_type(Type)> {};
template <class Type, size_t kLength>
struct Elements<Type[kLength], false> : Elements<Type> {};

#define OP_BUILDER_LANES(type, dtype, count) \
  template <>                                \
  struct Elements<type> : Lanes<DType::dtype, count> {}
#define OP_BUILDER_VECTORS(stem, dtype) \
  OP_BUILDER_LANES(stem##1, dtype, 1);  \
  OP_BUILDER_LANES(stem##2, dtype, 2);  \
  OP_BUILDER_LANES(stem##3, dtype, 3);  \
  OP_BUILDER_LANES(stem##4, dtype, 4)
OP_BUILDER_LANES(long, Int64, 1);
OP_BUILDER_LANES(unsigned long, UInt64, 1);
OP_BUILDER_LANES(char, Int8, 1);
OP_BUILDER_LANES(dim3, UInt32, 3);
OP_BUILDER_LANES(::__half2, Float16, 2);
OP_BUILDER_LANES(::__nv_bfloat162, BFloat16, 2);
OP_BUILDER_LANES(::cutlass::half_t, Float16, 1);
OP_BUILDER_LANES(::cutlass::bfloat16_t, BFloat16, 1);
OP_BUILDER_LANES(::cutlass::float_e4m3_t, Float8E4M3, 1);
OP_BUILDER_LANES(::cutlass::float_e5m2_t, Float8E5M2, 1);
OP_BUILDER_LANES(double2, Float64, 2);
OP_BUILDER_LANES(long2, Int64, 2);
OP_BUILDER_LANES(longlong2, Int64, 2);
OP_BUILDER_VECTORS(char, Int8);
OP_BUILDER_VECTORS(uchar, UInt8);
OP_BUILDER_VECTORS(short, Int16);
OP_BUILDER_VECTORS(ushort, UInt16);
OP_BUILDER_VECTORS(int, Int32);
OP_BUILDER_VECTORS(uint, UInt32);
OP_BUILDER_VECTORS(float, Float32);
#undef OP_BUILDER_VECTORS
#undef OP_BUILDER_LANES

// void, and a struct that is only declared, may lie anywhere.
template <class Type, class = void>
constexpr unsigned kAlignment = 1;
template <class Type>
constexpr unsigned kAlignment<Type, decltype(void(sizeof(Type)))> = alignof(Type);

template <unsigned... kNumbers>
struct Numbers {};

template <bool kIsPointer, class Type, unsigned kSize>
using Description =
    Numbers<kIsPointer, Elements<Type>::dtype, Elements<Type>::lanes, kSize, kAlignment<Type>>;

template <class Type>
struct Plain {
  using type = Type;
};
template <class Type>
struct Plain<const volatile Type> : Plain<Type> {};
// A pointer to char is a pointer to bytes.
template <>
struct Plain<char> : Plain<void> {};

template <class Type>
struct KernelParameter {
  using type = Description<false, Type, sizeof(Type)>;
};
template <class Type>
struct KernelParameter<Type*> {
  using type = Description<true, typename Plain<const volatile Type>::type, sizeof(Type*)>;
};

// Each parameter's numbers go in one list. A mangled name would abbreviate a list that it has had before.
template <class... Lists>
struct Joined {
  using type = Numbers<>;
};
template <unsigned... kOnly>
struct Joined<Numbers<kOnly...>> {
  using type = Numbers<kOnly...>;
};
template <unsigned... kFirst, unsigned... kSecond, class... Rest>
struct Joined<Numbers<kFirst...>, Numbers<kSecond...>, Rest...>
    : Joined<Numbers<kFirst..., kSecond...>, Rest...> {};

template <class... Types>
__device__ typename Joined<typename KernelParameter<Types>::type...>::type describe(void (*kernel)(Types...));

template <class Type>
__device__ typename KernelParameter<Type>::type describe_variable(volatile Type* variable);
template <class Type>
__device__ Numbers<> describe_variable(const volatile Type* variable);

template <class List>
__device__ char described;

}  // namespace op_builder::detail
