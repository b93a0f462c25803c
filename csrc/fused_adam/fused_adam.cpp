#include "../common/cpu.h"
#include "adam.h"

namespace {

constexpr int kChunk = 4096, kChunksPerTask = 8;

template <class T>
void update(const adam::Tensor<T> tensor, int64_t begin, const adam::Rates rates) {
  const int64_t end = begin + kChunk < tensor.size ? begin + kChunk : tensor.size;
  int64_t i = begin;
  for (; i + cpu::kLanes <= end; i += cpu::kLanes) {
    cpu::Floats mean = cpu::load(tensor.mean + i), square = cpu::load(tensor.square + i);
    cpu::store(tensor.param + i, adam::updated(cpu::load(tensor.param + i), cpu::load(tensor.grad + i), mean,
                                               square, rates, tensor.step_size, tensor.root_correction));
    cpu::store(tensor.mean + i, mean);
    cpu::store(tensor.square + i, square);
  }
  for (; i < end; ++i) {
    tensor.param[i] = adam::updated(tensor.param[i], tensor.grad[i], tensor.mean[i], tensor.square[i], rates,
                                    tensor.step_size, tensor.root_correction);
  }
}

}  // namespace

void adam_step(adam::Tensors params, adam::Tensors grads, adam::Tensors means, adam::Tensors squares,
               bool in_blocks, op_builder::Span<int64_t> steps, double lr, double beta1, double beta2,
               double eps, double weight_decay, bool decoupled) {
  const adam::Step step{params, grads, means, squares, in_blocks,    steps,
                        lr,     beta1, beta2, eps,     weight_decay, decoupled};
  step.run<256, kChunk>([](const auto& batch) {
    op_builder::parallel_for(0, batch.chunks(), kChunksPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const int owner = batch.owner(static_cast<int>(chunk));
        update(batch.tensors[owner], (chunk - batch.first_chunk[owner]) * kChunk, batch.rates);
      }
    });
  });
}
