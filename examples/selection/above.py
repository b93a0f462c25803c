"""Where values are above a threshold. The size of the result depends on the data, and CUB needs scratch memory."""

import torch

import op_builder


class AboveCPU(op_builder.CPUOpBuilder):
    NAME = "above"

    def sources(self) -> list[str]:
        return ["above.cpp"]

    def schemas(self) -> list[str]:
        return ["above(Tensor x, float threshold) -> Tensor"]

    def fake(self, op: str, x: torch.Tensor, threshold: float) -> torch.Tensor:
        return x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


class AboveCUDA(AboveCPU, op_builder.CUDAOpBuilder):
    def sources(self) -> list[str]:
        return ["above.cu"]


ops = op_builder.lazy(AboveCPU(), AboveCUDA())

if __name__ == "__main__":
    x = torch.randn(100_000, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(ops.above(x, 1.0), (x > 1.0).nonzero().flatten())
    print(f"agrees with torch on {x.device.type}")
