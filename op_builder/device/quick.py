"""The quick form of `Launcher.launch`: a function that is written for one kernel's parameters.

It takes the usual arguments, and leaves all others, and every error, to the launcher.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from types import CodeType
from typing import Any

import torch

from op_builder.device import arguments, driver
from op_builder.device.archive import Parameter
from op_builder.device.launch import CONFIG, PARAMETERS_START, Launcher

# A thread takes a buffer out of `spare` while it launches, so no other can write to it.
_TEXT = """
def launch({parameters} *further, grid, block, shared=0, cluster=None):
    try:
        is_usual = not further and cluster is None and type(shared) is int and shared <= launcher.shared_allowed
        if is_usual and {conditions}:
            if type(grid) is int:
                grid_x, grid_y, grid_z = grid, 1, 1
            else:
                grid_x, grid_y, grid_z = shape(grid)
            if type(block) is int:
                block_x, block_y, block_z = block, 1, 1
            else:
                block_x, block_y, block_z = shape(block)
            if grid_x and grid_y and grid_z:
                buffer, config, addresses = taken = spare.pop() if spare else new_buffer()
                pack(buffer, 0, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream(index), {packed})
                has_failed = launch_kernel(config, function, addresses, None)
                spare.append(taken)
                if not has_failed:
                    return
    except unusual:
        pass
    values = [value for value in ({names} *further,) if value is not missing]
    launcher.launch(values, grid, block, shared, cluster)
"""
_UNUSUAL = AttributeError, ValueError, OverflowError, IndexError, struct.error


def _shape(sizes: Any) -> tuple[int, ...]:
    """Raises ValueError unless it is plain."""
    if type(sizes) is not tuple or not 1 <= len(sizes) <= 3:
        raise ValueError
    x, y, z = shape = (*sizes, 1, 1)[:3]
    if type(x) is not int or type(y) is not int or type(z) is not int:
        raise ValueError
    return shape


def _is_simple(parameter: Parameter) -> bool:
    return not parameter.is_pointer and parameter.lanes == 1 and parameter.dtype in arguments.LETTERS


def _handling(number: int, parameter: Parameter) -> tuple[str, str, str]:
    """(a condition, the expression to pack, its letter in `struct`)"""
    value, dtype = f"value{number}", parameter.dtype or ""
    if parameter.is_pointer:
        tests = [f"{value}.get_device() == index"]
        if dtype:
            tests.append(f"{value}.dtype is dtype{number}")
        if not dtype or parameter.lanes > 1:
            tests.append(f"not {value}.data_ptr() % {parameter.alignment}")
        return f"({value} is None or {' and '.join(tests)})", f"0 if {value} is None else {value}.data_ptr()", "Q"
    if not _is_simple(parameter):
        return "True", f"packed(launcher.parameters[{number}], {value}, index)", f"{parameter.size}s"
    if "float" in dtype:
        return f"(type({value}) is float or type({value}) is int)", value, arguments.LETTERS[dtype]
    return f"type({value}) is {'bool' if dtype == 'bool' else 'int'}", value, arguments.LETTERS[dtype]


@cache
def _compiled(parameters: tuple[Parameter, ...]) -> tuple[CodeType, struct.Struct]:
    handled = [_handling(number, each) for number, each in enumerate(parameters)]
    text = _TEXT.format(
        parameters="".join(f"value{number}=missing, " for number in range(len(parameters))),
        names="".join(f"value{number}, " for number in range(len(parameters))),
        conditions=" and ".join(condition for condition, _, _ in handled) or "True",
        packed=", ".join(expression for _, expression, _ in handled),
    )
    layout = f"{CONFIG}{PARAMETERS_START - struct.calcsize(CONFIG)}x{''.join(letter for _, _, letter in handled)}"
    return compile(text, "<a launch by op-builder>", "exec"), struct.Struct(layout)


def _new_buffer(launcher: Launcher) -> tuple[object, object, object]:
    """With its arguments for the driver, in the form that ctypes need not convert."""
    buffer, addresses = launcher.new_buffer()
    return buffer, ctypes.byref(buffer), ctypes.byref(addresses)


def function_of(launcher: Launcher) -> Callable[..., None]:
    code, layout = _compiled(launcher.parameters)
    names: dict[str, Any] = {
        "launcher": launcher,
        "index": launcher.device.index,
        "function": ctypes.c_void_p.from_param(launcher.function.value),
        "new_buffer": partial(_new_buffer, launcher),
        "stream": launcher.stream,
        "launch_kernel": driver.library().cuLaunchKernelEx,
        "missing": object(),
        **{f"dtype{at}": getattr(torch, each.dtype or "", None) for at, each in enumerate(launcher.parameters)},
        "pack": layout.pack_into,
        "packed": arguments.packed,
        "shape": _shape,
        "spare": [],
        "unusual": (*_UNUSUAL, arguments.Misfit),
    }
    exec(code, names)
    launch: Callable[..., None] = names["launch"]
    launch.__qualname__ = launcher.title
    return launch
