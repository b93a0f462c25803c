"""Calling a kernel op's binary. It links no torch library, and is handed torch's C functions when it is opened.

docs/formats.md lists what a binary exports. Wheels hold both versions of that protocol.
"""

from __future__ import annotations

import ctypes
import struct
from functools import cached_property
from typing import Any

import torch

from op_builder.accelerator import runtime
from op_builder.binding.schema import Argument, Signature
from op_builder.errors import OpBuilderError, Unavailable
from op_builder.live import direct, internals
from op_builder.live.direct import Kernel
from op_builder.live.results import Function, tensors_in, with_dtypes
from op_builder.loader import process
from op_builder.loader.process import Library
from op_builder.store import cache

_ABI_2_10 = ctypes.c_uint64(2 << 56 | 10 << 48)
# torch keeps these pointers.
_FILE, _NAMESPACE = b"op_builder", b"op_builder_binaries"
_SCALAR_KINDS = (bool, int, float, complex)


def _encoded(value: Any, wrappers: str) -> Any:
    """A scalar crosses the stable ABI as its kind and the bits of its parts."""
    if value is None:
        return None
    if wrappers := wrappers.rstrip("?"):
        return [_encoded(item, wrappers[:-1]) for item in value]
    kind = next(index for index, each in enumerate(_SCALAR_KINDS) if isinstance(value, each))
    return (
        [kind, int(value), 0] if kind < 2 else [kind, *struct.unpack("2q", struct.pack("2d", value.real, value.imag))]
    )


def _decoded(value: Any, wrappers: str) -> Any:
    if value is None:
        return None
    if wrappers := wrappers.rstrip("?"):
        return [_decoded(item, wrappers[:-1]) for item in value]
    kind, *bits = value
    real, imag = struct.unpack("2d", struct.pack("2q", *bits))
    return (bool(bits[0]), bits[0], real, complex(real, imag))[kind]


def _returned(value: Any, result: Argument) -> Any:
    if result.base == "Scalar":
        return _decoded(value, result.wrappers)
    return with_dtypes(value, result)


class _Boxed:
    """The plain path: a function under a private name in the dispatcher, defined at its first use and never removed."""

    def __init__(self, library: Library, native: Signature, schema: str) -> None:
        self._library, self._native, self._schema = library, native, schema
        everything = (*native.arguments, *native.results)
        self._converts = any(each.base in ("Scalar", "ScalarType") for each in everything)

    @cached_property
    def _op(self) -> Any:
        name, shim = f"{self._native.name}_{self._library.entry.manifest.digest[:16]}", internals.libraries()
        definition, kernel = ctypes.c_void_p(), ctypes.c_void_p()
        with process.lock:
            if not internals.is_defined(f"{_NAMESPACE.decode()}::{name}", "") and (
                shim.aoti_torch_library_init_fragment(_NAMESPACE, _FILE, 0, ctypes.byref(definition))
                or shim.aoti_torch_library_def(definition, f"{name}({self._schema.partition('(')[2]}".encode())
                or shim.aoti_torch_library_init_impl(
                    _NAMESPACE, b"CompositeExplicitAutograd", _FILE, 0, ctypes.byref(kernel)
                )
                or shim.torch_library_impl(
                    kernel, name.encode(), self._library.handle[f"op_builder_kernel_{self._native.name}"], _ABI_2_10
                )
            ):
                raise OpBuilderError(f"torch refused the kernel of {self._native.name}.")
        return getattr(getattr(torch.ops, _NAMESPACE.decode()), name).default

    def __call__(self, *values: Any) -> Any:
        if not self._converts:
            return self._op(*values)
        native = self._native
        pairs = zip(values, native.arguments, strict=True)
        found = self._op(*(_encoded(value, each.wrappers) if each.base == "Scalar" else value for value, each in pairs))
        if len(native.results) > 1:
            return tuple(map(_returned, found, native.results))
        return _returned(found, native.results[0]) if native.results else None


def _marking_writes(signature: Signature, into: Kernel) -> Kernel:
    written = [index for index, each in enumerate(signature.arguments) if each.mutated]

    def kernel(*values: Any) -> Any:
        torch.autograd.graph.increment_version(tensors_in(values[index] for index in written))
        return into(*values)

    return kernel


class Binary:
    def __init__(self, library: Library) -> None:
        self.library, self.manifest = library, library.entry.manifest
        handle, shim = library.handle, ctypes.c_void_p(internals.libraries()._handle)
        self._is_first_version = not hasattr(handle, "op_builder_attach_2")
        # Not from a wheel or a bundle.
        self.is_local = library.entry.folder.startswith(cache.path("ops"))
        self._bump = internals.bump_version()
        find, bump = ctypes.pythonapi.dlsym, ctypes.c_void_p(self._bump)
        if self._is_first_version:
            missing = self._attach("op_builder_attach_1", find, shim, None, bump)
        else:
            missing = self._attach("op_builder_attach_2", find, shim, bump)
        if missing:
            raise Unavailable(f"torch {runtime.torch_version()} lacks {missing}, which kernel ops need.")
        # The address of its gate, if it can be called directly.
        self.gate: int | None = None
        known = None if self._is_first_version else internals.direct_words()
        python = ctypes.c_void_p(ctypes.pythonapi._handle)
        if known and not self._attach("op_builder_attach_python_2", find, python, shim, known[0]):
            self.gate = internals.address_of(handle, "op_builder_gate_2")

    def _attach(self, symbol: str, *arguments: object) -> str:
        """The name of what it could not find. Doing this again writes the same values, so it disturbs no call."""
        connect = self.library.handle[symbol]
        connect.restype = ctypes.c_char_p
        return str((connect(*arguments) or b"").decode())

    def function(self, signature: Signature) -> Function:
        handle, name = self.library.handle, signature.function
        if self._is_first_version:
            schema = signature.native(signature.is_fillable).schema()
        else:
            schema = (ctypes.c_char_p.in_dll(handle, f"op_builder_schema_{name}").value or b"").decode()
        fills = signature.is_fillable and schema.endswith("-> ()")
        into: Kernel = _Boxed(self.library, signature.native(fills), schema)
        if not self._bump:
            return Function(_marking_writes(signature, into), fills, None)
        if not self.gate or not signature.can_be_direct:
            return Function(into, fills, None)
        into = direct.function(internals.address_of(handle, f"op_builder_direct_{name}"), [id(into)], into)
        return Function(into, fills, internals.address_of(handle, "op_builder_fill_2") if fills else None)
