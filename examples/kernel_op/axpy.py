"""A kernel op: plain functions over TensorView. It builds in about a second, and serves each torch from 2.10."""

import torch

import op_builder


class AxpyCPU(op_builder.CPUOpBuilder):
    NAME = "axpy"

    def sources(self) -> list[str]:
        return ["axpy.cpp"]

    def schemas(self) -> list[str]:
        return ["axpy(Tensor(a!) y, Tensor x, float a) -> ()"]


class AxpyCUDA(AxpyCPU, op_builder.CUDAOpBuilder):
    def sources(self) -> list[str]:
        return ["axpy.cu"]


if __name__ == "__main__":
    ops = op_builder.lazy(AxpyCPU(), AxpyCUDA())
    y = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu")
    ops.axpy(y, torch.arange(3.0, device=y.device), 2.0)
    print(y.tolist())
