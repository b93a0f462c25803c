// Adam's arithmetic, and the packing of many tensors into few launches, for every backend.
#pragma once

#include <op_builder/tensor.h>

namespace adam {

using Tensors = op_builder::Span<op_builder::TensorView>;

// What all tensors of a step share. Differences from 1 are taken in double, as 1 - 0.999f is off by 1e-5.
struct Rates {
  float beta2, one_less_beta1, one_less_beta2, eps, gradient_decay, weight_decay;
};

template <class T>
struct Tensor {
  T* param;
  const T* grad;
  float *mean, *square;
  int64_t size;
  float step_size, root_correction;
};

OP_BUILDER_HOST_DEVICE inline float root(float value) { return __builtin_sqrtf(value); }

template <class Vector>
inline Vector root(Vector values) {
  for (unsigned lane = 0; lane < sizeof values / sizeof(float); ++lane)
    values[lane] = __builtin_sqrtf(values[lane]);
  return values;
}

// V is float, or a vector of floats. Returns the new parameter.
template <class V, class Value>
OP_BUILDER_HOST_DEVICE inline V updated(Value old_param, Value raw_grad, V& mean, V& square,
                                        const Rates& rates, float step_size, float root_correction) {
  const V param = old_param, grad = V(raw_grad) + rates.gradient_decay * param;
  mean += rates.one_less_beta1 * (grad - mean);
  square = rates.beta2 * square + rates.one_less_beta2 * grad * grad;
  const V change = step_size * mean / (root(square) * root_correction + rates.eps);
  return param - (rates.weight_decay * param + change);
}

// Tensors of one dtype, cut into chunks. It is passed to a kernel by value, so no table is copied to the
// device.
template <class T, int kCapacity, int kChunk>
struct Batch {
  Rates rates;
  int count;
  int first_chunk[kCapacity + 1];
  Tensor<T> tensors[kCapacity];

  int chunks() const { return first_chunk[count]; }

  OP_BUILDER_HOST_DEVICE int owner(int chunk) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_chunk[middle] <= chunk) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

inline bool is_laid_out_alike(const op_builder::TensorView& a, const op_builder::TensorView& b) {
  bool alike = a.sizes() == b.sizes();
  for (int64_t d = 0; alike && d < a.dim(); ++d)
    alike = a.sizes()[d] == 1 || a.strides()[d] == b.strides()[d];
  return alike || (a.numel() == 0 && b.numel() == 0);
}

// Hands out a moment of each parameter in turn. It is a tensor of its own, or the next part of a block.
class Moments {
 public:
  Moments(Tensors tensors, bool in_blocks) : tensors_(tensors), in_blocks_(in_blocks) {}

  float* next(const op_builder::TensorView& param) {
    if (!in_blocks_) {
      OP_BUILDER_CHECK(index_ < tensors_.size() && is_laid_out_alike(param, tensors_[index_]),
                       "a parameter of shape ", param.sizes(),
                       " differs in shape or strides from its moments");
      return tensors_[index_++].data<float>();
    }
    const int64_t room = (param.numel() + kAlignment - 1) / kAlignment * kAlignment;
    if (!left_ && index_ < tensors_.size() && (room || !index_)) {
      const op_builder::TensorView& block = tensors_[index_++];
      at_ = block.data<float>(), left_ = block.is_contiguous() ? block.numel() : 0;
    }
    OP_BUILDER_CHECK(room <= left_ && param.is_contiguous(), "a parameter of shape ", param.sizes(),
                     " differs in shape or strides from its moments");
    at_ += room, left_ -= room;
    return at_ - room;
  }

  bool is_used_up() const { return !left_ && index_ == tensors_.size(); }

 private:
  static constexpr int64_t kAlignment = 16;
  Tensors tensors_;
  bool in_blocks_;
  int64_t index_ = 0, left_ = 0;
  float* at_ = nullptr;
};

struct Step {
  Tensors params, grads, means, squares;
  bool in_blocks;
  // One for each parameter, or one for all.
  op_builder::Span<int64_t> steps;
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled;

  // Checks every tensor, and only then calls launch(batch) until all are updated.
  template <int kCapacity, int kChunk, class Launch>
  void run(const Launch& launch) const {
    const int64_t count = params.size();
    OP_BUILDER_CHECK(grads.size() == count && (steps.size() == count || steps.size() == 1),
                     "the lists differ in length");
    Moments mean(means, in_blocks), square(squares, in_blocks);
    for (int64_t i = 0; i < count; ++i) check(i), mean.next(params[i]), square.next(params[i]);
    OP_BUILDER_CHECK(mean.is_used_up() && square.is_used_up(),
                     "the parameters are smaller than their moments");
    run_for<float, kCapacity, kChunk>(launch);
    run_for<op_builder::half, kCapacity, kChunk>(launch);
    run_for<op_builder::bfloat16, kCapacity, kChunk>(launch);
  }

 private:
  // Whether the elements fill their memory in some order of the dimensions, as in channels_last.
  static bool is_dense(const op_builder::TensorView& tensor) {
    int64_t span = 1;
    for (bool grew = true; grew && span < tensor.numel();) {
      grew = false;
      for (int64_t d = 0; d < tensor.dim(); ++d) {
        if (tensor.sizes()[d] > 1 && tensor.strides()[d] == span) span *= tensor.sizes()[d], grew = true;
      }
    }
    return span >= tensor.numel();
  }

  int64_t step_of(int64_t i) const { return steps[steps.size() == 1 ? 0 : i]; }

  void check(int64_t i) const {
    const op_builder::TensorView& param = params[i];
    op_builder::dispatch_floats(param.dtype(), [&](auto zero) { grads[i].data<decltype(zero)>(); });
    OP_BUILDER_CHECK(step_of(i) > 0, "steps count from 1");
    OP_BUILDER_CHECK(is_dense(param), "a parameter of shape ", param.sizes(), " has strides ",
                     param.strides(), ", with gaps or overlaps; make it contiguous");
    OP_BUILDER_CHECK(is_laid_out_alike(param, grads[i]), "a parameter of shape ", param.sizes(),
                     " differs in shape or strides from its gradient");
  }

  template <class T, int kCapacity, int kChunk, class Launch>
  void run_for(const Launch& launch) const {
    Batch<T, kCapacity, kChunk> batch{};
    batch.rates = {float(beta2),
                   float(1 - beta1),
                   float(1 - beta2),
                   float(eps),
                   float(decoupled ? 0 : weight_decay),
                   float(decoupled ? lr * weight_decay : 0)};
    int64_t step = 0;
    float step_size = 0, root_correction = 0;
    Moments all_means(means, in_blocks), all_squares(squares, in_blocks);
    for (int64_t i = 0; i < params.size(); ++i) {
      const int64_t size = params[i].numel();
      float *mean = all_means.next(params[i]), *square = all_squares.next(params[i]);
      if (params[i].dtype() != op_builder::DTypeOf<T>::value || size == 0) continue;
      if (step_of(i) != step) {
        step = step_of(i);
        step_size = float(lr / (1 - __builtin_pow(beta1, double(step))));
        root_correction = float(1 / __builtin_sqrt(1 - __builtin_pow(beta2, double(step))));
      }
      batch.tensors[batch.count] = {params[i].data<T>(), grads[i].data<T>(), mean, square, size,
                                    step_size,           root_correction};
      batch.first_chunk[batch.count + 1] = batch.chunks() + static_cast<int>((size + kChunk - 1) / kChunk);
      if (++batch.count == kCapacity) launch(batch), batch.count = 0;
    }
    if (batch.count) launch(batch);
  }
};

}  // namespace adam
