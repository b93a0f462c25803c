"""What NVRTC is given for a plan: one file that includes the sources, its flags, and the names to look up."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from op_builder import files
from op_builder.accelerator import runtime
from op_builder.accelerator.nvrtc import Nvrtc
from op_builder.device.archive import Kernel, Parameter
from op_builder.engines.nvrtc.pool import Job
from op_builder.errors import OpBuilderError
from op_builder.plan import FILE_FLAGS, GENERATED, HEADERS, INCLUDE_FLAGS, Plan
from op_builder.spec import TYPES_HEADER

FILE = "program.cu"
PRELUDE = "op_builder/detail/parameters.h"
# Headers of the C library that kernels include out of habit. The prelude or NVRTC itself has what they want of them.
_STAND_INS = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
# The real one declares host functions, which NVRTC refuses. This is all that a kernel can use of it.
_CUDA_H = """#pragma once
#define CUDA_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)
typedef struct alignas(128) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;
typedef unsigned long long CUdeviceptr, CUtexObject, CUsurfObject, cuuint64_t;
typedef unsigned cuuint32_t;
"""
# In the order of `op_builder::DType`.
_DTYPES = (
    "- bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 complex32"
)
_MODE_FLAGS = {"debug": ["-G"], "disable_ptxas_opt": ["-Xptxas=-O0"]}
# nvcc's flags for host code or for its own work. Those of the first kind take a value.
_NEEDLESS_WITH_VALUE = ("-Xcompiler", "--compiler-options", "-ccbin", "--compiler-bindir", "-t", "--threads")
_NEEDLESS = r"-O\d|-g|-t\d+|--?(expt-relaxed-constexpr|(expt-)?extended-lambda|allow-unsupported-compiler)"
# NVRTC takes a value only in the same word as its flag.
_WITH_VALUE = (
    *("-D", "-U", "-std", "--std", "-Xptxas", "--ptxas-options", "-maxrregcount", "--maxrregcount"),
    *("-diag-suppress", "--diag-suppress", "-fmad", "--fmad", "-ftz", "--ftz"),
    *INCLUDE_FLAGS,
    *FILE_FLAGS,
)
# With these, NVRTC would read files without saying so, or make something else than machine code.
_REFUSED = (
    r"--?((create-|use-)?pch|pre-include|include-path|rdc=true|relocatable-device-code=true|dlto|dc|device-c)\b.*"
)


def _pairs(words: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag that NVRTC has a use for, and the word after it if that is its value."""
    remaining = iter(words)
    for word in remaining:
        value = next(remaining, "") if word in (*_NEEDLESS_WITH_VALUE, *_WITH_VALUE) else None
        if word.partition("=")[0] not in _NEEDLESS_WITH_VALUE and not re.fullmatch(_NEEDLESS, word):
            yield word, value


def _include(path: str) -> str:
    return f"#include <{path}>" if '"' in path else f'#include "{path}"'


class Program:
    def __init__(self, plan: Plan, nvrtc: Nvrtc) -> None:
        self.plan, self._nvrtc = plan, nvrtc
        self._pairs = list(_pairs(plan.device_flags))
        if refused := [word for word, _ in self._pairs if re.fullmatch(_REFUSED, word)]:
            raise OpBuilderError(
                f"the device op {plan.name!r} cannot take the flag {refused[0]}. Its sources are compiled as one file, "
                "with no device link. Name headers and their folders with -include and -I."
            )

    def text(self) -> str:
        """Macros come after op-builder's headers and NVRTC's own, which a macro named T or N would break."""
        plan = self.plan
        lines = [f"#include <{PRELUDE}>"]
        for macro in plan.defines:
            name, has_value, value = macro.partition("=")
            lines.append(f"#define {name} {value if has_value else 1}")
        if TYPES_HEADER in plan.generated:
            lines.append(_include(f"{GENERATED}/{TYPES_HEADER}"))
        lines += [_include(value or "") for word, value in self._pairs if word in FILE_FLAGS]
        return "\n".join([*lines, *(_include(plan.path(ref)) for ref in plan.sources), ""])

    def flags(self, target: str) -> list[str]:
        plan, own, folders = self.plan, [], list(self.plan.include_dirs)
        for word, value in self._pairs:
            if word in INCLUDE_FLAGS:
                folders.append(value or "")
            elif word not in FILE_FLAGS:
                own.append(word if value is None else f"{word}{'' if word in ('-D', '-U') else '='}{value}")
        folders += [GENERATED, HEADERS, ".", *self._nvrtc.include_dirs]
        folders += plan.package_include_dirs
        architecture = target.removesuffix("+PTX").replace(".", "")
        # The front end's -H lists each file that it reads.
        flags = [f"-arch=sm_{architecture}", "-Xcudafe=-H", "-DOP_BUILDER_CUDA"]
        if not any(flag.startswith(("-std", "--std")) for flag in own):
            flags.append("-std=c++17")
        if runtime.numbers(self._nvrtc.version) >= (12, 9):
            flags.append("--no-cache")  # its own cache starts the driver, which takes longer than a compile
        flags += [flag for mode in plan.modes for flag in _MODE_FLAGS.get(mode, ())]
        return [*flags, *(f"-I{folder}" for folder in folders), *own]

    def names(self) -> list[str]:
        """Two for each kernel: itself, and the variable that describes its parameters."""
        describing = "&op_builder::detail::described<decltype(op_builder::detail::describe({}))>"
        return [name for cpp in self.plan.device_kernels.values() for name in (cpp, describing.format(cpp))]

    def job(self, target: str, folder: str) -> Job:
        flags, names = list(map(files.encode, self.flags(target))), list(map(files.encode, self.names()))
        return Job(folder, FILE.encode(), files.encode(self.text()), flags, names)

    def kernels(self, symbols: Sequence[str]) -> dict[str, Kernel]:
        """From the symbols of `names`."""
        found = zip(self.plan.device_kernels, symbols[::2], symbols[1::2], strict=True)
        return {name: Kernel(symbol, _parameters(described)) for name, symbol, described in found}


def _parameters(symbol: str) -> tuple[Parameter, ...]:
    numbers = [int(digits) for digits in re.findall(r"Lj(\d+)E", symbol)]
    found = []
    for start in range(0, len(numbers), len(Parameter._fields)):
        is_pointer, dtype, *sizes = numbers[start : start + len(Parameter._fields)]
        found.append(Parameter(bool(is_pointer), _DTYPES.split()[dtype] if dtype else None, *sizes))
    return tuple(found)


def write_stand_ins(workspace: str) -> None:
    """They get no folder of their own, which takes some filesystems 5 ms to remove."""
    files.write(os.path.join(workspace, "cuda.h"), _CUDA_H)
    for name in (name for stem in _STAND_INS for name in (f"{stem}.h", f"c{stem}")):
        os.close(files.opener(os.path.join(workspace, name), os.O_CREAT | os.O_WRONLY))
