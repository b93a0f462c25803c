"""From a setuptools `Extension` to the compiles and the link that torch's `BuildExtension` would run for it."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Collection, Iterable, Sequence
from itertools import product, takewhile
from typing import Any

from setuptools.extension import Library

from op_builder import files, hashing
from op_builder.accelerator import backend, host, runtime
from op_builder.build.inputs.arguments import following
from op_builder.build.ninja.torch_flags import PYTHON_HEADERS
from op_builder.errors import Unavailable
from op_builder.plan import FOLDER_FLAGS
from op_builder.wheels import torchs
from op_builder.wheels.ordinary import Ordinary, Words

# The engine adds these itself, for the torch that it finds.
_TORCHS_MACROS = (
    "-DTORCH_EXTENSION_NAME=",
    "-DTORCH_API_INCLUDE_EXTENSION_H",
    "-DPYBIND11_COMPILER_TYPE=",
    "-DPYBIND11_STDLIB=",
    "-DPYBIND11_BUILD_ABI=",
)
_BUNDLED_HEADERS = ("ATen/ATen.h", "torch/torch.h", "pybind11/pybind11.h", "fmt/format.h")
_COVERING = frozenset(("--coverage", "-coverage", "-ftest-coverage", "-fprofile-arcs"))
# Some packages replace one of these, to change the commands.
_TORCHS_STEPS = (
    "_write_ninja_file",
    "_write_ninja_file_and_compile_objects",
    "_run_ninja_build",
    "_get_cuda_arch_flags",
    "_get_rocm_arch_flags",
    "_is_cuda_file",
    "get_cxx_compiler",
)
_DEVICE_SUFFIXES = (".cu", ".cuh", ".hip", ".sycl")


def _words(items: Iterable[Any] | None) -> Words:
    return tuple(word for item in items or () if (word := os.fspath(item).strip()))


def uses_torch(extension: Any) -> bool:
    """Whether it has torch's headers in reach, or needs torch's `BuildExtension` in another way."""
    include = os.path.realpath(runtime.torch_folder("include"))
    return (
        isinstance(extension.extra_compile_args, dict)
        or include in map(os.path.realpath, extension.include_dirs)
        or any(source.endswith(_DEVICE_SUFFIXES) for source in _words(extension.sources))
    )


def replaced_methods(compiler: Any) -> list[str]:
    """Those of setuptools' compiler object that someone other than torch has replaced."""
    torchs_own = vars(torchs.module())
    found = ((name, getattr(value, "__globals__", None)) for name, value in vars(compiler).items() if callable(value))
    return [f"compiler.{name}" for name, home in found if home is not torchs_own]


def _refuse_replaced(names: Sequence[str]) -> None:
    torchs_own = vars(torchs.module())
    steps = [name for name in _TORCHS_STEPS if name in torchs_own]
    if found := [*names, *(name for name in steps if getattr(torchs_own[name], "__globals__", None) is not torchs_own)]:
        raise Unavailable(f"its setup.py replaces {found[0]}")


def _backend_of(extension: Any, sources: Words) -> str:
    if any(source.endswith(".sycl") for source in sources):
        return "xpu"
    if any(source.endswith(_DEVICE_SUFFIXES) for source in sources) or {"c10_cuda", "c10_hip"} & {*extension.libraries}:
        return "rocm" if torchs.module().IS_HIP_EXTENSION else "cuda"
    return "cpu"


def _engines_folders(name: str) -> set[str]:
    """The folders of headers and libraries that the engine brings. In the flags, they would hide light headers."""
    folders = [*torchs.module().include_paths(), runtime.torch_folder("lib"), PYTHON_HEADERS]
    if home := getattr(torchs.module(), {"cuda": "CUDA_HOME", "rocm": "ROCM_HOME"}.get(name, ""), None):
        located = backend(name).locate()
        if located and located.reason != "PYTORCH_NVCC" and not located.command[0].startswith(os.path.abspath(home)):
            raise Unavailable(f"torch's toolkit is {home}, and op-builder would use {located.command[0]}")
        folders += [os.path.join(home, each) for each in ("include", "lib", "lib64")]
    return set(map(os.path.realpath, folders))


