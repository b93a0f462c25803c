// Tuned: THREADS that share a row, and the 16-byte VECTORS of it that each keeps in registers.
// Any pair is right for any width: what does not fit in registers is read a second time.
#include "../common/gpu.h"
#include "rows.h"

namespace {

constexpr int kBlock = THREADS < 128 ? 128 : THREADS, kRowsPerBlock = kBlock / THREADS;

template <class T, int N>
__device__ float sum_of_squares(const gpu::Pack<T, N> values) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += float(values.at[i]) * float(values.at[i]);
  return sum;
}

template <class T, int N>
__device__ gpu::Pack<T, N> scaled(gpu::Pack<T, N> values, float scale, const gpu::Pack<T, N> weights) {
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = values.at[i] * scale * weights.at[i];
  return values;
}

template <class T, int N>
__global__ void __launch_bounds__(kBlock)
    normalize(const gpu::Pack<T, N>* __restrict__ x, const gpu::Pack<T, N>* __restrict__ weight,
              gpu::Pack<T, N>* __restrict__ out, int64_t rows, int vectors, float per_value, float eps) {
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / THREADS;
  // Threads past the last row still take part in the sum.
  const int first = threadIdx.x % THREADS, end = row < rows ? vectors : 0;
  x += row * vectors, out += row * vectors;
  gpu::Pack<T, N> kept[VECTORS], weights[VECTORS];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    const int at = first + i * THREADS;
    if (at < end) kept[i] = gpu::load_once(x + at), weights[i] = weight[at];
  }
#pragma unroll 2
  for (int at = first + VECTORS * THREADS; at < end; at += THREADS) squares += sum_of_squares(x[at]);
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    if (first + i * THREADS < end) squares += sum_of_squares(kept[i]);
  }
  const float scale = rsqrtf(gpu::sum_over<THREADS>(squares) * per_value + eps);
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    if (first + i * THREADS < end) out[first + i * THREADS] = scaled(kept[i], scale, weights[i]);
  }
#pragma unroll 1
  for (int at = first + VECTORS * THREADS; at < end; at += THREADS)
    out[at] = scaled(gpu::load_once(x + at), scale, weight[at]);
}

template <int N, class T, class Stream>
void launch(const T* x, const T* weight, T* out, rms::Shape shape, float eps, Stream stream) {
  using Vector = gpu::Pack<T, N>;
  normalize<<<(shape.rows + kRowsPerBlock - 1) / kRowsPerBlock, kBlock, 0, stream>>>(
      reinterpret_cast<const Vector*>(x), reinterpret_cast<const Vector*>(weight),
      reinterpret_cast<Vector*>(out), shape.rows, static_cast<int>(shape.width / N), 1.0f / shape.width, eps);
}

}  // namespace

void rms_norm(op_builder::TensorView x, op_builder::TensorView weight, double eps,
              op_builder::TensorView out) {
  const rms::Shape shape = rms::checked(x, weight);
  op_builder::dispatch_floats(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWidth = 16 / sizeof(T);
    const T *in = x.data<T>(), *scales = weight.data<T>();
    T* result = out.data<T>();
    if (!shape.rows) return;
    if (shape.width % kWidth == 0 && gpu::is_aligned(in, 16) && gpu::is_aligned(scales, 16) &&
        gpu::is_aligned(result, 16)) {
      launch<kWidth>(in, scales, result, shape, float(eps), op_builder::stream(x));
    } else {
      launch<1>(in, scales, result, shape, float(eps), op_builder::stream(x));
    }
  });
}
