"""What a link on torch's own headers would have settled, checked afterwards.

A light op names only libtorch_python to the linker, which would spend longer on libtorch_cpu than a compile takes.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from collections.abc import Iterable
from typing import Any

from op_builder.accelerator import runtime

_TORCH_SYMBOL = re.compile(
    r"_Z(T[VIS])?N[KRO]*(2at|3c10|5torch|6caffe2|8pybind11|10op_builder)|(_Z\d+)?THP|(aoti_)?torch_"
)


def flags() -> tuple[str, ...]:
    return f"-L{runtime.torch_folder('lib')}", "-Wl,--push-state,--no-as-needed", "-ltorch_python", "-Wl,--pop-state"


def missing_symbol(library: str) -> str | None:
    """One that the op expects of torch, and that torch's libraries do not have."""
    from elftools.elf.elffile import ELFFile

    torch = ctypes.CDLL(runtime.torch_folder("lib/libtorch_python.so"))
    with open(library, "rb") as file:
        table: Any = ELFFile(file).get_section_by_name(".dynsym")
        for symbol in table.iter_symbols():
            is_needed = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] != "STB_WEAK"
            if is_needed and _TORCH_SYMBOL.match(symbol.name) and not hasattr(torch, symbol.name):
                return str(symbol.name)
    return None


def built_on_torch(linked: Iterable[str]) -> str | None:
    """A library or object among these that was compiled with torch's own headers."""
    for path in linked:
        if os.path.getsize(path):
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if any(content.find(mark) >= 0 for mark in (b"_ZN3c10", b"2at6Tensor", b"2at10TensorBase", b"!<thin>")):
                    return path
    return None
