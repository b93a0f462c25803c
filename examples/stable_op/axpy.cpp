#include <op_builder/library.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

void axpy(Tensor y, Tensor x, double a) {
  STD_TORCH_CHECK(y.numel() == x.numel(), "y and x differ in size");
  STD_TORCH_CHECK(y.is_contiguous() && x.is_contiguous(), "y and x must be contiguous");
  float* out = y.mutable_data_ptr<float>();
  const float* in = x.const_data_ptr<float>();
  for (int64_t i = 0, count = y.numel(); i < count; ++i) out[i] += static_cast<float>(a) * in[i];
}

OP_BUILDER_LIBRARY(m) { m.def("axpy(Tensor(a!) y, Tensor x, float a) -> ()"); }

OP_BUILDER_LIBRARY_IMPL(CPU, m) { m.impl("axpy", TORCH_BOX(&axpy)); }
