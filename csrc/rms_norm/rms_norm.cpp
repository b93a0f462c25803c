// Tuned: GRAIN, the fewest values that are worth a thread.
#include "rows.h"

namespace {

template <class T>
void normalize(const T* x, const T* weight, T* out, int64_t width, float eps) {
  // Many sums side by side hide the adder's latency, and keep a long row's rounding error small.
  constexpr int kLanes = 64;
  float sums[kLanes] = {}, squares = 0;
  int64_t done = 0;
  for (; done + kLanes <= width; done += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += float(x[done + lane]) * float(x[done + lane]);
  }
  for (; done < width; ++done) squares += float(x[done]) * float(x[done]);
#pragma omp simd reduction(+ : squares)
  for (int lane = 0; lane < kLanes; ++lane) squares += sums[lane];
  const float scale = 1 / __builtin_sqrtf(squares / width + eps);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

}  // namespace

void rms_norm(op_builder::TensorView x, op_builder::TensorView weight, double eps, op_builder::TensorView out) {
  const rms::Shape shape = rms::checked(x, weight);
  op_builder::dispatch_floats(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const T *in = x.data<T>(), *scales = weight.data<T>();
    T* result = out.data<T>();
    op_builder::parallel_for(0, shape.rows, GRAIN / (shape.width + 1) + 1, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * shape.width; at < end * shape.width; at += shape.width) {
        normalize(in + at, scales, result + at, shape.width, float(eps));
      }
    });
  });
}
