// T and WIDTH come from specialize().
#include <math.h>
#include <op_builder/tensor.h>

void forward_rows(const T* x, T* y) {
  float values[WIDTH], largest = -INFINITY, sum = 0;
  for (int i = 0; i < WIDTH; ++i) largest = fmaxf(largest, static_cast<float>(x[i]));
  for (int i = 0; i < WIDTH; ++i) {
    values[i] = expf(static_cast<float>(x[i]) - largest);
    sum += values[i];
  }
  for (int i = 0; i < WIDTH; ++i) y[i] = static_cast<T>(values[i] / sum);
}

void backward_rows(const T* grad, const T* y, T* out) {
  float dot = 0;
  for (int i = 0; i < WIDTH; ++i) dot += static_cast<float>(grad[i]) * static_cast<float>(y[i]);
  for (int i = 0; i < WIDTH; ++i) {
    out[i] = static_cast<T>(static_cast<float>(y[i]) * (static_cast<float>(grad[i]) - dot));
  }
}

template <class Kernel, class... Pointers>
void for_rows(Kernel kernel, op_builder::TensorView x, Pointers... pointers) {
  op_builder::parallel_for(0, x.numel() / WIDTH, 64, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) kernel((pointers + row * WIDTH)...);
  });
}

#include "softmax.h"
