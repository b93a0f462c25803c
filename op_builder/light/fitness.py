"""Whether light headers can serve an op, as far as that shows before it is compiled."""

from __future__ import annotations

import os
import re
import sysconfig
from collections.abc import Mapping

from op_builder.accelerator import backend, runtime
from op_builder.light import headers, lexer
from op_builder.light.names import Names
from op_builder.plan import Plan

_MODES = {
    "asan": "it is built with AddressSanitizer",
    "host_only": "only its host sources are built",
    "limited_api": "it is built for Python's limited API",
    "standalone": "it is a program",
    "has_depends": "it depends on other ops",
}
# The macros of torch, pybind11 and Python, and among such names those that come from flags or from no torch of today.
_THEIR_MACRO = re.compile(
    r"_?(TORCH|AT|C10|CAFFE2?|PYBIND11|PY|FMT|THP\w*|RECORD|REGISTER|FORALL|METH)_\w+|_?Py[A-Z_]\w*|PY(THON|LONG|OS|THREAD)\w*|\w*_TH_ERRORS\w*|"
    r"HAS_(PT2|IMPL)_\w+|INTRA_OP_PARALLEL|LEGACY_CONTIGUOUS_MEMORY_FORMAT"
)
_NOT_THEIRS = re.compile(r"TORCH_EXTENSION_NAME|TORCH_API_INCLUDE_EXTENSION_H|AT_CHECK|AT_PER_OPERATOR_HEADERS|\w+_H_*")
# The large parts of torch and pybind11 that are left out.
_LEFT_OUT = re.compile(
    r"TORCH_LIBRARY\w*|torch::(nn|jit|optim|data|fft|linalg|Library|CustomClassHolder|class_|RegisterOperators)|"
    r"autograd::(Function|AutogradContext)|(py|pybind11)::(class_|enum_|object|list|dict|tuple|array\w*|bytes)"
)
_TORCH_NAME = re.compile(r"(torch|at|c10|py|pybind11|cuda|indexing|autograd)::\w+|(TORCH|AT|C10|PYBIND11)_\w+")


def objection_to_plan(plan: Plan) -> str | None:
    if plan.backend not in ("cpu", "cuda"):
        return f"they are not for {plan.backend}"
    if plan.backend == "cuda" and not backend("cuda").torch_runtime():
        return "this torch was built without CUDA"
    if not runtime.torch().compiled_with_cxx11_abi():
        return "this torch has the old C++ ABI"
    if not os.path.exists(runtime.torch_folder("include/torch/headeronly/core/TensorAccessor.h")):
        return "this torch is too old for them"
    return next((reason for mode, reason in _MODES.items() if mode in plan.modes), None)


def is_left_out(name: str) -> bool:
    if headers.TORCH_HEADER.match(name):
        return not headers.stand_in(name)
    return bool(_LEFT_OUT.fullmatch(name))


def surely_missing(unconditional: Names) -> str | None:
    """Given the names outside any `#if`. This spares a compile that could only fail."""
    return min(filter(is_left_out, unconditional.used), default=None)


def _is_pythons(macro: str) -> bool:
    value = sysconfig.get_config_var(macro)
    return isinstance(value, int) and value != 0


def tested_in_vain(names: Names, folder: Mapping[str, str]) -> str | None:
    """A macro or header that an `#if` asks about, and that only torch's own headers may have.

    The source would compile, but perhaps with other lines than under torch.
    """
    suspects = [
        name
        for name in sorted(names.tested)
        if not _NOT_THEIRS.fullmatch(name)
        and (headers.TORCH_HEADER.match(name) or _THEIR_MACRO.fullmatch(name) or _is_pythons(name))
    ]
    text = "\n".join(folder.values()) if suspects else ""
    return next((name for name in suspects if not re.search(rf"#\s*define\s+{re.escape(name)}\b", text)), None)


def probably_missing(names: Names, folder: Mapping[str, str]) -> str | None:
    """A guess, for an op that is not going to be tried."""
    known = {*lexer.IDENTIFIER.findall("\n".join(folder.values())), *names.defined, "TORCH_EXTENSION_NAME"}
    unknown = (name for name in names.used if _TORCH_NAME.fullmatch(name) and name.rpartition(":")[2] not in known)
    return surely_missing(names) or tested_in_vain(names, folder) or min(unknown, default=None)
