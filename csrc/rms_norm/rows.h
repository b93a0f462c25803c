// The checks of rms_norm's arguments, and its backward's arithmetic, for every backend.
#pragma once

#include <op_builder/tensor.h>

namespace rms {

struct Shape {
  int64_t rows, width;
};

inline Shape checked(const op_builder::TensorView& x, const op_builder::TensorView& weight) {
  OP_BUILDER_CHECK(x.dim() > 0 && weight.dim() == 1 && weight.size(0) == x.size(-1), "x has shape ",
                   x.sizes(), " and weight ", weight.sizes(),
                   "; weight must be 1-D and as long as x's last dimension");
  OP_BUILDER_CHECK(x.is_contiguous() && weight.is_contiguous(), "x and weight must be contiguous");
  OP_BUILDER_CHECK(weight.numel() < (1 << 30), "rows of ", weight.numel(), " values are too long");
  return {x.numel() ? x.numel() / weight.numel() : 0, weight.numel()};
}

// Part p of `parts` takes the rows p, p + parts, ..., and adds their share of the weight's gradient to its
// own row of `partial`. So the sum over the parts needs no atomics, and is the same on every run.
template <class T>
struct Backward {
  const T *grad, *x, *weight;
  T* grad_x;
  float* partial;
  int64_t rows, width, parts;
  float eps;

  // For one worker's columns of a row: first, first + step, ...
  OP_BUILDER_HOST_DEVICE void add_sums(int64_t row, int64_t first, int64_t step, float& squares,
                                       float& dot) const {
    for (int64_t i = first; i < width; i += step) {
      const float value = x[row * width + i];
      squares += value * value;
      dot += value * grad[row * width + i] * weight[i];
    }
  }

  OP_BUILDER_HOST_DEVICE void write(int64_t row, int64_t first, int64_t step, float squares,
                                    float dot) const {
    const float scale = 1 / __builtin_sqrtf(squares / width + eps), pull = dot * scale / width;
    float* share = partial + row % parts * width;
    for (int64_t i = first; i < width; i += step) {
      const float normal = x[row * width + i] * scale, g = grad[row * width + i];
      grad_x[row * width + i] = scale * (g * weight[i] - normal * pull);
      share[i] += g * normal;
    }
  }
};

template <class Solve>
void with_backward(const op_builder::TensorView& grad, const op_builder::TensorView& x,
                   const op_builder::TensorView& weight, double eps, const op_builder::TensorView& grad_x,
                   const op_builder::TensorView& partial, const Solve& solve) {
  const Shape shape = checked(x, weight);
  OP_BUILDER_CHECK(grad.sizes() == x.sizes() && grad.is_contiguous(),
                   "grad must be contiguous, and of x's shape");
  op_builder::dispatch_floats(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const Backward<T> backward{grad.data<T>(),   x.data<T>(),           weight.data<T>(),
                               grad_x.data<T>(), partial.data<float>(), shape.rows,
                               shape.width,      partial.size(0),       float(eps)};
    if (shape.rows) solve(backward);
  });
}

}  // namespace rms
