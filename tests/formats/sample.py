"""The op whose stored forms lie in the numbered folders. Neither it nor they may ever change."""

import op_builder
from op_builder import tuning

SOURCE = """#include <op_builder/tensor.h>
void mark(op_builder::TensorView x) { *x.data<float>() = MARK; }
"""


@tuning.autotune("mark", space={"MARK": [1, 2]}, features=lambda x: {"size": x.numel()}, tolerance=9, automatic=False)
class Sample(op_builder.CPUOpBuilder):
    NAME = "format_sample"

    def generated_sources(self):
        return {"mark.cpp": SOURCE}

    def schemas(self):
        return ["mark(Tensor(a!) x) -> ()"]
