#include "../common/gpu.h"
#include "rows.h"

namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) differentiate(const rms::Backward<T> backward) {
  for (int64_t row = blockIdx.x; row < backward.rows; row += backward.parts) {
    float squares = 0, dot = 0;
    backward.add_sums(row, threadIdx.x, kThreads, squares, dot);
    squares = gpu::sum_over<kThreads>(squares);
    __syncthreads();
    dot = gpu::sum_over<kThreads>(dot);
    __syncthreads();
    backward.write(row, threadIdx.x, kThreads, squares, dot);
  }
}

}  // namespace

void rms_norm_backward(op_builder::TensorView grad, op_builder::TensorView x, op_builder::TensorView weight,
                       double eps, op_builder::TensorView grad_x, op_builder::TensorView partial) {
  rms::with_backward(grad, x, weight, eps, grad_x, partial, [&](const auto& backward) {
    differentiate<<<backward.parts, kThreads, 0, op_builder::stream(x)>>>(backward);
  });
}
