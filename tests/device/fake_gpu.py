"""A GPU for a machine that has none. Its memory is the CPU's, so CPU tensors stand for CUDA ones.

NVRTC is the real one. To run a kernel, the host's compiler builds the same sources, and its threads take turns.
"""

import contextlib
import ctypes
import subprocess
from pathlib import Path
from typing import NamedTuple

from op_builder.accelerator import backend, nvrtc
from op_builder.build.rtc import engine
from op_builder.build.rtc.program import PRELUDE
from op_builder.live import internals
from op_builder.live.device import driver
from op_builder.live.loader import process

_HOST_PRELUDE = """#include <op_builder/float8.h>
#include <op_builder/complex.h>
#define __global__
#define __device__
#define __constant__
using size_t = unsigned long;
#define __launch_bounds__(...)
struct dim3 { unsigned x, y, z; };
struct int3 { int x, y, z; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static __thread dim3 gridDim, blockDim, blockIdx, threadIdx;
template <class Type> Type fake_read(void* at) { Type value; __builtin_memcpy(&value, at, sizeof value); return value; }
struct FakeCall { template <class... Types> FakeCall(void (*kernel)(Types...), Types... values) { kernel(values...); } };
#define FAKE_EACH(at, size) for (at.z = 0; at.z < size.z; ++at.z) for (at.y = 0; at.y < size.y; ++at.y) for (at.x = 0; at.x < size.x; ++at.x)
template <class... Types> void fake_run(void (*kernel)(Types...), const dim3* shape, void** parameters) {
  gridDim = shape[0], blockDim = shape[1];
  FAKE_EACH(blockIdx, gridDim) FAKE_EACH(threadIdx, blockDim) { void** next = parameters; FakeCall{kernel, fake_read<Types>(*next++)...}; }
}
"""
_LOAD = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_VARIABLE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)
_RUN = ctypes.CFUNCTYPE(
    None, ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


class Launch(NamedTuple):
    symbol: str
    grid: tuple
    block: tuple
    shared: int
    cluster: tuple
    stream: int
    cooperative: int
    dependent: int


def build_driver(folder):
    path, include = Path(folder) / "libfake.so", nvrtc.require().headers["runtime"]
    source = Path(__file__).with_name("fake_driver.cpp")
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", f"-I{include}", source, "-o", path], check=True)
    return path


class FakeGpu:
    device = "cpu"

    def __init__(self, library, monkeypatch, folder):
        self.library, self.folder = ctypes.CDLL(str(library)), Path(folder)
        self.launches, self.stream, self.refusal, self.is_running = [], 0, 0, True
        # Each image that was loaded; and for those that were built here, what builds them for the host.
        self.images, self._recipes, self._built = [], {}, {}
        self.on_launch = lambda parameters: None
        self._callbacks = _LOAD(self._load), _RUN(self._run), _VARIABLE(self._variable)
        for name, callback in zip(("fake_load", "fake_run", "fake_variable"), self._callbacks, strict=True):
            ctypes.c_void_p.in_dll(self.library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
        self.set("most_threads", 1024)
        self.set("is_capturing", 0)
        cuda, publish = backend("cuda"), engine._Build.publish
        monkeypatch.setattr(type(cuda), "device_types", ("cpu",))
        monkeypatch.setattr(type(cuda), "devices", lambda _: (f"{self.major}.0",))
        monkeypatch.setattr(
            type(cuda), "hardware", lambda *_: {"device": "fake", "device_capa": [9, 0], "shared_memory": 1}
        )
        monkeypatch.setattr(type(cuda), "is_available", lambda _: True)
        monkeypatch.setattr(driver, "library", lambda: self.library)
        monkeypatch.setattr(driver, "device", driver.Device)
        monkeypatch.setattr(process, "_by_digest", {})
        monkeypatch.setattr(process, "_by_name", {})
        monkeypatch.setattr(
            internals, "cuda", lambda: internals.Cuda(lambda: -1, lambda index: self.stream, contextlib.nullcontext)
        )
        monkeypatch.setattr(engine._Build, "publish", lambda *args: self._note(*args) or publish(*args))
        self.become(9)

    def set(self, name, value):
        ctypes.c_int.in_dll(self.library, f"fake_{name}").value = value

    def become(self, major):
        self.major = major
        self.set("major", major)

    def _note(self, made, built):
        program, (target, first) = made.program, next(iter(made.compiled.items()))
        text = first.text.replace(f"#include <{PRELUDE}>", _HOST_PRELUDE)
        kernels = {first.code.kernels[name].symbol: cpp for name, cpp in made.plan.device_kernels.items()}
        for symbol, name in kernels.items():
            text += f'extern "C" void run_{symbol}(const dim3* at, void** all) {{ fake_run({name}, at, all); }}\n'
        for name, variable in first.code.variables.items():
            text += f'extern "C" size_t address_{variable.symbol}() {{ return size_t(&{name}); }}\n'
        flags = [flag for flag in program.flags(target) if flag.startswith(("-I/", "-Igenerated", "-D"))]
        flags = [flag for flag in flags if not flag.endswith("/nvrtc")]
        for code, _, _ in made.compiled.values():
            self._recipes[code.cubin] = self._recipes[code.ptx] = text, flags, Path(made.log).parent

    def _variable(self, module, symbol):
        function = self._built[module][f"address_{symbol.decode()}"]
        function.restype = ctypes.c_void_p
        return function()

    def last_copy(self):
        """Its source and its stream."""
        return [ctypes.c_void_p.in_dll(self.library, f"fake_copied_{name}").value for name in ("from", "on")]

    def _load(self, address):
        if self.refusal:
            return -self.refusal
        image = ctypes.string_at(address)
        if image.startswith(b"\x7fELF"):
            header = ctypes.string_at(address, 64)
            number = lambda start, end: int.from_bytes(header[start:end], "little")  # noqa: E731
            ends = number(32, 40) + number(54, 56) * number(56, 58), number(40, 48) + number(58, 60) * number(60, 62)
            image = ctypes.string_at(address, max(ends))
        self.images.append(image)
        if self.is_running:
            (text, flags, notes), path = self._recipes[image], self.folder / f"host{len(self._built)}.so"
            command = ["c++", "-std=c++17", "-shared", "-fPIC", "-nostdlib", "-xc++", "-", *flags, "-o", path]
            subprocess.run(command, input=text, text=True, cwd=notes, check=True)
            self._built[len(self.images)] = ctypes.CDLL(str(path))
        return len(self.images)

    def _run(self, module, symbol, shape, stream, parameters):
        name = symbol.decode()
        self.launches.append(
            Launch(name, tuple(shape[:3]), tuple(shape[3:6]), shape[6], tuple(shape[7:10]), stream or 0, *shape[10:12])
        )
        self.on_launch(parameters)
        if self.is_running:
            self._built[module][f"run_{name}"](shape, parameters)
