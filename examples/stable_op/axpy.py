"""A stable op: torch's stable C++ API, with which one binary serves each torch from 2.10."""

import torch

import op_builder


class StableAxpy(op_builder.CPUOpBuilder):
    NAME = "stable_axpy"
    STABLE_ABI = True

    def sources(self) -> list[str]:
        return ["axpy.cpp"]


if __name__ == "__main__":
    y = torch.ones(3)
    StableAxpy().load().axpy(y, torch.arange(3.0), 2.0)
    print(y.tolist())
