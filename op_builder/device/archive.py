"""A device op's binary: a zip file with machine code for each target, and what its kernels take.

docs/formats.md describes it. Wheels and bundles hold it, so a field is never removed or redefined.
"""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

from op_builder import files
from op_builder.files import Damaged
from op_builder.record import Record

FORMAT = 1
INDEX = "kernels.json"
_PARAMETER = {"is_pointer": bool, "dtype": (str, None), "lanes": int, "size": int, "alignment": int}
_SHAPE = {"targets": {str: {str: {"symbol": str, "parameters": [_PARAMETER]}}}}


class Parameter(Record):
    """But for `size`, the fields of a pointer describe what it points to."""

    is_pointer: bool
    # torch's name for its elements. None for `void` and for a struct.
    dtype: str | None
    # How many elements it has, such as 4 for `float4`.
    lanes: int
    size: int
    alignment: int


class Kernel(Record):
    symbol: str
    parameters: tuple[Parameter, ...]


class Code(Record):
    """For one target."""

    cubin: bytes
    # Empty unless the target ends in +PTX.
    ptx: bytes
    # By their names in Python.
    kernels: Mapping[str, Kernel]


def _stem(target: str) -> str:
    return target.removesuffix("+PTX")


def encode(by_target: Mapping[str, Code]) -> bytes:
    """The same code always gives the same bytes."""
    targets = {
        target: {
            name: {"symbol": kernel.symbol, "parameters": [each._asdict() for each in kernel.parameters]}
            for name, kernel in code.kernels.items()
        }
        for target, code in by_target.items()
    }
    members = {INDEX: json.dumps({"format": FORMAT, "targets": targets}, sort_keys=True).encode()}
    for target, code in by_target.items():
        members[f"{_stem(target)}.cubin"] = code.cubin
        if code.ptx:
            members[f"{_stem(target)}.ptx"] = code.ptx
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return packed.getvalue()


def _code(archive: zipfile.ZipFile, target: str, listed: Mapping[str, Any]) -> Code:
    kernels = {}
    for name, kernel in listed.items():
        parameters = (Parameter(*(each[field] for field in _PARAMETER)) for each in kernel["parameters"])
        kernels[name] = Kernel(kernel["symbol"], tuple(parameters))
    ptx = archive.read(f"{_stem(target)}.ptx") if target.endswith("+PTX") else b""
    return Code(archive.read(f"{_stem(target)}.cubin"), ptx, kernels)


def decode(content: bytes) -> dict[str, Code]:
    """By target. Raises `Damaged`."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            index = files.parse_json(archive.read(INDEX), {"format": int})
            if index["format"] != FORMAT:
                raise Damaged(
                    f"it has format {index['format']}, and this op-builder reads {FORMAT}; upgrade op-builder"
                )
            files.check_shape(index, _SHAPE)
            return {target: _code(archive, target, listed) for target, listed in index["targets"].items()}
    except (zipfile.BadZipFile, KeyError) as error:
        raise Damaged(f"it is not whole: {error}") from None
