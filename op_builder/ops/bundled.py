"""What the builders of the bundled ops share. An op's sources are `csrc/FOLDER/NAME.cpp`, `.cu` and `.sycl`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from op_builder.builders.backends import CPUOpBuilder, CUDAOpBuilder, SYCLOpBuilder
from op_builder.builders.base import OpBuilder
from op_builder.builders.lazy import lazy

# One builder for each op and backend, for `setup.py` and `op-builder report`.
BUILDERS: list[OpBuilder] = []


class Bundled(OpBuilder):
    NAMESPACE = "op_builder"
    ROOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "csrc")
    #: By default, `NAME`. The ops of one folder share the variable that prebuilds them.
    FOLDER = ""
    SUFFIX: str

    def __init_subclass__(cls) -> None:
        if cls.NAME:
            cls.FOLDER = cls.FOLDER or cls.NAME
            cls.BUILD_VAR = f"OP_BUILDER_BUILD_{cls.FOLDER.upper()}"

    def sources(self) -> Iterable[str]:
        return [f"{self.FOLDER}/{self.NAME}{self.SUFFIX}"]


class OnCPU(Bundled, CPUOpBuilder):
    SUFFIX = ".cpp"

    def default_targets(self) -> Iterable[str]:
        return ["baseline", "avx2", "avx512"]

    def cxx_args(self) -> Iterable[str]:
        # These change no result. Without them, square roots and selects are not vectorised.
        return ["-fno-math-errno", "-fno-trapping-math"]


class OnGPU(Bundled, CUDAOpBuilder):
    """CUDA, or ROCm under a ROCm torch."""

    SUFFIX = ".cu"


class OnSYCL(Bundled, SYCLOpBuilder):
    SUFFIX = ".sycl"

    def sycl_args(self) -> Iterable[str]:
        return ["-fno-sycl-id-queries-fit-in-int", "-fno-math-errno"]


def register(*builders: OpBuilder) -> Any:
    BUILDERS.extend(builders)
    return lazy(*builders)