def _without(folders: Collection[str], flags: Iterable[str]) -> Words:
    kept = [""]
    for flag in flags:
        joined = next((flag[len(start) :] for start in FOLDER_FLAGS if flag.startswith(start)), "")
        if kept[-1] in FOLDER_FLAGS and os.path.realpath(flag) in folders:
            kept.pop()
        elif not (joined and os.path.realpath(joined) in folders) and not flag.startswith(_TORCHS_MACROS):
            kept.append(flag)
    return tuple(kept[1:])


def _arguments(command: Sequence[str]) -> Words:
    return _words(command[host.count_programs(command) :])


def _without_pythons_debugging(flags: Words) -> Words:
    """Python was built with -g, and passes that on. It takes time and memory, for sources that pip then deletes."""
    kept = list(flags)
    if not any("-g" in os.environ.get(name, "").split() for name in ("CFLAGS", "CXXFLAGS", "CPPFLAGS")):
        for _ in range(min(kept.count("-g"), sysconfig.get_config_var("CFLAGS").split().count("-g"))):
            kept.remove("-g")
    return tuple(kept)


def _python_cxx_flags(command: Any, sources: Words, is_in_place: bool) -> Words:
    """With ninja, torch gives the C compiler's flags to its own choice of compiler. Without, setuptools chooses."""
    compiler = command.compiler
    chosen = for_c = compiler.compiler_so
    if not command.use_ninja:
        kinds = {source.endswith(".c") for source in sources if not source.endswith(_DEVICE_SUFFIXES)}
        chosen = for_c if kinds == {True} else getattr(compiler, "compiler_so_cxx", for_c)
        if len(kinds) == 2 and _arguments(chosen) != _arguments(for_c):
            raise Unavailable("its C and C++ sources have different flags")
        program = shutil.which(chosen[host.count_programs(chosen) - 1])
        ours = host.programs(found.command) if (found := host.locate_cxx()) else []
        if chosen is not for_c and program and ours and hashing.digest(program) not in map(hashing.digest, ours):
            raise Unavailable(f"its compiler is {program}, and CXX does not name that")
    flags = _arguments(chosen) if is_in_place else _without_pythons_debugging(_arguments(chosen))
    # torch's own -std comes later, and wins.
    return tuple(flag for flag in flags if not flag.startswith("-std=")) + ("-g",) * bool(command.debug)


def _macros(command: Any, extension: Any) -> list[str]:
    flags = []
    for name, *value in (*extension.define_macros, *((n,) for n in extension.undef_macros), *command.compiler.macros):
        flags.append(f"-U{name}" if not value else f"-D{name}" if value[0] is None else f"-D{name}={value[0]}")
    return flags


def _compile_flags(extension: Any, name: str, macros: list[str], pythons: Words) -> tuple[list[str], list[str]]:
    """For the host's compiler, and for the device's."""
    given, module = extension.extra_compile_args, torchs.module()

    def own(compiler: str) -> Words:
        return _words(given.get(compiler) if isinstance(given, dict) else given)

    if name == "rocm":
        if "-fgpu-rdc" in (*own("nvcc"), *extension.extra_link_args):
            raise Unavailable("it has relocatable HIP code")
        common = [*macros, *module.COMMON_HIP_FLAGS]
        return [*common, *own("cxx")], [*common, *module.COMMON_HIPCC_FLAGS, *own("nvcc")]
    if name == "xpu":  # torch has icpx hand the host's flags to the host's compiler, which here is icpx too
        hosts = [flag for flag in own("cxx") if flag.startswith(("-D", "-U", "-I")) and len(flag) > 2]
        return [*macros, *own("cxx")], [*pythons, *macros, *hosts, *own("sycl")]
    edits = backend(name).edits_of_torchs_flags([*macros, *own("nvcc")])
    return [*macros, *own("cxx")], [*macros, *edits, *own("nvcc")] if name == "cuda" else []


def _torchs_libraries(extension: Any, name: str) -> set[str]:
    """Those that the engine links, for the torch that it finds. None, if the extension's author has left one out."""
    usual = {"c10", "torch", "torch_cpu", *(() if extension.py_limited_api else ("torch_python",))}
    if device := {"cuda": "cuda", "rocm": "hip", "xpu": "xpu"}.get(name):
        usual |= {f"c10_{device}", f"torch_{device}"}
    return usual if usual.issubset(extension.libraries) else set()


