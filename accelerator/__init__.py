"""This machine and its toolchains: one module a backend. Nothing here creates a device context."""

from __future__ import annotations

import importlib

from op_builder import options
from op_builder.accelerator.base import Accelerator
from op_builder.errors import OpBuilderError

# In the order of detection. Each module holds an `ACCELERATOR`, and is imported only when it is asked for.
BACKENDS = ("cuda", "rocm", "xpu", "cpu")


def backend(name: str) -> Accelerator:
    if name not in BACKENDS:
        raise OpBuilderError(f"the accelerator is {name!r}; expected one of {', '.join(BACKENDS)}.")
    found: Accelerator = importlib.import_module(f"{__name__}.{name}").ACCELERATOR
    return found


def get_accelerator() -> Accelerator:
    """The backend that torch was built for, if it has a visible device, else the CPU.

    >>> op_builder.get_accelerator().name
    'cuda'
    """
    if options.accelerator:
        return backend(options.accelerator)
    return next(found for found in map(backend, BACKENDS) if found.is_available())


def set_accelerator(name: str | None) -> None:
    """Use `cpu`, `cuda`, `rocm` or `xpu` whatever is detected. `None` goes back to detection.

    >>> op_builder.set_accelerator("rocm")   # CUDAOpBuilder now builds for ROCm
    """
    with options.override(accelerator=name):
        get_accelerator()
    options.accelerator = name
