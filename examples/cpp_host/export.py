"""Writes what main.cpp needs into a folder: the op's binary, and an AOTInductor package of a model that calls it.

python export.py FOLDER
"""

import shutil
import sys
from pathlib import Path

import torch

import op_builder


class Shrink(op_builder.CPUOpBuilder):
    NAME = "shrink"

    def sources(self) -> list[str]:
        return ["shrink.cpp"]

    def schemas(self) -> list[str]:
        return ["shrink(Tensor x, float by=0.5) -> Tensor"]

    def fake(self, op: str, x: torch.Tensor, by: float) -> torch.Tensor:
        return x.new_empty(x.shape)


ops = op_builder.lazy(Shrink())


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.shrink(x * 2) + 1


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Shrink().build(), folder / "shrink.so")
    program = torch.export.export(Model(), (torch.zeros(9),))
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
