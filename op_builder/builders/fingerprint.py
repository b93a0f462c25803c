"""Python values as JSON that is equal just when they are, in any process. `repr` abbreviates, and holds addresses."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from op_builder import files

_MARKS_OF_CODE = frozenset("\n;#{")


def whole(value: Any, within: tuple[int, ...] = ()) -> object:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if id(value) in within:
        return "itself"
    within, kind = (*within, id(value)), type(value).__qualname__
    if isinstance(value, (bytes, bytearray)):
        return kind, files.sha256(bytes(value))
    if isinstance(value, (list, tuple)):
        return [kind, *(whole(item, within) for item in value)]
    if isinstance(value, Mapping):
        return [kind, *((whole(key, within), whole(item, within)) for key, item in value.items())]
    if isinstance(value, (set, frozenset)):
        return [kind, *sorted(files.key_of(whole(item, within)) for item in value)]
    if isinstance(value, (type, ModuleType)):
        return getattr(value, "__module__", None), getattr(value, "__qualname__", value.__name__)
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, whole(value.co_consts, within)
    if isinstance(value, FunctionType):
        return whole((value.__code__, closure_of(value)), within)
    try:
        if hasattr(value, "data_ptr"):  # a tensor's pickle holds an address
            dense = value.detach().cpu().resolve_conj().contiguous()
            return str(dense.dtype), list(dense.shape), files.sha256(ctypes.string_at(dense.data_ptr(), dense.nbytes))
        # What would rebuild it, as `copy` asks.
        parts = value.__reduce_ex__(4)
        return parts if isinstance(parts, str) else whole([*parts[:3], *(list(p or ()) for p in parts[3:5])], within)
    except Exception:  # a lock or a handle is equal only to itself
        return kind, id(value)


def closure_of(function: FunctionType) -> list[object]:
    """The values that it was made with."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def bound_values(hook: Any) -> list[object]:
    """What a function, a partial or a callable object was made with."""
    if isinstance(hook, partial):
        return [*hook.args, *hook.keywords.values(), *bound_values(hook.func)]
    if isinstance(hook, (FunctionType, type)):
        return closure_of(hook) if isinstance(hook, FunctionType) else []
    return list(getattr(getattr(hook, "__self__", hook), "__dict__", {}).values())


def constants(value: Any, mutable: bool, depth: int = 6) -> list[object]:
    """The numbers, dtypes and plain words in a value. Source code is left out, since changing that is an edit."""
    if isinstance(value, (str, bytes, os.PathLike)):
        # An absolute path differs between checkouts. Where it steers a build, it counts as a source or a flag.
        text = os.fsdecode(value)
        return [text] if _MARKS_OF_CODE.isdisjoint(text) and not text.startswith("/") else []
    if value is None or isinstance(value, (bool, int, float)):
        return [value]
    if type(value).__name__ == "dtype" or hasattr(type(value), "_member_names_"):  # or a member of an enum
        return [str(value)]
    if not depth or not (mutable or isinstance(value, tuple)):
        return []
    if isinstance(value, Mapping):
        return [(str(key), found) for key, item in value.items() if (found := constants(item, mutable, depth - 1))]
    if isinstance(value, (list, tuple)):
        return [found for item in value if (found := constants(item, mutable, depth - 1))]
    if isinstance(value, (set, frozenset)):
        return [sorted(repr(constants(item, mutable, depth - 1)) for item in value)]
    is_record = isinstance(value, SimpleNamespace) or type(value).__name__ == "Namespace"  # argparse's
    is_record = is_record or hasattr(type(value), "__dataclass_fields__")
    return constants(getattr(value, "__dict__", {}), mutable, depth - 1) if is_record else []


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _is_authors(other: FunctionType, caller: FunctionType) -> bool:
    """Of the caller's package, or of none that is installed."""
    package, callers = (str(each.__module__).partition(".")[0] for each in (other, caller))
    is_installed = other.__code__.co_filename.startswith((sys.prefix, sys.base_prefix, "<frozen"))
    return package == callers or not (is_installed or package in ("torch", "op_builder"))


def code_of(hook: Any) -> list[object]:
    """A hook's code, with that of the author's functions and methods that it names, and their constants."""
    owner = hook.__self__ if isinstance(hook, MethodType) else None
    pending, found = [hook], list[object]()
    if not isinstance(hook, (FunctionType, MethodType)):
        found.append(constants(tuple(bound_values(hook)), mutable=False))
        pending = [hook.func if isinstance(hook, partial) else type(hook).__call__]
    for each in pending:
        function = getattr(each, "__func__", each)
        if not isinstance(function, FunctionType):
            continue
        names = _names(function.__code__)
        used = [*closure_of(function), *(function.__globals__.get(name) for name in names)]
        used += [getattr(type(owner), name, None) for name in names if owner]
        found += [whole(function.__code__), constants(tuple(each for each in used if each is not None), mutable=False)]
        used += [vars(module).get(name) for module in used if isinstance(module, ModuleType) for name in names]
        for other in used:
            if isinstance(other, FunctionType) and _is_authors(other, function) and other not in pending:
                pending.append(other)
    return found
