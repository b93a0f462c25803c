"""What a finished binary needs and what loading it will do, read from its symbol names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from op_builder import files
from op_builder.accelerator.runtime import numbers

# Each of torch's registration macros leaves a static object, whose mangled name starts with its length.
_REGISTRATION = re.compile(rb"_ZL(\d+)((?:STABLE_)?TORCH_LIBRARY_(FRAGMENT_|IMPL_|)static_init_\w+)")


def system_needs(library: bytes) -> dict[str, str]:
    found = {}
    for name, pattern in (("glibc", rb"GLIBC_(2\.\d+)[\0.]"), ("libstdcxx", rb"GLIBCXX_(3\.4\.\d+)\0")):
        if versions := {version.decode() for version in re.findall(pattern, library)}:
            found[name] = max(versions, key=numbers)
    return found


def python_module(library: bytes, expected: str) -> str | None:
    """The name in its PyInit_ function. Some libraries have none, and some hard-code one."""
    names = sorted({name.decode() for name in re.findall(rb"PyInit_(\w+)\0", library)})
    return expected if expected in names else next(iter(names), None)


def registrations(objects: Iterable[str]) -> dict[str, list[str]]:
    """The namespaces of its TORCH_LIBRARY ("define"), _FRAGMENT and _IMPL blocks; the last with dispatch keys."""
    found: dict[str, set[str]] = {}
    for path in objects:
        for length, symbol, macro in _REGISTRATION.findall(files.read(path)):
            name = symbol[: int(length)].decode().partition("static_init_")[2]
            how = macro.decode().strip("_").lower() or "define"
            found.setdefault(how, set()).add(re.sub(r"_\d+$", "", name) if macro else name)
    return {how: sorted(names) for how, names in found.items()}
