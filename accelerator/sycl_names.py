"""Giving a library's SYCL kernels names of their own.

The SYCL runtime finds a kernel by its name, across all libraries in the process, and the first one wins. An edited op
or another variant has the same names, so it would run the earlier code. No compiler flag changes them, but they are
plain strings in both the host code and the device images, and can be overwritten with others of the same length.
"""

from __future__ import annotations

import re
import struct

from op_builder import files
from op_builder.errors import CompileError

# A kernel is named by the mangled name of its type.
_NAME = re.compile(rb"_ZTS\w+")
_DYNAMIC_SYMBOLS = 11
# The host compiler may turn a string's last bytes into instructions, but it reads the first 16 from the string itself.
_MARK = slice(len("_ZTS"), 16)


def _dynamic_strings(library: bytes) -> bytes:
    """Where the names of real types are, which the dynamic linker must still find."""
    start, size, count = struct.unpack_from("<Q10xHH", library, 40)
    sections = [struct.unpack_from("<4xI16xQQI", library, start + size * index) for index in range(count)]
    _, offset, length, _ = next(sections[link] for kind, _, _, link in sections if kind == _DYNAMIC_SYMBOLS)
    return library[offset : offset + length]


def made_unique(library: bytes) -> bytes:
    linked, salt = set(_NAME.findall(_dynamic_strings(library))), files.sha256(library).encode()

    def renamed(match: re.Match[bytes]) -> bytes:
        name = match[0]
        if name in linked:
            return name
        if len(name) >= _MARK.stop:
            return name[: _MARK.start] + files.sha256(salt + name).encode()[_MARK] + name[_MARK.stop :]
        if library.count(name + b"\0") > 1:  # a mere type has its name in the symbol table alone
            raise CompileError(
                f"the SYCL kernel name {name.decode()} is too short to be told from that of an earlier version. Give "
                "its class a name of 10 or more letters, or leave the kernel unnamed."
            )
        return name

    return _NAME.sub(renamed, library)
