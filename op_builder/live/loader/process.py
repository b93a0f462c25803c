"""The libraries in this process. None is ever closed: another thread may be running its code."""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import itertools
import os
import sys
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from op_builder import files
from op_builder.accelerator import host, runtime
from op_builder.errors import Damaged, RestartRequired, Unavailable
from op_builder.plan import Plan
from op_builder.store import cache
from op_builder.store.manifest import Entry
from op_builder.structs import Struct


class Library(Struct):
    entry: Entry
    # A `ctypes.CDLL`, or for a device op a `device.kernels.Module`.
    handle: Any
    module: ModuleType | None
    # The paths that `dlopen` knows it and all its dependencies by. Its own comes last.
    scope: tuple[str, ...] = ()


class NotOpened(Exception):
    @property
    def advice(self) -> str:
        if "undefined symbol" in str(self):
            return (
                "\nA source, a library in libraries_args() or an op in depends() is missing. `c++filt` reads the name."
            )
        if "cannot open shared object" in str(self):
            return "\nPut that library's folder in LD_LIBRARY_PATH, or add -Wl,-rpath,FOLDER to extra_ldflags()."
        if "failed to map segment" in str(self):
            return "\nThe cache may be on a filesystem mounted noexec. Set cache_dir to another."
        return ""


# By digest, and then by its owner and the libraries that it is bound to.
_by_digest: dict[str, dict[Hashable, Library]] = {}
_by_name: dict[str, dict[str, tuple[Entry, bool]]] = {}
# For what a later library cannot simply take over, the digest of the one that has it now.
_holders: dict[tuple[str, ...], str] = {}
# By a module's name, the entries of `sys.modules` that its latest version made.
_listed: dict[str, list[str]] = {}
_module_numbers = itertools.count()
# By path, the digest of each of the user's shared libraries that is loaded, and the binary that brought it.
_linked: dict[str, tuple[str, str]] = {}
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def opened(name: str) -> list[tuple[Entry, bool]]:
    """The op's binaries in this process, newest first, and whether each was shipped."""
    return list(_by_name.get(name, {}).values())[::-1]


def _restart(plan: Plan, why: str) -> RestartRequired:
    return RestartRequired(
        f"{plan.name!r} is built, but this process cannot load it: {why}. Restart Python. Kernel ops and pybind "
        "functions can be loaded again without that."
    )


def _has_schema(entry: Entry, op: str) -> bool:
    name = op.partition("::")[2]
    if (listed := entry.manifest.optional.get("operators")) is not None:
        return op in listed or name in listed
    content = files.read(entry.library)  # an earlier release built it, and did not list them
    return f"\0{name}(".encode() in content or f"{op}(".encode() in content


def _check_registrations(entry: Entry, plan: Plan) -> None:
    """torch aborts the process when a library defines what is defined already."""
    torch, registers = runtime.torch(), entry.manifest.registers
    for namespace in registers.get("define", ()):
        try:
            torch._C._dispatch_library("DEF", namespace, "", __file__, 0).reset()
        except RuntimeError:
            raise _restart(
                plan, f"a TORCH_LIBRARY({namespace}) is loaded already, from an earlier version or another package"
            ) from None
    for namespace in registers.get("fragment", ()):
        ops = [op for op in torch._C._dispatch_get_all_op_names() if op.startswith(f"{namespace}::")]
        for op in ops:
            if (plan.module, "fragment", namespace) in _holders or _has_schema(entry, op):
                raise _restart(plan, f"{op} is defined already, by an earlier version or another package")


def _shared_libraries(entry: Entry, plan: Plan) -> dict[str, str]:
    shared = {ref: d for ref, d in entry.manifest.inputs.items() if d and ref.rstrip("0123456789.").endswith(".so")}
    return {os.path.normpath(plan.path(ref)): digest for ref, digest in shared.items()}


def _needed_by(library: str) -> set[str]:
    from op_builder.build.ninja import binary  # only after an edit of a shared library

    return set(binary.needed_libraries(files.read(library)))


def _check_linked(entry: Entry, plan: Plan, libraries: Mapping[str, str]) -> None:
    """The loader never reads a library again under a name that it knows."""
    for path, digest in libraries.items():
        loaded, brought_by = _linked.get(path, (digest, ""))
        with suppress(OSError):
            if loaded != digest and _needed_by(entry.library) <= _needed_by(brought_by):
                raise RestartRequired(
                    f"{plan.name!r} is built, but links {path}, which has changed since this process loaded it. "
                    "Restart Python, or link the library statically or give it a new soname."
                )


def _check_sanitizer(plan: Plan) -> None:
    if "asan" in plan.modes and not hasattr(ctypes.CDLL(None), "__asan_init"):
        compiler = host.cxx()
        sanitizer = "libasan.so" if compiler.family == "gcc" else f"libclang_rt.asan-{os.uname().machine}.so"
        found = (
            host.ask([*compiler.command, f"-print-file-name={name}"]).strip() for name in (sanitizer, "libstdc++.so")
        )
        raise Unavailable(
            f"{plan.name!r} is built with AddressSanitizer, whose runtime must be loaded before Python. Run:\n"
            f"  LD_PRELOAD='{' '.join(found)}' ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0 python ..."
        )


def _create(name: str, path: str) -> tuple[ModuleType, importlib.machinery.ModuleSpec]:
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    return loader.create_module(spec), spec


