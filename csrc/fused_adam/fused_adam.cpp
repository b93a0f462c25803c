#include "adam.h"

namespace {

constexpr int kChunk = 4096, kChunksPerTask = 8;

template <class T>
void update(const adam::Tensor<T> tensor, int64_t begin, const adam::Rates rates) {
  const int64_t end = begin + kChunk < tensor.size ? begin + kChunk : tensor.size;
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    tensor.param[i] = adam::updated(tensor.param[i], tensor.grad[i], tensor.mean[i], tensor.square[i], rates,
                                    tensor.step_size, tensor.root_correction);
  }
}

}  // namespace

void adam_step(adam::Tensors params, adam::Tensors grads, adam::Tensors means, adam::Tensors squares,
               op_builder::Span<int64_t> steps, double lr, double beta1, double beta2, double eps,
               double weight_decay, bool decoupled) {
  const adam::Step step{params, grads, means, squares, steps, lr, beta1, beta2, eps, weight_decay, decoupled};
  step.run<256, kChunk>([](const auto& batch) {
    op_builder::parallel_for(0, batch.chunks(), kChunksPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const int owner = batch.owner(static_cast<int>(chunk));
        update(batch.tensors[owner], (chunk - batch.first_chunk[owner]) * kChunk, batch.rates);
      }
    });
  });
}
