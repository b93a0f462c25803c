"""Opening a library so that it binds to the ops that it depends on, and to no others.

With RTLD_GLOBAL, the first library to export a name would keep it for the whole process. But the libraries that one
`dlopen` brings in see each other. So we open an empty library, made in memory, that needs just the right ones.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
from collections.abc import Sequence

from op_builder import files

_HEADER, _SEGMENT, _ENTRY = struct.Struct("=16sHHIQQQIHHHHHH"), struct.Struct("=IIQQQQQQ"), struct.Struct("=qQ")
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 1, 2, 0x6474E551, 6
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 1, 4, 5, 6, 10, 11
_SYMBOL_SIZE = 24
_MFD_CLOEXEC = 1
_serials = itertools.count()


def _empty_library(needed: Sequence[str]) -> bytes:
    """An ELF file for this machine with no code and no symbols."""
    with open("/proc/self/exe", "rb") as python:
        ident, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(python.read(_HEADER.size))
    strings, entries = b"\0", []
    for path in needed:
        entries.append((_DT_NEEDED, len(strings)))
        strings += os.fsencode(path) + b"\0"
    symbols, hashes = bytes(_SYMBOL_SIZE), struct.pack("=4I", 1, 1, 0, 0)
    symbols_at = _HEADER.size + 3 * _SEGMENT.size
    dynamic_at = symbols_at + len(symbols) + len(hashes)
    strings_at = dynamic_at + (len(entries) + 6) * _ENTRY.size
    entries += [(_DT_SYMTAB, symbols_at), (_DT_SYMENT, _SYMBOL_SIZE), (_DT_HASH, symbols_at + len(symbols))]
    entries += [(_DT_STRTAB, strings_at), (_DT_STRSZ, len(strings)), (0, 0)]
    dynamic, size = b"".join(_ENTRY.pack(*entry) for entry in entries), strings_at + len(strings)
    parts = [
        _HEADER.pack(ident, 3, machine, version, 0, _HEADER.size, 0, flags, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0),
        _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, size, size, os.sysconf("SC_PAGESIZE")),
        _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, dynamic_at, dynamic_at, dynamic_at, len(dynamic), len(dynamic), 8),
        _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
    ]
    return b"".join([*parts, symbols, hashes, dynamic, strings])


def _in_memory(content: bytes) -> tuple[int, str]:
    """(descriptor, path). `dlopen` knows a library by its path, and descriptors recur, so each is spelled anew."""
    # A Python that was built for an old glibc, as conda's and uv's are, may lack `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"op-builder", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    padding = f"{next(_serials):b}".replace("0", "/").replace("1", "./")
    return descriptor, f"/proc/self/fd/{padding}{descriptor}"


def open_after(dependencies: Sequence[str], path: str, as_copy: bool) -> str:
    """Load a library beside others that are loaded, and return the path that `dlopen` now knows it by.

    It must be loaded `as_copy` if the same bytes are open already, for another op or with other dependencies.
    """
    descriptors = []
    try:
        if as_copy:
            descriptor, path = _in_memory(files.read(path))
            descriptors.append(descriptor)
        descriptor, scope = _in_memory(_empty_library([*dependencies, path]))
        descriptors.append(descriptor)
        ctypes.CDLL(scope, os.RTLD_NOW)
        return path
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
