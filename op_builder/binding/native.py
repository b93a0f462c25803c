"""Connecting a kernel op's binary to torch. The binary links no torch library; it is handed torch's C functions.

Wheels hold binaries that expect exactly this protocol (`op_builder_attach_1`, `op_builder_kernel_NAME`).
"""

from __future__ import annotations

import ctypes
from functools import cache

from op_builder.accelerator import runtime
from op_builder.errors import OpBuilderError, Unavailable

_ABI_2_10 = ctypes.c_uint64(2 << 56 | 10 << 48)
# The stable ABI can neither ask whether a tensor requires a gradient nor bump its version. These two C++ functions
# can, at no cost. Under a torch without them, `autograd.py` does the same in Python.
AUTOGRAD_SYMBOLS = ("_ZNK3c1010TensorImpl13requires_gradEv", "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE")
_FILE = b"op_builder"  # torch keeps the pointer


@cache
def _torch() -> ctypes.PyDLL:
    """A handle through which the symbols of all of torch's libraries are found."""
    return ctypes.PyDLL(runtime.torch()._C.__file__)


def guards_gradients() -> bool:
    return all(hasattr(_torch(), symbol) for symbol in AUTOGRAD_SYMBOLS)


def attach(library: ctypes.CDLL) -> None:
    hooks = [_torch()[symbol] for symbol in AUTOGRAD_SYMBOLS] if guards_gradients() else [None, None]
    connect = library.op_builder_attach_1
    connect.restype = ctypes.c_char_p
    if missing := connect(ctypes.CDLL(None).dlsym, ctypes.c_void_p(_torch()._handle), *hooks):
        raise Unavailable(f"torch {runtime.torch_version()} lacks {missing.decode()}, which kernel ops need.")


class Registration:
    """A binary's kernel in the dispatcher. It has the `_destroy` of a `torch.library.Library`."""

    def __init__(self, library: ctypes.CDLL, kernel: str, qualified_name: str, key: str) -> None:
        namespace, _, name = qualified_name.partition("::")
        self._handle = ctypes.c_void_p()
        function = library[f"op_builder_kernel_{kernel}"]
        if _torch().aoti_torch_library_init_impl(
            namespace.encode(), key.encode(), _FILE, 0, ctypes.byref(self._handle)
        ) or _torch().torch_library_impl(self._handle, name.encode(), function, _ABI_2_10):
            raise OpBuilderError(f"torch refused the {key} kernel of {qualified_name}.")

    def _destroy(self) -> None:
        _torch().aoti_torch_delete_library_object(self._handle)
