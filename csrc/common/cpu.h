// A vector of floats as wide as the target's registers, loaded from and stored to each floating type.
// It uses the compiler's vector types, as <immintrin.h> alone would double an op's build.
#pragma once

#include <op_builder/tensor.h>

namespace cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class Vector>
inline Vector unaligned(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

inline Floats load(const float* from) { return unaligned<Floats>(from); }
inline void store(float* to, Floats values) { __builtin_memcpy(to, &values, sizeof values); }

inline Floats load(const op_builder::bfloat16* from) {
  Words words;
#if defined(__AVX2__)
  asm("vpmovzxwd %1, %0" : "=v"(words) : "vm"(unaligned<Shorts>(from)));  // gcc would widen each half apart
#else
  words = __builtin_convertvector(unaligned<Shorts>(from), Words);
#endif
  return reinterpret_cast<Floats>(words << 16);
}

inline void store(op_builder::bfloat16* to, Floats values) {
  const Words words = reinterpret_cast<Words>(values), is_nan = reinterpret_cast<Words>(values != values);
  const Shorts rounded =
      __builtin_convertvector(((words + 0x7fff + (words >> 16 & 1)) | is_nan) >> 16, Shorts);
  __builtin_memcpy(static_cast<void*>(to), &rounded, sizeof rounded);
}

inline Floats load(const op_builder::half* from) {
  Floats values;
#if defined(__AVX2__) && defined(__F16C__)
  asm("vcvtph2ps %1, %0" : "=v"(values) : "vm"(unaligned<Shorts>(from)));
#else
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[lane];
#endif
  return values;
}

inline void store(op_builder::half* to, Floats values) {
#if defined(__AVX2__) && defined(__F16C__)
  Shorts rounded;
  asm("vcvtps2ph $0, %1, %0" : "=v"(rounded) : "v"(values));
  __builtin_memcpy(static_cast<void*>(to), &rounded, sizeof rounded);
#else
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = values[lane];
#endif
}

}  // namespace cpu
