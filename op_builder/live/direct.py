"""Making Python functions of a binary's entry points. detail/gate.h and detail/fill.h read what is packed here."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from op_builder.binding.schema import BASES, Argument, Signature
from op_builder.live import internals

Kernel = Callable[..., Any]
MOST_ARGUMENTS = 64


@cache
def _new_function() -> Any:
    make = ctypes.pythonapi["PyCFunction_NewEx"]
    make.restype, make.argtypes = ctypes.py_object, (ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return make


def function(method: int, words: Sequence[int], *kept: object) -> Kernel:
    """`method` is the address of a PyMethodDef. `words` are its state, and `kept` is all that they point to."""
    made: Kernel = _new_function()(method, (array("Q", words).tobytes(), *kept), None)
    return made


def _kind(argument: Argument) -> array[int]:
    letter = "c" if argument.on_host else BASES[argument.base].letter
    return array("B", f"{argument.wrappers[::-1]}{letter}\0".encode())


def _address(buffer: array[int]) -> int:
    return buffer.buffer_info()[0]


def gate(
    method: int,
    signature: Signature,
    known: internals.Registrations,
    targets: Mapping[str, tuple[Kernel, Kernel | None]],
    without_tensors: str | None,
    dispatch: Kernel,
) -> Kernel:
    """`targets` has, for each device type, what runs a call, and what runs one that needs a gradient."""
    kinds, parameters = list(map(_kind, signature.arguments)), array("Q")
    for argument, kind in zip(signature.arguments, kinds, strict=True):
        parameters.extend([id(argument.name), id(argument.default) if argument.has_default else 0, _address(kind)])
    routes, starts = array("Q"), {}
    for device, (run, differentiate) in targets.items():
        keys, starts[device] = internals.watched_keys(device), len(routes) * routes.itemsize
        routes.extend([*internals.plain_keys(device), id(run), id(differentiate) if differentiate else 0])
        routes.extend([*keys, *(known.kernels.get(key, 0) for key in keys)])
    default = _address(routes) + starts[without_tensors] if without_tensors in starts else 0
    counts = len(signature.arguments), signature.positional, len(targets)
    words = id(dispatch), known.entry, *counts, _address(parameters), _address(routes), default
    return function(method, words, dispatch, signature, kinds, parameters, routes, targets)
