"""Calling a kernel op's binary. It links no torch library, and is handed torch's C functions when it is opened.

docs/formats.md lists what a binary exports. Wheels hold both versions of that protocol.
"""

from __future__ import annotations

import ctypes
from functools import cache, partial
from typing import Any

import torch

from op_builder.accelerator import runtime
from op_builder.binding.schema import Signature
from op_builder.errors import Unavailable
from op_builder.live import direct, internals
from op_builder.live.direct import Kernel
from op_builder.live.results import Function, tensors_in
from op_builder.loader.process import Library
from op_builder.store.cache import path as cache_path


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
        self.is_local = library.entry.folder.startswith(cache_path("ops"))
        self._bump = internals.bump_version()
        find, bump = ctypes.pythonapi.dlsym, ctypes.c_void_p(self._bump)
        if self._is_first_version:
            missing = self._attach("op_builder_attach_1", find, shim, None, bump)
        else:
            missing = self._attach("op_builder_attach_2", find, shim, bump)
        if missing:
            raise Unavailable(f"torch {runtime.torch_version()} lacks {missing}, which kernel ops need.")
        # The addresses of its gate and its router, if it can be called directly.
        self.gate: int | None = None
        self.route: int | None = None
        known = None if self._is_first_version else internals.direct_words()
        python = ctypes.c_void_p(ctypes.pythonapi._handle)
        if known and not self._attach("op_builder_attach_python_2", find, python, shim, known[0]):
            self.gate, self.route = (internals.address_of(handle, f"op_builder_{n}_2") for n in ("gate", "route"))
            # The library points into this for good. Threads that probe at once each have a copy of their own.
            vars(handle).setdefault("_kept", {})[id(known)] = known

    def _attach(self, symbol: str, *arguments: object) -> str:
        """The name of what it could not find. Doing this again writes the same values, so it disturbs no call."""
        connect = self.library.handle[symbol]
        connect.restype = ctypes.c_char_p
        return str((connect(*arguments) or b"").decode())

    def _boxed(self, signature: Signature, fills: bool, schema: str) -> Kernel:
        from op_builder.live.boxed import Boxed  # a hit whose calls are direct does without it

        return Boxed(self.library, signature.native(fills), schema)

    def function(self, signature: Signature) -> Function:
        handle, name = self.library.handle, signature.function
        if self._is_first_version:
            schema = signature.native(signature.is_fillable).schema()
        else:
            schema = (ctypes.c_char_p.in_dll(handle, f"op_builder_schema_{name}").value or b"").decode()
        fills = signature.is_fillable and schema.endswith("-> ()")
        boxed = cache(partial(self._boxed, signature, fills, schema))

        def into(*values: Any) -> Any:
            return boxed()(*values)

        if not self._bump:
            return Function(_marking_writes(signature, into), fills, None)
        if not self.gate or not signature.can_be_direct:
            return Function(into, fills, None)
        quick = direct.function(internals.address_of(handle, f"op_builder_direct_{name}"), [id(into)], into)
        return Function(quick, fills, internals.address_of(handle, "op_builder_fill_2") if fills else None)
