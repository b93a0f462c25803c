"""The `kernels` that a device op's `launch` is given."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

import torch

from op_builder.accelerator import backend
from op_builder.errors import Unavailable
from op_builder.live import internals, native
from op_builder.live.device import arguments, driver
from op_builder.live.device.driver import DeviceAttribute
from op_builder.live.device.launch import Launcher
from op_builder.live.device.variables import Setter
from op_builder.store.archive import Code

Launches = Mapping[str, Callable[..., None]]
# Statuses of an image that is for another GPU, or from a newer CUDA than the driver's.
_NOT_FOR_THIS_DRIVER = (200, 209, 218, 221, 222)


def _value(text: str) -> object:
    """As C++ reads it."""
    if text in ("true", "false"):
        return text == "true"
    for number in (partial(int, base=8 if re.fullmatch(r"-?0\d+", text) else 0), float):
        with suppress(ValueError):
            return number(text)
    return text


class Kernels:
    """Has a function that launches each of `device_kernels()` on one GPU, `set`, and the value of each macro."""

    def __init__(self, launches: Launches, defines: Iterable[str]) -> None:
        for name, has_value, text in (each.partition("=") for each in defines):
            setattr(self, name, _value(text) if has_value else 1)
        for name, launch in launches.items():
            setattr(self, name, launch)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"kernels has no kernel or macro {name!r}, only {', '.join(vars(self))}.")


def _image(name: str, by_target: Mapping[str, Code], device: driver.Device) -> tuple[Code, bytes]:
    runs_on = backend("cuda").runs_on
    # Of equally good ones, the newest, and one with the features of just this GPU before a plain one.
    best = max(reversed(backend("cuda").sorted(by_target)), key=lambda target: runs_on(target, device.target))
    if not runs_on(best, device.target):
        raise Unavailable(
            f"{name!r} has code for {' '.join(by_target)}, and cuda:{device.index} is {device.target}. Add that to "
            "its targets (OP_BUILDER_TARGETS)."
        )
    code = by_target[best]
    return code, code.cubin if runs_on(best.removesuffix("+PTX"), device.target) else code.ptx


def _quickest(launcher: Launcher) -> Callable[..., None]:
    parameters = []
    for each in launcher.parameters:
        letter = "P" if each.is_pointer else arguments.LETTERS.get(each.dtype or "", "\0") if each.lanes == 1 else "\0"
        dtype = getattr(torch, each.dtype, False) if each.dtype else None
        parameters.append((letter, each.size, each.alignment, dtype, each))
    addresses = [internals.address_of(driver.library(), name) for name in ("cuLaunchKernelEx", driver.RESIDENT_BLOCKS)]
    limits = launcher.device.limits
    cooperating = limits[DeviceAttribute.PROCESSORS] if limits[DeviceAttribute.COOPERATIVE] else 0
    gpu = cooperating, limits[DeviceAttribute.MAJOR] >= 9, launcher.device.index, launcher.stream
    return native.quick(
        "launch", launcher, *addresses, launcher.function.value, *gpu, arguments.packed, tuple(parameters)
    )


def _load(name: str, by_target: Mapping[str, Code], index: int, stream: Callable[[int], int]) -> Launches:
    device = driver.device(index)
    code, image = _image(name, by_target, device)
    try:
        module, functions = device.load(image, [kernel.symbol for kernel in code.kernels.values()])
    except driver.DriverError as error:
        if error.status not in _NOT_FOR_THIS_DRIVER:
            raise RuntimeError(f"{name!r} was not loaded on cuda:{index}: {error}.") from None
        major, minor = driver.version()
        raise Unavailable(
            f"this driver, which runs CUDA {major}.{minor} at most, does not take the code of {name!r} for "
            f"{device.target}: {error}. Upgrade the driver, or build for {device.target} with an NVRTC as old as it."
        ) from None
    launches: dict[str, Callable[..., None]] = {}
    for (key, kernel), function in zip(code.kernels.items(), functions, strict=True):
        launches[key] = _quickest(Launcher(f"kernels.{key} of {name!r}", kernel, function, device, stream))
    launches.setdefault("set", Setter(name, code.variables, module, device, stream))
    return launches


class Module:
    """A device op's binary in this process. The driver is given it at its first call on each GPU."""

    def __init__(self, name: str, by_target: Mapping[str, Code]) -> None:
        self._name, self._by_target = name, by_target
        self._loaded: dict[int, Launches] = {}

    def on(self, index: int, stream: Callable[[int], int]) -> Launches:
        """`stream` gives the current stream of a device's index."""
        if index not in self._loaded:
            # Of two threads at once, both get the same, as a kernel may keep state in a __device__ variable.
            self._loaded.setdefault(index, _load(self._name, self._by_target, index, stream))
        return self._loaded[index]
