from typing import Any

import op_builder


class Silu(op_builder.OpBuilder):
    NAME = "fastsilu"

    def schemas(self) -> list[str]:
        return ["silu(Tensor x) -> Tensor", "silu_backward(Tensor grad, Tensor x) -> Tensor"]

    def outputs(self, op: str, *args: Any) -> Any:
        return args[0].new_empty(args[0].shape)


class SiluCPU(Silu, op_builder.CPUOpBuilder):
    def sources(self) -> list[str]:
        return ["silu.cpp"]

    def default_targets(self) -> list[str]:
        return ["baseline", "avx2", "avx512"]


class SiluCUDA(Silu, op_builder.CUDAOpBuilder):
    BUILD_VAR = "FASTSILU_BUILD_CUDA"

    def sources(self) -> list[str]:
        return ["silu.cu"]
