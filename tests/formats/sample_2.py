"""The ops whose stored forms lie in the folder 2. Neither they nor it may ever change."""

import torch

import op_builder
from op_builder import tuning

SOURCE = """#include <op_builder/tensor.h>
using namespace op_builder;
Tensor marks(TensorView x, Scalar more) {
  Tensor made = empty({WIDTH}, x.dtype(), x);
  for (int i = 0; i < WIDTH; ++i) made.data<T>()[i] = MARK + more.to<int>();
  return made;
}
void filled(TensorView x, TensorView out) { *out.data<T>() = WIDTH; }
int64_t measure(TensorView x, std::string_view text) { return *x.data<T>() = text.size(); }
"""


@tuning.autotune(
    "marks", space={"MARK": [1, 2]}, features=lambda x, more: {"size": x.numel()}, tolerance=9, automatic=False
)
class Sample(op_builder.CPUOpBuilder):
    NAME = "format_sample_2"

    def generated_sources(self):
        return {"marks.cpp": SOURCE}

    def schemas(self):
        return [
            "marks(Tensor x, Scalar more=10) -> Tensor",
            "filled(Tensor x) -> Tensor",
            "measure(Tensor(a!) x, str text) -> (Tensor(a!), int)",
        ]

    def outputs(self, op, x):
        return x.new_empty(1)

    def specialize(self, op, x, *others):
        return {"T": x.dtype, "WIDTH": x.size(-1)}

    def specializations(self):
        return [{"T": torch.float32, "WIDTH": 4}, {"T": torch.int64, "WIDTH": 3}]


class Plain(op_builder.CPUOpBuilder):
    """It has one binary, which a C++ host can register, and a recipe with the fields that this folder brought."""

    NAME = "format_sample_plain"

    def generated_sources(self):
        return {"a.cpp": "#include <op_builder/tensor.h>\nint64_t number(int64_t more) { return NUMBER + more; }\n"}

    def schemas(self):
        return ["number(int more=1) -> int"]

    def source_args(self):
        return {"a.cpp": ["-DNUMBER=6"]}

    def source_targets(self):
        return {"a.cpp": "baseline"}

    def pip_packages(self):
        return ["no-such-package"]
