// How the GPU kernels read a row: in vectors of N values, which is 16 bytes of x where that is possible.
#pragma once

#include "../common/gpu.h"
#include "rows.h"

namespace rms {

// N values as they lie in memory. Held as whole words, 16-bit values take half the registers.
template <class T, int N>
struct Vector {
  using Word = std::conditional_t<sizeof(T) * N == 2, uint16_t, uint32_t>;
  gpu::Pack<Word, sizeof(T) * N / sizeof(Word)> words;

  __device__ float operator[](int i) const {
    T value;
    const Word bits = words.at[i * sizeof(T) / sizeof(Word)] >> (i * sizeof(T) % sizeof(Word) * 8);
    memcpy(&value, &bits, sizeof value);
    return value;
  }

  // Of value(0), value(1), ...
  template <class Value>
  __device__ static Vector of(const Value& value) {
    T values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value(i);
    Vector made;
    memcpy(&made, values, sizeof made);
    return made;
  }
};

template <int N, class T>
__device__ inline Vector<T, N>& vector_at(const T* row, int at) {
  return reinterpret_cast<Vector<T, N>*>(const_cast<T*>(row))[at];
}

template <int N, class T>
__device__ inline Vector<T, N> read_once(const T* row, int at) {
  return {gpu::load_once(&vector_at<N>(row, at).words)};
}

template <int N, class W>
__device__ inline Vector<W, N> weights_at(const W* weight, int at) {
  return weight ? vector_at<N>(weight, at) : Vector<W, N>::of([](int) { return 1.0f; });
}

template <class T, class W>
bool has_vectors(const Rows<T, W>& rows) {
  return rows.width * sizeof(T) % 16 == 0 && gpu::are_aligned(16, rows.x, rows.weight, rows.out);
}

}  // namespace rms
