#include "../common/gpu.h"
#include "adam.h"

namespace {

constexpr int kThreads = 256, kWidth = 4, kChunk = kThreads * kWidth;
// As many as fit in the 4 KB of a kernel's arguments.
constexpr int kCapacity = 76;

template <class T>
__global__ void __launch_bounds__(kThreads) update(const adam::Batch<T, kCapacity, kChunk> batch) {
  using Values = gpu::Pack<T, kWidth>;
  using Moments = gpu::Pack<float, kWidth>;
  const int owner = batch.owner(blockIdx.x);
  const adam::Tensor<T> t = batch.tensors[owner];
  const adam::Rates rates = batch.rates;
  const int64_t begin = int64_t{blockIdx.x - batch.first_chunk[owner]} * kChunk;
  const bool is_aligned =
      gpu::is_aligned(t.param, sizeof(Values)) && gpu::is_aligned(t.grad, sizeof(Values)) &&
      gpu::is_aligned(t.mean, sizeof(Moments)) && gpu::is_aligned(t.square, sizeof(Moments));
  if (!is_aligned || begin + kChunk > t.size) {
    for (int64_t i = begin + threadIdx.x; i < begin + kChunk && i < t.size; i += kThreads) {
      t.param[i] =
          adam::updated(t.param[i], t.grad[i], t.mean[i], t.square[i], rates, t.step_size, t.root_correction);
    }
    return;
  }
  const int64_t at = begin / kWidth + threadIdx.x;
  Values param = reinterpret_cast<Values*>(t.param)[at];
  const Values grad = reinterpret_cast<const Values*>(t.grad)[at];
  Moments mean = reinterpret_cast<Moments*>(t.mean)[at], square = reinterpret_cast<Moments*>(t.square)[at];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    param.at[i] = adam::updated(param.at[i], grad.at[i], mean.at[i], square.at[i], rates, t.step_size,
                                t.root_correction);
  }
  reinterpret_cast<Values*>(t.param)[at] = param;
  reinterpret_cast<Moments*>(t.mean)[at] = mean;
  reinterpret_cast<Moments*>(t.square)[at] = square;
}

}  // namespace

void adam_step(adam::Tensors params, adam::Tensors grads, adam::Tensors means, adam::Tensors squares,
               bool in_blocks, op_builder::Span<int64_t> steps, double lr, double beta1, double beta2,
               double eps, double weight_decay, bool decoupled) {
  const adam::Step step{params, grads, means, squares, in_blocks,    steps,
                        lr,     beta1, beta2, eps,     weight_decay, decoupled};
  step.run<kCapacity, kChunk>([&](const auto& batch) {
    static_assert(sizeof batch <= 4096);
    update<<<batch.chunks(), kThreads, 0, op_builder::stream(params[0])>>>(batch);
  });
}
