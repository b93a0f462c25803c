// A program with libtorch and no Python. It calls a kernel op by itself, and then through a compiled model.
#include <ATen/ops/allclose.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/softshrink.h>
#include <op_builder/host.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: main shrink.so model.pt2\n";
    return 2;
  }
  op_builder::register_ops(arguments[1], "shrink");
  const at::Tensor x = at::linspace(-1, 1, 9);

  torch::jit::Stack stack = {x, 0.25};
  c10::Dispatcher::singleton().findSchemaOrThrow("shrink::shrink", "").callBoxed(stack);
  TORCH_CHECK(at::allclose(stack[0].toTensor(), at::softshrink(x, 0.25)));
  std::cout << "the op agrees with torch\n";

  torch::inductor::AOTIModelPackageLoader model(arguments[2]);
  TORCH_CHECK(at::allclose(model.run({x})[0], at::softshrink(x.mul(2), 0.5).add(1)));
  std::cout << "the model agrees with torch\n";
}
