"""What each kind of op needs of torch and Python when it is compiled and linked."""

from __future__ import annotations

import json
import os
import re
import shlex
import sysconfig
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from op_builder import files
from op_builder.accelerator import backend, runtime
from op_builder.accelerator.base import Accelerator, Toolchain
from op_builder.engines import ninja
from op_builder.engines.supervisor import Supervisor
from op_builder.errors import Unavailable
from op_builder.plan import Plan

_LIMITED_API = "-DPy_LIMITED_API=0x030A0000"
# What a command of torch's holds that is particular to one file, or that the backend sets in its own way.
_DROPPED_WITH_VALUE = ("-o", "-x", "-MF", "--dependency-output", "--compiler-options", "-ccbin")
_DROPPED = ("-M", "-I", "-fPIC", "-fsycl", "--offload-arch", "--generate-dep", "-DTORCH_EXTENSION_NAME", "-fno-gpu-rdc")


class TorchFlags(NamedTuple):
    host: tuple[str, ...] = ("-std=c++17",)
    device: tuple[str, ...] = ("-std=c++17",)
    include_dirs: tuple[str, ...] = ()
    link: tuple[str, ...] = ()


def _flags_in(command: str) -> tuple[str, ...]:
    words = shlex.split(command)
    return tuple(
        word
        for before, word in pairwise(words)
        if word.startswith("-")
        and word not in ("-c", *_DROPPED_WITH_VALUE)
        and before not in _DROPPED_WITH_VALUE
        and not word.startswith(_DROPPED)
    )


def _ask_torch(accelerator: Accelerator, toolchain: Toolchain, limited_api: bool, supervisor: Supervisor) -> Any:
    folder = os.path.join(supervisor.workspace, "torch")
    os.mkdir(folder)
    # With a .cu source, torch would check versions by tables of its own, which cannot be overridden.
    suffix = {".cu": ".cuh"}.get(first := "".join(accelerator.device_suffixes[:1]), first)
    variables = dict.fromkeys(("CUDA_HOME", "ROCM_HOME", "SYCL_HOME"), toolchain.root) if toolchain.root else {}
    variables |= {"TORCH_NO_COMPILER_WRAPPER": "1", "TORCH_DONT_CHECK_COMPILER_ABI": "1", "TORCH_XPU_ARCH_LIST": ""}
    variables |= dict.fromkeys(("CC", "CXX"), "c++") | dict.fromkeys(("CFLAGS", "CXXFLAGS", "CPPFLAGS"), "")
    if toolchain.device:
        variables["PATH"] = os.path.dirname(toolchain.device.command[0]) + os.pathsep + os.environ.get("PATH", "")
    arguments = [accelerator.torch_extension, suffix, "1" if limited_api else "", ninja.executable()]
    supervisor.run_worker("aten_worker", folder, arguments, variables)
    return json.loads(files.read(os.path.join(folder, "flags.json")))


def _aten(plan: Plan, toolchain: Toolchain, supervisor: Supervisor) -> TorchFlags:
    accelerator = backend("cpu" if "host_only" in plan.modes else plan.backend)
    if accelerator.aten_needs_own_torch and not accelerator.torch_runtime():
        raise Unavailable(
            f"{plan.name!r} is an ATen op for {accelerator.name}, and torch {runtime.torch_version()} was built "
            f"without it. Install a torch that has it. A kernel op, one with schemas(), builds with any torch."
        )
    limited_api, torch_libraries = "limited_api" in plan.modes, runtime.torch_folder("lib")
    # Installing a package, such as Intel's extension, changes the folder that torch lies in.
    installed = files.stamp(os.path.dirname(os.path.dirname(torch_libraries))), files.stamp(torch_libraries)
    question = "torch flags", runtime.torch_version(), installed, accelerator.name, toolchain.root, limited_api
    roots = [os.environ.get(name) for name in ("MKLROOT", "DNNLROOT", "CUDNN_HOME", "CUDNN_PATH")]
    told = files.remembered((question, roots), lambda: _ask_torch(accelerator, toolchain, limited_api, supervisor))

    def is_wanted(library: str) -> bool:
        if library == "torch_python":
            return "standalone" not in plan.modes
        # A torch without XPU support still runs SYCL kernels on the CPU.
        return not library.endswith("_xpu") or os.path.exists(os.path.join(torch_libraries, f"lib{library}.so"))

    link = [f"-L{folder}" for folder in told["library_dirs"]]
    link += [f"-l{library}" for library in dict.fromkeys(told["libraries"]) if is_wanted(library)]
    # A toolkit's folders come from the toolchain, which knows more layouts than torch does.
    includes = (folder for folder in told["include_dirs"] if folder not in toolchain.host.include_dirs)
    return TorchFlags(
        _flags_in(told["host"]),
        _flags_in(told.get("device", "")),
        (*dict.fromkeys(includes), sysconfig.get_path("include", scheme="posix_prefix")),
        tuple(link),
    )


def _macros(plan: Plan, toolchain: Toolchain) -> list[str]:
    return [f"-D{macro}" for macro in backend(plan.backend).torch_macros] if toolchain.device else []


def _hides_streams_from_rocm() -> bool:
    """A ROCm torch's headers are hipified. Those of any other declare the stream functions only under USE_CUDA."""
    shim = os.path.join(runtime.torch_folder("include"), "torch/csrc/inductor/aoti_torch/c/shim.h")
    return b"#ifdef USE_CUDA" in files.read(shim)


def _stable(plan: Plan, toolchain: Toolchain, supervisor: Supervisor) -> TorchFlags:
    flags = ["-std=c++17", "-DTORCH_TARGET_VERSION=0x020a000000000000", *_macros(plan, toolchain)]
    if "-DUSE_ROCM=1" in flags and _hides_streams_from_rocm():
        flags.append("-DUSE_CUDA")
    includes = [runtime.torch_folder("include")]
    if "limited_api" in plan.modes:
        flags.append(_LIMITED_API)
        includes.append(sysconfig.get_path("include", scheme="posix_prefix"))
    # libtorch itself is empty. It brings in the GPU library, if the torch that loads the op has one.
    link = f"-L{runtime.torch_folder('lib')}", "-Wl,--push-state,--no-as-needed", "-ltorch", "-Wl,--pop-state"
    return TorchFlags(tuple(flags), tuple(flags), tuple(includes), link)


def _kernel(plan: Plan, toolchain: Toolchain, supervisor: Supervisor) -> TorchFlags:
    """For `torch/headeronly`. torch's folder is searched last, as it also holds a fmt, a protobuf and more."""
    flags, folder = ("-std=c++17", *_macros(plan, toolchain)), runtime.torch_folder("include")
    if re.fullmatch(r"[\w/.+-]+", folder):
        on_device = backend(plan.backend).through([f"-idirafter{folder}"])
    else:  # nvcc would take the path apart on its way to the host compiler
        on_device = ["-isystem", folder]
    return TorchFlags((*flags, "-idirafter", folder), (*flags, *on_device))


_BY_KIND: dict[str, Callable[[Plan, Toolchain, Supervisor], TorchFlags]] = {
    "aten": _aten,
    "stable": _stable,
    "kernel": _kernel,
}


def for_plan(plan: Plan, toolchain: Toolchain, supervisor: Supervisor) -> TorchFlags:
    return _BY_KIND[plan.kind](plan, toolchain, supervisor)
