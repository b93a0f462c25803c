"""What NVRTC is given for a plan: one file that includes the sources, its flags, and the names to look up."""

from __future__ import annotations

import os
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from op_builder import files
from op_builder.accelerator import backend, runtime
from op_builder.accelerator.nvrtc import Nvrtc
from op_builder.build import lexer
from op_builder.build.rtc.pool import Job
from op_builder.errors import OpBuilderError
from op_builder.plan import DTYPES, FILE_FLAGS, GENERATED, HEADERS, INCLUDE_FLAGS, Plan
from op_builder.spec import TYPES_HEADER
from op_builder.store.archive import Kernel, Parameter

FILE = "program.cu"
PRELUDE = "op_builder/detail/parameters.h"
_STAND_INS = f"{HEADERS}/op_builder/detail/nvrtc"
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


def _for_nvrtc(flag: str) -> list[str]:
    """nvcc takes a list of options for ptxas, and NVRTC one at a time."""
    name, _, options = flag.partition("=")
    if name not in ("-Xptxas", "--ptxas-options"):
        return [flag]
    return [f"{name}={option}" for option in options.replace(",", " ").split()]


def _include(path: str) -> str:
    return f"#include <{path}>" if '"' in path else f'#include "{path}"'


def _definition(macro: str) -> str:
    name, has_value, value = macro.partition("=")
    return f"#define {name} {value if has_value else 1}" + "\n#include <cassert>" * (name == "NDEBUG")


def _described(call: str) -> str:
    return f"&op_builder::detail::described<decltype(op_builder::detail::{call})>"


class Head(NamedTuple):
    """The start of a program, which may be precompiled."""

    text: str = f"#include <{PRELUDE}>\n"
    # The names of the op's macros that it defines.
    macros: tuple[str, ...] = ()


class Program:
    def __init__(self, plan: Plan, nvrtc: Nvrtc, workspace: str) -> None:
        self.plan, self._nvrtc, self.workspace = plan, nvrtc, workspace
        self._pairs = list(_pairs(plan.device_flags))
        if refused := [word for word, _ in self._pairs if re.fullmatch(_REFUSED, word)]:
            raise OpBuilderError(
                f"the device op {plan.name!r} cannot take the flag {refused[0]}. Its sources are compiled as one file, "
                "with no device link. Name headers and their folders with -include and -I."
            )
        self.macros = {macro.partition("=")[0]: _definition(macro) for macro in plan.defines}
        self._included = [*self._values(FILE_FLAGS), *map(plan.path, plan.sources)]
        self._given = [*plan.include_dirs, *self._values(INCLUDE_FLAGS), GENERATED]
        self.library_folders = [HEADERS, _STAND_INS, *nvrtc.include_dirs, *plan.package_include_dirs]
        self._searched = [*self._given, *self.library_folders]
        if any(os.path.isfile(f"{f}/cuda/std/limits") for f in self._searched):  # or __has_include would be misled
            wrapping = [f"{HEADERS}/{name}" for name in backend(plan.backend).wrapping_headers]
            self._searched[:0] = self.library_folders[:0] = wrapping

    def _values(self, flags: Sequence[str]) -> list[str]:
        return [value or "" for word, value in self._pairs if word in flags]

    @property
    def paths(self) -> list[str]:
        """The author's files that it includes, in order."""
        return [os.path.join(self.workspace, path) for path in self._included]

    @property
    def users_folders(self) -> list[str]:
        return [os.path.join(self.workspace, folder) for folder in self._given if folder not in self.library_folders]

    def includes_after_head(self, path: str) -> bool:
        """Whether this file, as NVRTC lists it, is one that the program's own text names after its head."""
        return os.path.normpath(os.path.join(self.workspace, path)) in map(os.path.normpath, self.paths)

    def head(self, headers: Sequence[str], tested: Collection[str]) -> Head:
        """These headers, after those of the op's macros that they test, and those that their values name."""
        needed = lexer.reached(tested, {name: lexer.IDENTIFIER.findall(line) for name, line in self.macros.items()})
        macros = {name: line for name, line in self.macros.items() if name in needed}
        lines = [*macros.values(), *(f"#include <{name}>" for name in headers)]
        if runtime.numbers(self._nvrtc.version) >= (12, 8):
            lines.append("#pragma nv_hdrstop")
        return Head(Head().text + "\n".join([*lines, ""]), tuple(macros))

    def text(self, head: Head) -> str:
        """Macros come after op-builder's headers and NVRTC's own, which a macro named T or N would break."""
        lines = [line for name, line in self.macros.items() if name not in head.macros]
        if TYPES_HEADER in self.plan.generated:
            lines.append(_include(f"{GENERATED}/{TYPES_HEADER}"))
        return head.text + "\n".join([*lines, *map(_include, self._included), ""])

    def flags(self, target: str) -> list[str]:
        own = []
        for word, value in self._pairs:
            if word not in (*INCLUDE_FLAGS, *FILE_FLAGS):
                own += _for_nvrtc(word if value is None else f"{word}{'' if word in ('-D', '-U') else '='}{value}")
        architecture = target.removesuffix("+PTX").replace(".", "")
        # The front end's -H lists each file that it reads. A function that is not marked counts as __device__.
        flags = [f"-arch=sm_{architecture}", "-Xcudafe=-H", "-default-device", "-device-int128", "-DOP_BUILDER_CUDA"]
        if not any(flag.startswith(("-std", "--std")) for flag in own):
            flags.append("-std=c++17")
        if runtime.numbers(self._nvrtc.version) >= (12, 9):
            flags.append("--no-cache")  # its own cache starts the driver, which takes longer than a compile
        flags += [flag for mode in self.plan.modes for flag in _MODE_FLAGS.get(mode, ())]
        return [*flags, *(f"-I{folder}" for folder in self._searched), *own]

    def job(self, target: str, text: str, more_flags: Sequence[str] = (), names: Sequence[str] = ()) -> Job:
        flags = list(map(files.encode, [*self.flags(target), *more_flags]))
        # NVRTC takes a byte order mark for an error.
        paths = zip(self._included, self.paths, strict=True)
        texts = ((files.encode(name), files.read(path)) for name, path in paths if os.path.isfile(path))
        replaced = {name: content.removeprefix(BOM_UTF8) for name, content in texts if content.startswith(BOM_UTF8)}
        return Job(self.workspace, FILE.encode(), files.encode(text), flags, list(map(files.encode, names)), replaced)

    def names(self) -> list[str]:
        """Two for each kernel: itself, and the variable that describes its parameters."""
        return [name for cpp in self.plan.device_kernels.values() for name in (cpp, _described(f"describe({cpp})"))]

    def kernels(self, symbols: Sequence[str]) -> dict[str, Kernel]:
        """From the symbols of `names`."""
        found = zip(self.plan.device_kernels, symbols[::2], symbols[1::2], strict=True)
        return {name: Kernel(symbol, parameters_in(described)) for name, symbol, described in found}


def describing(variable: str) -> str:
    """A name whose symbol spells a variable's type as one parameter, or as none if it is const."""
    return _described(f"describe_variable(&::{variable})")


def parameters_in(symbol: str) -> tuple[Parameter, ...]:
    numbers = [int(digits) for digits in re.findall(r"Lj(\d+)E", symbol)]
    found = []
    for start in range(0, len(numbers), len(Parameter._fields)):
        is_pointer, dtype, *sizes = numbers[start : start + len(Parameter._fields)]
        found.append(Parameter(bool(is_pointer), DTYPES[dtype] if dtype else None, *sizes))
    return tuple(found)
