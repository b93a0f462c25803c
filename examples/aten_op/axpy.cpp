#include <torch/extension.h>

void axpy(torch::Tensor y, torch::Tensor x, double a) {
  TORCH_CHECK(y.sizes() == x.sizes(), "y has shape ", y.sizes(), ", x has ", x.sizes());
  TORCH_CHECK(y.is_contiguous() && x.is_contiguous(), "y and x must be contiguous");
  float* out = y.data_ptr<float>();
  const float* in = x.data_ptr<float>();
  for (int64_t i = 0; i < y.numel(); ++i) out[i] += static_cast<float>(a) * in[i];
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("axpy", &axpy); }
