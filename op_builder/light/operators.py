"""Declares the ATen operators that an op names, with all their overloads.

The text is what torch generated from each operator's schema, so defaults and overloads are the installed torch's. Each
body calls `at::_ops::NAME::call`, which libtorch exports.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Set

from op_builder import files
from op_builder.light import excerpts

_BODY = r"\((?:.*\n)*?\}\n"
_FUNCTION = re.compile(rf"^inline [^(\n]* (\w+){_BODY}", re.MULTILINE)
_METHOD = re.compile(rf"^// aten::(\w+).*\n(inline [^(\n]* Tensor::(\w+){_BODY})", re.MULTILINE)
_MEMBER = re.compile(r"^  [\w:][^(\n]* (\w+)\(.*\) const;\n", re.MULTILINE)
_ENTRY = re.compile(r"^struct TORCH_API (\w+) \{\n(?:.*\n)+?(  static [^(\n]* call\(.*\n)", re.MULTILINE)
_CALLED = re.compile(r"at::_ops::(\w+)::call")


def _read(include_dir: str, header: str) -> str:
    return files.read(os.path.join(include_dir, header)).decode(errors="replace")


def _stem(name: str) -> str:
    """add.h has `add` and `add_out`, relu.h has `relu_`, and and.h has `__and__` and `__iand__`."""
    if special := re.fullmatch(r"__i?(\w+?)__(_outf?)?", name):
        return special[1]
    return re.sub(r"(_symint)?(_outf?)?$", "", name).removesuffix("_")


def among(names: Iterable[str], include_dir: str) -> set[str]:
    """Those that an operator's header may declare."""
    folder = os.path.join(include_dir, "ATen", "ops")
    return {name for name in names if name.isidentifier() and os.path.exists(f"{folder}/{_stem(name)}_ops.h")}


def is_in_tensor(name: str, include_dir: str) -> bool:
    """Whether torch's Tensor may have a member function of this name."""
    return any(f" {name}(" in _read(include_dir, f"ATen/core/{file}.h") for file in ("TensorBase", "TensorBody"))


def _members(body: str, names: Set[str]) -> str:
    generated = body[body.find("__dispatch__backward(") : body.find("Special C++ only overloads")]
    return "".join(member[0] for member in _MEMBER.finditer(generated) if member[1] in names)


def _factories(include_dir: str, names: Set[str]) -> str:
    text = excerpts.read(os.path.join(include_dir, "torch/csrc/autograd/generated/variable_factories.h"))
    wanted = "".join(factory[0] for factory in _FUNCTION.finditer(text) if factory[1] in names)
    return wanted.replace("autograd::make_variable(", "autograd::as_leaf(")


def headers(used: Set[str], include_dir: str) -> dict[str, str]:
    """The three headers that csrc/light includes and does not have."""
    names, body = among(used, include_dir), _read(include_dir, "ATen/core/TensorBody.h")
    methods = [method for method in _METHOD.finditer(body) if method[3] in names]
    stems = sorted({_stem(name) for name in names})
    declared = (_FUNCTION.finditer(_read(include_dir, f"ATen/ops/{stem}.h")) for stem in stems)
    functions = [function[0] for found in declared for function in found if function[1] in names]
    definitions = "".join([*(method[2] for method in methods), *functions])
    called = set(_CALLED.findall(definitions))
    entries = (entry for stem in stems for entry in _ENTRY.findall(_read(include_dir, f"ATen/ops/{stem}_ops.h")))
    structs = "".join(f"struct TORCH_API {name} {{\n{call}}};\n" for name, call in entries if name in called)
    # These two are written by hand in torch, and need a part of their own.
    by_hand = {"from_blob"} & used | ({"tensor"} if "torch::tensor" in used else set())
    return {
        "members.h": _members(body, {method[3] for method in methods}),
        "functions.h": f"namespace at {{\nnamespace _ops {{\n{structs}}}\n{definitions}}}\n",
        "factories.h": _factories(include_dir, names | by_hand),
    }
