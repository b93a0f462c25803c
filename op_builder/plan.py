"""A build, as frozen data. A builder describes one; JIT, wheels and bundles all run it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Literal

from op_builder.accelerator.base import Targets
from op_builder.accelerator.targets import Origin
from op_builder.structs import Struct

Kind = Literal["aten", "stable", "kernel", "device"]


class Traits(Struct):
    """What differs between the kinds of op. Nothing else asks for a plan's kind, but to name it or to look it up."""

    # op-builder defines its ops from schemas. Otherwise its library registers them, or is a Python module.
    has_schemas: bool
    # Its binary is a shared library, from the host's compiler. Otherwise it is only code for the driver.
    has_host_code: bool
    # It is compiled against torch's C++ interface, and so serves only one version of torch and of Python.
    uses_aten: bool
    # The module of `build` whose `run` builds it, and the ending of the binary's name.
    engine: str
    suffix: str


TRAITS: dict[str, Traits] = {
    "aten": Traits(has_schemas=False, has_host_code=True, uses_aten=True, engine="ninja.aten", suffix=".so"),
    "stable": Traits(has_schemas=False, has_host_code=True, uses_aten=False, engine="ninja.engine", suffix=".so"),
    "kernel": Traits(has_schemas=True, has_host_code=True, uses_aten=False, engine="ninja.engine", suffix=".so"),
    "device": Traits(has_schemas=True, has_host_code=False, uses_aten=False, engine="rtc.engine", suffix=".zip"),
}

HEADERS = os.path.realpath(os.path.join(os.path.dirname(__file__), "csrc", "include"))
LIGHT_HEADERS = os.path.join(os.path.dirname(HEADERS), "light")
# Labels of the two folders that are not the author's.
OURS, GENERATED = "op_builder", "generated"
# The label of the folder that holds a package's setup.py.
PROJECT = "project"
INCLUDE_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
FOLDER_FLAGS = (*INCLUDE_FLAGS, "-L")
FILE_FLAGS = ("-include", "-imacros")
LINK_INPUTS = (".a", ".o")
# In the order of `op_builder::DType`.
_DTYPES = (
    "- bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 complex32"
)
DTYPES = _DTYPES.split()


class Package(Struct):
    """One that pip installs, as it is found here."""

    name: str
    include_dirs: tuple[str, ...]
    # Their paths, by file name.
    libraries: Mapping[str, str]

    @property
    def library_dirs(self) -> list[str]:
        return sorted(set(map(os.path.dirname, self.libraries.values())))


class Plan(Struct):
    """Files are named by *refs* such as `source0/axpy.cu`: a label from `folders`, then a relative path.

    Refs are the same in every checkout, which keeps paths out of an op's identity.
    """

    name: str
    module: str
    namespace: str
    kind: Kind
    backend: str
    folders: Mapping[str, str]
    sources: tuple[str, ...]
    generated: Mapping[str, str]
    include_dirs: tuple[str, ...]
    defines: tuple[str, ...]
    # In these, a path is absolute and an item of its own.
    cxx_flags: tuple[str, ...]
    device_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    dlink_flags: tuple[str, ...]
    aot_flags: tuple[str, ...]
    schemas: tuple[str, ...]
    # Those that hold of: debug, asan, dump_ir, disable_ptxas_opt, host_only; limited_api, standalone, has_depends.
    # For an ordinary extension of a package: packaged, relative_paths (in `__FILE__`), plain_c (.c files are C),
    # own_libraries (torch's are linked only as far as its flags name them).
    modes: tuple[str, ...]
    # The user's variables that reach the compilers, such as CXXFLAGS.
    environment: Mapping[str, tuple[str, ...]]
    targets: Targets
    target_origin: Origin
    # Only how an ATen op is first tried, so it is no part of the recipe: a wheel serves with it and without.
    light_headers: bool = False
    # It is one of an op's several binaries, so work that they can share is worth doing. No part of the recipe either.
    has_siblings: bool = False
    # It stands in for a build by torch's own tools, so it gets none of our defaults that could change a result.
    as_torch: bool = False
    # By ref, for single sources: flags that follow the op's, and targets that replace the op's.
    source_flags: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    source_targets: Mapping[str, Targets] = MappingProxyType({})
    packages: tuple[Package, ...] = ()
    # For a device op, the name in C++ of each kernel, by its name in Python.
    device_kernels: Mapping[str, str] = MappingProxyType({})

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @property
    def compile_flags(self) -> list[str]:
        """All that the author gives to any compiler."""
        return [*self.cxx_flags, *self.device_flags, *(word for words in self.source_flags.values() for word in words)]

    @property
    def package_include_dirs(self) -> list[str]:
        return [folder for package in self.packages for folder in package.include_dirs]

    @property
    def missing_packages(self) -> str | None:
        """A sentence for a build or a load that has failed."""
        names = [package.name for package in self.packages if not package.include_dirs and not package.libraries]
        if not names:
            return None
        return f"No headers or libraries of {', '.join(names)} are installed. Run `pip install {' '.join(names)}`."

    def folder(self, name: str) -> str:
        """Where the folder with this label is. Any other name is a path, and stands for itself."""
        return self.folders.get(name, name)

    def path(self, ref: str) -> str:
        """Where a file is. An absolute ref stands for itself, and a generated one is relative to the build."""
        label, _, rest = ref.partition("/")
        return f"{self.folders[label]}/{rest}" if label in self.folders else ref

    def ref(self, path: str) -> str:
        """The ref of a file that was not found by following `#include` lines from a source."""
        within = [(len(folder), label) for label, folder in self.folders.items() if path.startswith(folder + "/")]
        if not within:
            return path
        length, label = max(within)
        return label + path[length:]

    def portable(self, flags: Iterable[str]) -> list[str]:
        """Flags with labels in place of the paths that the compiler reads. A path in a macro is content, and stays."""
        labels = {folder: label for label, folder in self.folders.items()}
        result = [""]
        for flag in flags:
            if result[-1] in FOLDER_FLAGS:
                result.append(labels.get(flag, flag))
            elif result[-1] in FILE_FLAGS or (flag.startswith("/") and flag.endswith(LINK_INPUTS)):
                result.append(self.ref(flag))
            else:
                result.append(flag)
        return result[1:]
