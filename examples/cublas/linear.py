"""`x @ weight.T` by a call of cuBLAS, with torch's handle. The headers and the library may come from pip."""

import torch

import op_builder


class Linear(op_builder.CUDAOpBuilder):
    NAME = "cublas_linear"

    def sources(self) -> list[str]:
        return ["linear.cpp"]

    def schemas(self) -> list[str]:
        return ["linear(Tensor x, Tensor weight) -> Tensor"]

    def pip_packages(self) -> list[str]:
        return ["nvidia-cublas"]

    def libraries_args(self) -> list[str]:
        return ["cublas"]

    def fake(self, op: str, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x.new_empty(x.size(0), weight.size(0))


ops = op_builder.lazy(Linear())

if __name__ == "__main__":
    x, weight = torch.randn(100, 64, device="cuda"), torch.randn(30, 64, device="cuda")
    torch.testing.assert_close(ops.linear(x, weight), x @ weight.T, atol=1e-4, rtol=1e-4)
    print("agrees with torch on cuda")
