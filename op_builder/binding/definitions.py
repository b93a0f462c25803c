"""How the author wrote each function: which parameters are references, and whether it returns its results.

A schema allows several C++ forms, and the binding is compiled beside the sources, not after them. So the form is read
from their text. A wrong reading cannot give wrong code: the compiler checks the return type against the declaration
that is generated from it, and the linker checks the parameters.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from op_builder import files
from op_builder.binding.schema import Signature
from op_builder.plan import GENERATED, Plan

_NOT_CODE = r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
# What a parameter that takes a tensor cannot be.
_NO_TENSOR = r"\*|^\s*(const\s+)?(float|double|bool|u?int\w*|long|unsigned|size_t|char)\b"


class Form(NamedTuple):
    # It takes its results as further arguments, which outputs() allocates.
    fills: bool
    # For each parameter: "{}", "const {}&" or "{}&".
    passing: tuple[str, ...]


def _texts(plan: Plan) -> Iterator[str]:
    """The sources, and the author's headers that they include."""
    pending, seen = [plan.path(ref) for ref in plan.sources], set()
    for path in pending:
        if (path := os.path.normpath(path)) in seen:
            continue
        seen.add(path)
        with suppress(OSError, KeyError):
            name = path.removeprefix(f"{GENERATED}/")
            text = plan.generated[name] if name != path else files.read(path).decode(errors="replace")
            yield text
            for header in re.findall(r'#\s*include\s*["<]([^">\n\0]+)', text):
                pending += [os.path.join(at, header) for at in (os.path.dirname(path), *plan.include_dirs, GENERATED)]


def _parameters(text: str) -> list[str]:
    """Split at the commas that no brackets enclose."""
    parameters, depth = [""], 0
    for character in text:
        depth += (character in "<({") - (character in ">)}")
        if character == "," and not depth:
            parameters.append("")
        else:
            parameters[-1] += character
    return [] if text.strip() in ("", "void") else parameters


def _passing(parameter: str) -> str:
    if "&" not in parameter:
        return "{}"
    return "const {}&" if re.search(r"\bconst\b", parameter) else "{}&"


def _candidates(function: str, code: str) -> Iterator[tuple[str, list[str]]]:
    """For each global host function of that name that other files can call: its return type and its parameters."""
    for match in re.finditer(rf"(?<![\w:.]){function}\s*\(([^();]*)\)\s*(?:->([^;{{}}]*))?[{{;]", code):
        before = code[: match.start()]
        head = re.split(r"[;{}]|#[^\n]*", before)[-1]
        is_global = before.count("{") == before.count("}")
        is_helper = re.search(r"__global__|__device__|\b(template|static)\b", head)
        if is_global and re.search(r"[\w>]\s*$", head) and not is_helper:
            yield match[2] or head, _parameters(match[1])


def _form(signature: Signature, codes: list[str]) -> Form:
    usual = Form(signature.is_fillable, ("{}",) * len(signature.native(signature.is_fillable).arguments))
    found = []
    for code in codes:
        for returned, parameters in _candidates(signature.function, code):
            fills = signature.is_fillable and bool(re.search(r"\bvoid\s*$", returned))
            arguments = signature.native(fills).arguments
            pairs = zip(arguments, parameters, strict=False)
            is_helper = any(each.holds_tensors and re.search(_NO_TENSOR, text) for each, text in pairs)
            if len(parameters) == len(arguments) and not is_helper:
                found.append(Form(fills, tuple(map(_passing, parameters))))
    return usual if usual in found or not found else found[0]


def forms(plan: Plan, signatures: list[Signature]) -> list[Form]:
    codes = [re.sub(_NOT_CODE, " ", text, flags=re.DOTALL) for text in _texts(plan)]
    return [_form(signature, codes) for signature in signatures]