def _link_flags(command: Any, extension: Any, left_out: Collection[str]) -> list[str]:
    compiler = command.compiler
    flags = [*_words(extension.extra_objects), *compiler.objects]
    flags += [f"-L{folder}" for folder in _words([*extension.library_dirs, *compiler.library_dirs])]
    for folder in _words([*extension.runtime_library_dirs, *compiler.runtime_library_dirs]):
        option = compiler.runtime_library_dir_option(folder)
        flags += [option] if isinstance(option, str) else option
    for library in (each for each in (*command.get_libraries(extension), *compiler.libraries) if each not in left_out):
        folder, name = os.path.split(library)
        flags += filter(None, [compiler.find_library_file([folder], name) if folder else f"-l{name}"])
    return [*flags, *_words(extension.extra_link_args)]


def _include_dirs(command: Any, extension: Any) -> list[str]:
    def located(folder: str) -> str:
        """torch's ninja runs in the temporary folder, which some packages allow for."""
        other = os.path.normpath(os.path.join(command.build_temp, folder))
        return other if not os.path.isdir(folder) and os.path.isdir(other) else folder

    # A virtual environment has an empty folder, which would only keep others from sharing the cache.
    of_setuptools = [folder for folder in command.compiler.include_dirs if files.children(folder)]
    return [*map(located, _words(extension.include_dirs)), *of_setuptools]


def _refuse_rivals(command: Any, extension: Any, theirs: Collection[str], flags: Sequence[str]) -> None:
    """torch has the compiler search these folders after its own. The engine has it search them first."""
    own = list(map(os.path.realpath, extension.include_dirs))
    earlier = {*theirs, *takewhile(lambda folder: folder not in theirs, own)}
    later = [*own, *command.compiler.include_dirs, *filter(None, os.environ.get("CPATH", "").split(os.pathsep))]
    later += [*following(flags, ["-I"]), *(flag[2:] for flag in flags if flag.startswith("-I") and flag[2:])]
    loose = [name for name in map(os.path.basename, files.children(runtime.torch_folder("include"))) if "." in name]
    for folder, header in product(later, (*_BUNDLED_HEADERS, *loose)):
        if os.path.realpath(folder) not in earlier and os.path.isfile(os.path.join(folder, header)):
            raise Unavailable(f"{folder} has another {header} than torch's")


def translate(command: Any, extension: Any, replaced: Sequence[str], is_in_place: bool) -> Ordinary:
    """`command` is the running `build_ext`. Raises `Unavailable` for what only torch's own tools can build."""
    _refuse_replaced([*replaced, *replaced_methods(command.compiler)])
    if isinstance(extension, Library) or getattr(extension, "_needs_stub", False):
        raise Unavailable("it is, or links to, one of setuptools' own shared libraries")
    sources, given = tuple(sorted(_words(extension.sources))), extension.extra_compile_args
    if not sources:
        raise Unavailable("it has no sources")
    name = _backend_of(extension, sources)
    theirs, pythons = _engines_folders(name), _python_cxx_flags(command, sources, is_in_place)
    cxx_flags, device_flags = _compile_flags(extension, name, _macros(command, extension), pythons)
    _refuse_rivals(command, extension, theirs, [*cxx_flags, *device_flags])
    if covering := _COVERING.intersection((*pythons, *cxx_flags)):
        raise Unavailable(f"{min(covering)} leaves files beside the objects")
    linker = getattr(command.compiler, "linker_so_cxx", command.compiler.linker_so)
    engines = _torchs_libraries(extension, name)
    holds = {
        "own_libraries": not engines,
        "limited_api": extension.py_limited_api,
        "plain_c": not command.use_ninja and any(source.endswith(".c") for source in sources),
        # In a checkout, code may count on the whole paths that torch's ninja puts in __FILE__.
        "relative_paths": not (is_in_place and command.use_ninja),
    }
    return Ordinary(
        name=command.get_ext_fullname(extension.name),
        root=os.getcwd(),
        backend=name,
        sources=sources,
        include_dirs=tuple(each for each in _include_dirs(command, extension) if os.path.realpath(each) not in theirs),
        python_cxx_flags=_without(theirs, pythons),
        python_link_flags=tuple(flag for flag in _arguments(linker) if flag != "-shared"),
        cxx_flags=_without(theirs, cxx_flags),
        device_flags=_without(theirs, device_flags),
        dlink_flags=_without(theirs, _words(given.get("nvcc_dlink")) if isinstance(given, dict) else ()),
        link_flags=_without(theirs, _link_flags(command, extension, engines)),
        modes=tuple(mode for mode in holds if holds[mode]),
    )
