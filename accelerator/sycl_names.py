"""Giving a library's SYCL kernels names of their own.

The SYCL runtime finds a kernel by its name, across all libraries in the process, and the first one wins. An edited op
or another variant has the same names, so it would run the earlier code. No compiler flag changes them, but they are
plain strings in both the host code and the device images, and can be overwritten with others of the same length.
"""

from __future__ import annotations

import re
import struct

from op_builder import files

# A kernel is named by the mangled name of its type.
_NAME = re.compile(rb"_ZTS\w+")
_DYNAMIC_SYMBOLS = 11
_MARK_LENGTH = 12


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
        mark = files.sha256(salt + name).encode()[: min(_MARK_LENGTH, len(name) - len("_ZTS"))]
        return name[: -len(mark)] + mark

    return _NAME.sub(renamed, library)
