// Tuned: GRAIN, the fewest values that are worth a thread.
#include "../common/cpu.h"
#include "rows.h"

namespace {

template <class T>
void normalize(const T* x, const T* weight, T* out, int64_t width, float eps) {
  using cpu::kLanes;
  // Several sums side by side hide the adder's latency, and keep a long row's rounding error small.
  cpu::Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    for (int part = 0; part < 4; ++part) {
      const cpu::Floats values = cpu::load(x + i + part * kLanes);
      sums[part] += values * values;
    }
  }
  const cpu::Floats sum = sums[0] + sums[1] + sums[2] + sums[3];
  float squares = 0;
  for (int lane = 0; lane < kLanes; ++lane) squares += sum[lane];
  for (; i < width; ++i) squares += float(x[i]) * float(x[i]);
  const float scale = 1 / __builtin_sqrtf(squares / width + eps);
  for (i = 0; i + kLanes <= width; i += kLanes)
    cpu::store(out + i, cpu::load(x + i) * scale * cpu::load(weight + i));
  for (; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

}  // namespace

void rms_norm(op_builder::TensorView x, op_builder::TensorView weight, double eps,
              op_builder::TensorView out) {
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