def _new_module(name: str, path: str, wanted: str) -> ModuleType:
    """Its classes and functions record the module's name as they are made, and pickles go by that."""
    # pybind11 hands out the earlier module whose spec had the same name. Python looks only at a name's last part.
    unique = f"op_builder_{next(_module_numbers)}.{name}"
    module, spec = _create(name, path)
    if module.__spec__:
        module, spec = _create(unique, path)
    assert isinstance(spec.loader, importlib.machinery.ExtensionFileLoader)
    vars(module).update(__name__=wanted, __spec__=spec, __loader__=spec.loader, __file__=path, __package__="")
    spec.name = unique
    spec.loader.exec_module(module)
    spec.name = spec.loader.name = wanted
    return module


def _import(entry: Entry, plan: Plan, path: str) -> ModuleType:
    name = str(entry.manifest.module)
    # pybind11 would add to an earlier version's submodules, whose functions would then go on serving.
    for earlier in _listed.pop(plan.module, ()):
        sys.modules.pop(earlier, None)
    before = sys.modules.copy()
    try:
        module = _new_module(name, path, plan.module)
    except ImportError as error:
        if "already registered" in str(error):
            raise _restart(plan, f"pybind11 cannot replace a class ({error})") from None
        raise
    finally:
        added = set(sys.modules).difference(before)
        _listed[plan.module] = [each for each in added if each.startswith((f"{plan.module}.", f"{name}."))]
    # Python itself lists a module that is made in one phase, as under torch's loader. It must displace no other.
    if sys.modules.get(name) is module:
        del sys.modules[name]
        if name in before:
            sys.modules[name] = before[name]
        if sys.modules.setdefault(plan.module, module) is module:
            _listed[plan.module].append(plan.module)
    return module


def _dlopen(entry: Entry, dependencies: Sequence[str]) -> tuple[ctypes.CDLL, str]:
    path, is_open = entry.library, bool(_by_digest[entry.manifest.digest])
    try:
        if dependencies or is_open:
            from op_builder.live.loader import scope

            path = scope.open_after(dependencies, path, as_copy=is_open)
        return ctypes.CDLL(path, os.RTLD_NOW), path
    except OSError as error:
        raise NotOpened(str(error)) from None


def _open_packages(entry: Entry, plan: Plan) -> None:
    from op_builder.live.loader import libraries  # few hits need it

    try:
        libraries.open_for(entry.manifest, plan)
    except OSError as error:
        raise NotOpened(str(error)) from None


def _read_device_code(entry: Entry) -> Library:
    from op_builder.live.device import kernels  # a hit for another kind of op does without them
    from op_builder.store import archive  # a hit for another kind of op does without them

    try:
        return Library(entry, kernels.Module(entry.manifest.name, archive.decode(files.read(entry.library))), None)
    except (OSError, Damaged) as error:
        raise NotOpened(str(error)) from None


def _open(entry: Entry, plan: Plan, dependencies: Sequence[str]) -> Library:
    if not plan.traits.has_host_code:
        return _read_device_code(entry)
    _check_sanitizer(plan)
    _check_registrations(entry, plan)
    if cache.is_on_network(entry.folder):
        from op_builder.store import pins

        pins.pin(entry.folder)
    if plan.packages:
        _open_packages(entry, plan)
    handle, path = _dlopen(entry, dependencies)
    return Library(entry, handle, _import(entry, plan, path) if entry.manifest.module else None, (*dependencies, path))


def _owner(entry: Entry, plan: Plan) -> Hashable:
    """Two ops, or two sets of macros, may compile to the same bytes. Each has its own variables all the same."""
    can_open_twice = plan.traits.has_schemas and not any(entry.manifest.registers.values())
    return (plan.module, *sorted(plan.defines)) if can_open_twice else None


def open_library(
    entry: Entry, plan: Plan, is_shipped: bool, shares_symbols: bool, depends: Sequence[Library] = ()
) -> Library:
    """It binds to the libraries that it `depends` on. With `shares_symbols`, another op depends on it."""
    digest = entry.manifest.digest
    claims: list[tuple[str, ...]] = [
        (plan.module, how, n) for how, names in entry.manifest.registers.items() for n in names
    ]
    shared = plan.module, "symbols", plan.backend
    with lock:
        if _holders.get(shared, digest) != digest:
            raise _restart(plan, "other ops depend on it, and would go on calling its earlier version")
        linked = {} if is_shipped else _shared_libraries(entry, plan)
        _check_linked(entry, plan, linked)
        copies = _by_digest.setdefault(digest, {})
        dependencies = tuple(dict.fromkeys(path for each in depends for path in each.scope))
        if (key := (_owner(entry, plan), dependencies)) not in copies:
            copies[key] = _open(entry, plan, dependencies)
        elif any(_holders.get(claim) != digest for claim in claims):
            raise _restart(plan, "it was loaded before, and a later version has replaced its kernels since")
        _holders.update(dict.fromkeys(claims, digest))
        _linked.update({path: (each, entry.library) for path, each in linked.items()})
        _by_name.setdefault(plan.name, {})[entry.folder] = entry, is_shipped
        library = copies[key]
        if shares_symbols and library.scope:
            _holders[shared] = digest
        return library._replace(entry=entry)  # other sources may have given the same bytes
