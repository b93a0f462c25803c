"""What a finished binary needs and what loading it will do, read from its ELF sections.

Importing pyelftools takes a quarter as long as the whole build of a small kernel op, so that build does without it.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from typing import IO, Any

from op_builder.accelerator.runtime import numbers

# Each of torch's registration macros leaves a static object, whose mangled name starts with its length.
_REGISTRATION = re.compile(rb"_ZL(\d+)((?:STABLE_)?TORCH_LIBRARY_(FRAGMENT_|IMPL_|)static_init_\w+)")
# In the header: the linker marks a library that has unique symbols as GNU's.
_OS_ABI, _GNU = 7, 3
_WEAK, _UNIQUE = 2, 10


def _sections(stream: IO[bytes]) -> list[Any]:
    from elftools.elf.elffile import ELFFile

    return list(ELFFile(stream).iter_sections())


def system_needs(library: bytes) -> dict[str, str]:
    """The newest versions of symbols that it asks for. A stray string could only make it ask for more."""
    found = {}
    for name, pattern in (("glibc", rb"GLIBC_(2\.\d+)[\0.]"), ("libstdcxx", rb"GLIBCXX_(3\.4\.\d+)\0")):
        if versions := {version.decode() for version in re.findall(pattern, library)}:
            found[name] = max(versions, key=numbers)
    return found


def needed_libraries(library: bytes) -> list[str]:
    dynamic = [each for each in _sections(io.BytesIO(library)) if each["sh_type"] == "SHT_DYNAMIC"]
    return [tag.needed for section in dynamic for tag in section.iter_tags("DT_NEEDED")]


def without_unique_symbols(library: bytes) -> bytes:
    """gcc makes an inline variable unique in the process, so an edited op would get that of its earlier version.

    Our own compiles turn that off, but a static library was compiled by someone else. Such symbols become weak.
    """
    if library[_OS_ABI] != _GNU:
        return library
    patched = bytearray(library)
    for section in _sections(io.BytesIO(library)):
        if section["sh_type"] == "SHT_DYNSYM":
            first = section["sh_offset"] + section.structs.Elf_Sym.subcons[0].sizeof()  # st_info follows st_name
            for place in range(first, first + section["sh_size"], section["sh_entsize"]):
                if patched[place] >> 4 == _UNIQUE:
                    patched[place] = _WEAK << 4 | patched[place] & 0xF
    return library if patched == library else bytes(patched)


def symbol_names(paths: Iterable[str]) -> bytes:
    """The string tables of these files. Objects count too, since the library may be stripped."""
    tables = []
    for path in paths:
        with open(path, "rb") as file:
            if file.read(4) == b"\x7fELF":
                tables += [each.data() for each in _sections(file) if each["sh_type"] == "SHT_STRTAB"]
            else:  # LLVM's bitcode, under -flto
                tables.append(file.read())
    return b"\0".join(tables)


def python_module(symbols: bytes, expected: str) -> str | None:
    """The name in its PyInit_ function. Some libraries have none, and some hard-code one."""
    names = sorted({name.decode() for name in re.findall(rb"PyInit_(\w+)\0", symbols)})
    return expected if expected in names else next(iter(names), None)


def registrations(symbols: bytes) -> dict[str, list[str]]:
    """The namespaces of its TORCH_LIBRARY ("define"), _FRAGMENT and _IMPL blocks; the last with dispatch keys."""
    found: dict[str, set[str]] = {}
    for length, symbol, macro in _REGISTRATION.findall(symbols):
        name = symbol[: int(length)].decode().partition("static_init_")[2]
        how = macro.decode().strip("_").lower() or "define"
        found.setdefault(how, set()).add(re.sub(r"_\d+$", "", name) if macro else name)
    return {how: sorted(names) for how, names in found.items()}


def operators(library: bytes) -> list[str]:
    """The names that its constant strings give to schemas, with the namespace where they state one."""
    constants = b"\0".join(each.data() for each in _sections(io.BytesIO(library)) if each.name.startswith(".rodata"))
    found = re.findall(rb"(?<![\w.:])((?:\w+::)?\w+(?:\.\w+)?)\([^\0]*?\)\s*->", constants)
    return sorted({name.decode() for name in found})
