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
RESIDENT_BLOCKS = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
_RELAXED_CAPTURE, _FOR_ALL_CONTEXTS = 2, 1


class DeviceAttribute(IntEnum):
    MOST_THREADS = 1
    BLOCK_X, BLOCK_Y, BLOCK_Z = 2, 3, 4
    GRID_X, GRID_Y, GRID_Z = 5, 6, 7
    PROCESSORS = 16
    MAJOR, MINOR = 75, 76
    COOPERATIVE = 95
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


def version() -> tuple[int, int]:
    """The newest CUDA that it runs."""
    number = _ask(ctypes.c_int, "cuDriverGetVersion").value
    return number // 1000, number % 1000 // 10


@contextmanager
def _despite_capture() -> Iterator[None]:
    """While a graph is being captured, loading and allocating would count as unsafe."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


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

    def load(self, image: bytes, symbols: list[str]) -> tuple[Handle, list[Handle]]:
        """The module of a cubin or PTX, and its functions. It is never unloaded: a graph may still run it."""
        with _despite_capture(), self.current():
            module = _ask(Handle, "cuModuleLoadData", image)
            return module, [_ask(Handle, "cuModuleGetFunction", module, symbol.encode()) for symbol in symbols]


@cache
def device(index: int) -> Device:
    return Device(index)


def attribute(function: Handle, which: FunctionAttribute) -> int:
    return int(_ask(ctypes.c_int, "cuFuncGetAttribute", which, function).value)


def resident_blocks(function: Handle, threads: int, shared: int) -> int:
    """How many of a kernel's blocks one multiprocessor holds at once."""
    return int(_ask(ctypes.c_int, RESIDENT_BLOCKS, function, threads, ctypes.c_size_t(shared)).value)


@cache
def _pinned(content: bytes) -> Handle:
    """A copy that is never freed. A graph reads it at each replay, and nothing tells when the last one was."""
    memory: Handle = _ask(Handle, "cuMemHostAlloc", ctypes.c_size_t(len(content)), _FOR_ALL_CONTEXTS)
    ctypes.memmove(memory, content, len(content))
    return memory


def write(module: Handle, symbol: str, source: bytes | int, size: int, stream: int) -> None:
    """To a module's variable, from bytes or from an address on the GPU."""
    count, queue, is_capturing = ctypes.c_size_t(size), Handle(stream), ctypes.c_int()
    with _despite_capture():
        address = _ask(Handle, "cuModuleGetGlobal_v2", None, module, symbol.encode())
        if isinstance(source, int):
            return call("cuMemcpyDtoDAsync_v2", address, Handle(source), count, queue)
        call("cuStreamIsCapturing", queue, ctypes.byref(is_capturing))
        # The driver has read memory that is not pinned by the time that it returns.
        return call("cuMemcpyHtoDAsync_v2", address, _pinned(source) if is_capturing else source, count, queue)
