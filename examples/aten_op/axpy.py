"""An ATen op: an ordinary torch extension, with all of ATen and pybind11. Its first build takes half a minute."""

import torch

import op_builder


class AtenAxpy(op_builder.CPUOpBuilder):
    NAME = "aten_axpy"

    def sources(self) -> list[str]:
        return ["axpy.cpp"]


if __name__ == "__main__":
    y = torch.ones(3)
    AtenAxpy().load().axpy(y, torch.arange(3.0), 2.0)
    print(y.tolist())
