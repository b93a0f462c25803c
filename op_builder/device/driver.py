"""The few functions of the CUDA driver that a launch needs.

They are called through ctypes: `cuda.bindings` takes as long to import as a kernel to compile, and may be missing.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any

from op_builder.errors import Unavailable

Handle = ctypes.c_void_p
_RELAXED_CAPTURE = 2


class DeviceAttribute(IntEnum):
    MOST_THREADS = 1
    BLOCK_X, BLOCK_Y, BLOCK_Z = 2, 3, 4
    GRID_X, GRID_Y, GRID_Z = 5, 6, 7
    MAJOR, MINOR = 75, 76
    MOST_SHARED = 97


class FunctionAttribute(IntEnum):
    MOST_THREADS = 0
    STATIC_SHARED = 1
    REGISTERS = 4
    DYNAMIC_SHARED = 8
    LARGE_CLUSTERS = 14


class DriverError(RuntimeError):
    def __init__(self, status: int) -> None:
        name, text = ctypes.c_char_p(), ctypes.c_char_p()
        library().cuGetErrorName(status, ctypes.byref(name))
        library().cuGetErrorString(status, ctypes.byref(text))
        super().__init__(
            f"{(text.value or b'unknown error').decode()} ({name.value.decode() if name.value else status})"
        )
        self.status = status


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Unavailable(
            f"NVIDIA's driver does not load: {error}. Install it, or expose it to this container."
        ) from None


def call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        raise DriverError(status)


def _ask(kind: Any, function: str, *arguments: object) -> Any:
    """For a function that writes its answer through its first argument."""
    answer = kind()
    call(function, ctypes.byref(answer), *arguments)
    return answer


def version() -> str:
    """The newest CUDA that it runs."""
    number = _ask(ctypes.c_int, "cuDriverGetVersion").value
    return f"{number // 1000}.{number % 1000 // 10}"


class Device:
    """A GPU, with the context that torch uses on it."""

    def __init__(self, index: int) -> None:
        call("cuInit", 0)
        self.index, self._handle = index, _ask(ctypes.c_int, "cuDeviceGet", index)
        self._context = _ask(Handle, "cuDevicePrimaryCtxRetain", self._handle)
        self.limits: dict[DeviceAttribute, int] = {
            each: _ask(ctypes.c_int, "cuDeviceGetAttribute", each, self._handle).value for each in DeviceAttribute
        }
        self.target = f"{self.limits[DeviceAttribute.MAJOR]}.{self.limits[DeviceAttribute.MINOR]}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """A thread that has no context keeps this one, as it would after any call of CUDA's runtime."""
        before = _ask(Handle, "cuCtxGetCurrent")
        call("cuCtxSetCurrent", self._context)
        try:
            yield
        finally:
            if before:
                call("cuCtxSetCurrent", before)

    def functions(self, image: bytes, symbols: list[str]) -> list[Handle]:
        """Load a cubin or PTX. It is never unloaded: a stream or a graph may still run it."""
        # A kernel's first call may come while a graph is being captured, when loading would count as unsafe.
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            with self.current():
                module = _ask(Handle, "cuModuleLoadData", image)
                return [_ask(Handle, "cuModuleGetFunction", module, symbol.encode()) for symbol in symbols]
        finally:
            call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


@cache
def device(index: int) -> Device:
    return Device(index)


def attribute(function: Handle, which: FunctionAttribute) -> int:
    return int(_ask(ctypes.c_int, "cuFuncGetAttribute", which, function).value)
