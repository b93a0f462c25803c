"""The flags that torch would compile with, read from its source. Asking it takes longer than a whole light build."""

from __future__ import annotations

import re
from typing import NamedTuple

from op_builder import files
from op_builder.accelerator import runtime

_STANDARD = re.compile(r"cflags = common_cflags \+ \['-fPIC', '(-std=c\+\+\d+)'\] \+ extra_cflags")
_FOR_NVCC = re.compile(r"^COMMON_NVCC_FLAGS = \[([^\]]*)\]", re.MULTILINE)


class Flags(NamedTuple):
    host: tuple[str, ...]
    device: tuple[str, ...]


def of_torch() -> Flags | None:
    try:
        source = files.read(runtime.torch_folder("utils/cpp_extension.py")).decode()
    except OSError:
        return None
    standard, for_nvcc = _STANDARD.search(source), _FOR_NVCC.search(source)
    if not standard or not for_nvcc:
        return None
    host = "-DTORCH_API_INCLUDE_EXTENSION_H", standard[1]
    return Flags(host, (*re.findall(r"'([^']*)'", for_nvcc[1]), *host))
