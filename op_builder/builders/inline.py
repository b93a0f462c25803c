"""`load` and `load_inline`, which take the arguments and give the results of their namesakes in torch."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from op_builder import files, hashing, options
from op_builder.accelerator import backend
from op_builder.builders import loading
from op_builder.builders.base import OpBuilder, StrPath
from op_builder.describe import planning, specify
from op_builder.errors import OpBuilderError
from op_builder.live.loader import resolve
from op_builder.spec import Hook, Hooks

Flags = Sequence[str] | None
Sets = Iterable[Mapping[str, object]] | Hook
Names = Mapping[str, str] | Sequence[str] | Hook
Sources = str | Sequence[str] | None


def _own(value: Any) -> Any:
    """The caller may change a list for its next call."""
    return value.copy() if isinstance(value, (list, dict)) else value


class _Call(OpBuilder):
    """One call's arguments, as a builder. Pickles hold its attributes."""

    _TITLE = "a call of load() or load_inline()"
    _build_directory: StrPath | None = None

    def __init__(self, name: str, flags: Sequence[Flags], given: Mapping[str, Any]) -> None:
        self.name, self.ROOT = name, os.getcwd()
        given = {keyword: _own(value) for keyword, value in given.items()}
        self.kernel_schemas, self.sets = given["schemas"], given["specializations"]
        hooks = {hook: given[hook] for hook in Hooks._fields if given[hook]}
        if hooks and not self.kernel_schemas:
            raise OpBuilderError(f"{', '.join(hooks)} of {name!r} serve only a kernel op. Pass its `schemas` too.")
        vars(self).update(hooks)
        self.kernel_names = given["device_kernels"]
        if "launch" in hooks and not self.kernel_names:
            raise OpBuilderError(f"{name!r} has `launch` and no `device_kernels`. A device op needs both.")
        self.cflags, self.cuda_cflags, self.sycl_cflags, self.ldflags = map(_own, flags)
        self.paths: Sequence[StrPath] = []
        self.includes: Sequence[StrPath] = []
        self.texts: Mapping[str, str] = {}
        self.is_standalone = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of c7c1d60 lacks two attributes, and has `outputs` under another name."""
        vars(self).update({"sets": None, "kernel_names": None, **state})
        if allocate := vars(self).pop("allocate", None):
            vars(self)["outputs"] = allocate

    def sources(self) -> Iterable[StrPath]:
        return self.paths

    def generated_sources(self) -> Mapping[str, str]:
        return self.texts

    def schemas(self) -> Iterable[str]:
        return self.kernel_schemas or []

    def specializations(self) -> Iterable[Mapping[str, object]]:
        listed: Iterable[Mapping[str, object]] = self.sets() if callable(self.sets) else self.sets or []
        return listed

    def device_kernels(self) -> Mapping[str, str]:
        named: Mapping[str, str] = self.kernel_names() if callable(self.kernel_names) else self.kernel_names or {}
        return named

    def include_paths(self) -> Iterable[StrPath]:
        return self.includes

    def cxx_args(self) -> Iterable[str]:
        # torch does not optimise unless it is told to. A later -O wins.
        own = planning.texts(self, "extra_cflags", self.cflags)
        return own if self.kernel_schemas else ["-O0", *own]

    def extra_ldflags(self) -> Iterable[str]:
        return self.ldflags or []

    def _device_hook(self) -> str:
        return "_device_flags"

    def _device_flags(self) -> Iterable[str]:
        own = planning.texts(self, "device flags", getattr(self, backend(self._BACKEND).flags_hook, list)())
        shared = self.cflags if self._accelerator().gets_host_flags else None
        edits = self._accelerator().edits_of_torchs_flags(own) if self._stands_in_for_torch() else []
        return [*planning.texts(self, "extra_cflags", shared), *edits, *own]

    def nvcc_args(self) -> Iterable[str]:
        return self.cuda_cflags or []

    def sycl_args(self) -> Iterable[str]:
        return self.sycl_cflags or []

    def _arguments(self, flags: Sequence[str]) -> list[str]:
        """torch joins flags with spaces, and passes them through ninja and a shell."""
        if dynamic := [flag for flag in flags if "`" in flag or "$(" in flag]:
            raise OpBuilderError(
                f"the flag {dynamic[0]!r} asks a shell to run a command, whose output a cache cannot follow. "
                "Run it in Python, and pass what it prints."
            )
        return planning.split_as_shell(" ".join(flags).replace("$$", "$"))

    def _modes(self) -> list[str]:
        return ["standalone"] if self.is_standalone else []

    def _stands_in_for_torch(self) -> bool:
        return not self.kernel_schemas

    def _parameters(self) -> Mapping[str, object]:
        return {}


def _choose_backend(call: _Call, with_cuda: bool | None, with_sycl: bool | None) -> None:
    names = [*map(str, call.paths), *call.texts]
    cuda = any(name.endswith((".cu", ".cuh", ".hip")) for name in names) if with_cuda is None else with_cuda
    sycl = any(name.endswith(".sycl") for name in names) if with_sycl is None else with_sycl
    if cuda and sycl:
        raise OpBuilderError(f"{call.name!r} has both CUDA and SYCL (with_cuda, with_sycl); an op can have only one.")
    call._BACKEND = "cuda" if cuda else "xpu" if sycl else "cpu"


def _as_if_in(folder: StrPath, texts: Mapping[str, str]) -> dict[str, str]:
    """torch writes the sources into its build folder, so their quoted includes, and no others, find the files there."""

    def found(match: re.Match[str]) -> str:
        path = os.path.join(os.path.abspath(folder), match[2])
        if match[2] in texts or not os.path.isfile(path):
            return match[0]
        if '"' in path or "\n" in path:
            raise OpBuilderError(f"{path!r} cannot be included. Choose a build_directory without quotes in its path.")
        return f'{match[1]}"{path}"'

    def resolved(text: str) -> str:
        macros = re.findall(r"#[ \t]*include[ \t]+(\w+)", text)
        starts = [r"#[ \t]*include", r"__has_include[ \t]*\(", *(rf"#[ \t]*define[ \t]+{name}" for name in macros)]
        return re.sub(rf'((?:{"|".join(starts)})[ \t]*)"([^"\n\0]+)"', found, text)

    return {name: resolved(text) for name, text in texts.items()}


def _placed(library: str, build_directory: StrPath | None) -> str:
    """Put the result where torch would have built it."""
    if not build_directory:
        return library
    from op_builder.store.parts import link_or_copy

    placed = os.path.join(build_directory, os.path.basename(library))
    if hashing.digest(placed) != hashing.digest(library):
        os.makedirs(build_directory, exist_ok=True)
        # A hard link is the same library to dlopen, so loading the returned path registers nothing twice.
        link_or_copy(library, partial := f"{placed}.{os.getpid()}.partial")
        os.replace(partial, placed)
        with suppress(FileNotFoundError):
            os.unlink(partial)
    return placed


def _run(call: _Call, build_directory: StrPath | None, verbose: bool, is_python_module: bool, build_only: bool) -> Any:
    if is_python_module and call.is_standalone:
        raise ValueError("`is_python_module` and `is_standalone` are mutually exclusive.")
    with options.override(verbose=verbose or options.verbose):
        if build_only:
            return _placed(str(call.build()), build_directory)
        if call.is_standalone:
            return _placed(resolve.entry(specify.spec(call)).library, build_directory)
        loaded = call.load()
        if isinstance(loaded, loading.HostOnly):
            return loaded
        if (build_directory or not is_python_module) and "specialize" not in vars(call):
            path = _placed(resolve.entry(specify.spec(call)).library, build_directory)
            if not is_python_module and not call.kernel_schemas:
                return path
    if not call.kernel_schemas and type(loaded) is not type(sys):
        raise ImportError(
            f"{call.name!r} defines no module export function (PyInit_{call.name}). Give it a PYBIND11_MODULE, or pass "
            "is_python_module=False."
        )
    return loaded


def load(
    name: str,
    sources: StrPath | Sequence[StrPath],
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    *,
    schemas: Flags = None,
    outputs: Hook = None,
    fake: Hook = None,
    setup_context: Hook = None,
    backward: Hook = None,
    specialize: Hook = None,
    specializations: Sets = None,
    device_kernels: Names = None,
    launch: Hook = None,
    build_only: bool = False,
) -> Any:
    """`torch.utils.cpp_extension.load`, with op-builder's cache. `schemas` makes a kernel op.

    With `build_only`, it compiles into the cache, loads nothing, and returns the binary's path.

    >>> lltm = op_builder.load("lltm", ["lltm.cpp"], extra_cflags=["-O2"])
    """
    given = dict(locals())
    paths = [sources] if isinstance(sources, (str, os.PathLike)) else list(sources)
    flags = extra_cflags, extra_cuda_cflags, extra_sycl_cflags, extra_ldflags
    call = _Call(name, flags, given)
    call.paths, call.includes, call.is_standalone = paths, _own(extra_include_paths or []), is_standalone
    _choose_backend(call, with_cuda, with_sycl)
    return _run(call, build_directory, verbose, is_python_module, build_only)


def _module_definition(functions: object, with_error_handling: bool, gil_not_used: bool) -> list[str]:
    if isinstance(functions, (str, list, tuple)):
        functions = {name: name for name in ([functions] if isinstance(functions, str) else functions)}
    if not isinstance(functions, dict):
        raise ValueError(f"Expected 'functions' to be a list or dict, but was {type(functions)}")
    lines = [f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m{', pybind11::mod_gil_not_used()' if gil_not_used else ''}) {{"]
    for name, doc in functions.items():
        if not all(part.isidentifier() for part in str(name).split("::")):
            raise OpBuilderError(f"{name!r} in `functions` is not the name of a C++ function.")
        target = f"torch::wrap_pybind_function({name})" if with_error_handling else name
        lines.append(f'm.def("{name}", {target}, {json.dumps(str(doc), ensure_ascii=False)});')
    return [*lines, "}"]


def load_inline(
    name: str,
    cpp_sources: Sources = None,
    cuda_sources: Sources = None,
    sycl_sources: Sources = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    gil_not_used: bool = False,
    *,
    schemas: Flags = None,
    outputs: Hook = None,
    fake: Hook = None,
    setup_context: Hook = None,
    backward: Hook = None,
    specialize: Hook = None,
    specializations: Sets = None,
    device_kernels: Names = None,
    launch: Hook = None,
    build_only: bool = False,
) -> Any:
    """`torch.utils.cpp_extension.load_inline`, with op-builder's cache. `schemas` makes a kernel op.

    With `build_only`, it compiles into the cache, loads nothing, and returns the binary's path.

    >>> source = "void fill(op_builder::TensorView x) { *x.data<float>() = 1; }"
    >>> ops = op_builder.load_inline("fill", source, schemas=["fill(Tensor(a!) x) -> ()"])
    """
    given = dict(locals())
    if schemas and functions is not None:
        raise OpBuilderError("pass `schemas` or `functions`, not both: schemas name a kernel op's functions.")
    parts = {
        "main.cpp": (cpp_sources, ["op_builder/tensor.h"] if schemas else ["torch/extension.h"]),
        "cuda.cu": (
            cuda_sources,
            ["op_builder/tensor.h"] if schemas else ["torch/types.h", "cuda.h", "cuda_runtime.h"],
        ),
        "sycl.sycl": (sycl_sources, ["op_builder/sycl.h"] if schemas else ["torch/types.h", "sycl/sycl.hpp"]),
    }
    texts = {}
    has_headers = not no_implicit_headers and not device_kernels
    for file, (code, headers) in parts.items():
        lines = [code] if isinstance(code, str) and code else list(code or [])
        if file == "main.cpp" and functions is not None:
            lines += _module_definition(functions, with_pytorch_error_handling, gil_not_used)
        # With nothing of the caller's in it, main.cpp would only cost a minute for its header.
        if lines:
            texts[file] = "\n".join([f"#include <{header}>" for header in headers if has_headers] + lines)
    if build_directory:
        for file, text in texts.items():
            files.write(os.path.join(build_directory, file), text)
        texts = _as_if_in(build_directory, texts)
    flags = extra_cflags, extra_cuda_cflags, extra_sycl_cflags, extra_ldflags
    call = _Call(name, flags, given)
    call.texts, call.includes = texts or {"main.cpp": ""}, _own(extra_include_paths or [])
    call._build_directory = build_directory
    _choose_backend(call, with_cuda, with_sycl)
    return _run(call, build_directory, verbose, is_python_module, build_only)
