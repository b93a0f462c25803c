"""The ROCm backend. It drives ROCm's clang directly, which is all that hipcc does."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from op_builder import files, options
from op_builder.accelerator import host, runtime
from op_builder.accelerator.base import Accelerator, Targets, Toolchain, homes, visible
from op_builder.accelerator.host import Compiler, Located
from op_builder.errors import Unavailable

TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes"
# Where AMD's packages, its older ones and conda put the compiler.
_COMPILERS = ("lib/llvm/bin/clang++", "llvm/bin/clang++", "bin/clang++")
_BITCODE = ("amdgcn/bitcode", "lib/amdgcn/bitcode", "lib/llvm/amdgcn/bitcode")


def _gfx(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def _home(compiler: str) -> str:
    return next(compiler.removesuffix("/" + tail) for tail in _COMPILERS if compiler.endswith("/" + tail))


def _processor(target: str) -> str:
    return target.partition(":")[0]


def _offload(targets: Targets) -> list[str]:
    return [f"--offload-arch={target}" for target in targets]


class ROCm(Accelerator):
    name = "rocm"
    device_types = ("cuda",)
    device_suffixes = (".hip", ".cu")
    hipified_suffixes = (".cu",)
    target_variable = "PYTORCH_ROCM_ARCH"
    target_examples = "gfx90a, gfx942:xnack-, gfx1100"
    shipping_targets = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1150", "gfx1151", "gfx1200", "gfx1201")
    torch_extension = "CUDAExtension"
    toolkit_advice = "Install ROCm's HIP development packages, or set ROCM_HOME."
    relocatable_flags = ("-fgpu-rdc",)

    def torch_runtime(self) -> str | None:
        return runtime.torch_built_with("hip")

    def devices(self) -> Targets:
        gpus = []
        for node in sorted(files.children(TOPOLOGY), key=lambda path: (len(path), path)):
            with suppress(OSError):  # a container may read only the nodes that it was given
                facts = dict(re.findall(r"(\w+) (\d+)", files.read(os.path.join(node, "properties")).decode()))
                if code := int(facts.get("gfx_target_version", 0)):
                    uuid = f"GPU-{int(facts.get('unique_id', 0)):016x}"
                    gpus.append((uuid, _gfx(code // 10000, code // 100 % 100, code % 100)))
        hip_variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
        gpus = visible(visible(gpus, "ROCR_VISIBLE_DEVICES"), hip_variable)
        posing_as = runtime.numbers(os.environ.get("HSA_OVERRIDE_GFX_VERSION", ""))
        return self.sorted(_gfx(*posing_as) if len(posing_as) == 3 else target for _, target in gpus)

    def runtime_refusal(self, built_with: str) -> str | None:
        here = self.torch_runtime()
        if here and runtime.numbers(here)[:1] != runtime.numbers(built_with)[:1] and not options.allow_mismatch:
            return f"built with HIP {built_with}; torch uses HIP {here}"
        return None

    def parse_target(self, word: str) -> Targets:
        if not re.fullmatch(r"gfx\d{1,2}[0-9a-f]{2}(:(xnack|sramecc)[+-])*", word):
            return ()
        processor, *features = word.split(":")
        return (":".join([processor, *sorted(features)]),)

    def sort_key(self, target: str) -> Any:
        return len(_processor(target)), target

    def runs_on(self, target: str, device: str) -> int:
        return int(_processor(target) == _processor(device))

    def split_targets(self, flags: Sequence[str]) -> tuple[list[str], list[str]]:
        own = [flag for flag in flags if flag.startswith(("--offload-arch=", "--amdgpu-target="))]
        return [flag for flag in flags if flag not in own], [flag.partition("=")[2] for flag in own]

    def unsupported(self, toolchain: Toolchain, targets: Targets) -> Targets:
        assert toolchain.device
        found = Located(*toolchain.device[:2])
        question = [*found.command, "--target=amdgcn-amd-amdhsa", "-nogpulib", "--print-supported-cpus"]
        known = host.remembered_facts("amdgpu", found, lambda: {"cpus": re.findall(r"gfx\w+", host.ask(question))})
        return tuple(target for target in targets if _processor(target) not in known["cpus"])

    def candidates(self) -> Iterator[Located]:
        for home, reason in self._homes():
            paths = [os.path.join(home, tail) for tail in _COMPILERS]
            # A conda environment may hold a clang that knows nothing of HIP.
            has_hip = os.path.exists(os.path.join(home, "include", "hip", "hip_runtime.h"))
            yield Located((next((p for p in paths if has_hip and host.is_program(p)), paths[0]),), reason)

    def _homes(self) -> Iterator[tuple[str, str]]:
        yield from homes("ROCM_HOME", "ROCM_PATH", "HIP_PATH")
        if hipcc := host.on_path("hipcc"):
            yield os.path.dirname(os.path.dirname(os.path.realpath(hipcc.command[0]))), "PATH"
        yield from homes("CONDA_PREFIX")
        wheels = (os.path.join(os.path.abspath(f), n) for n in ("_rocm_sdk_devel", "_rocm_sdk_core") for f in sys.path)
        yield from ((home, "pip") for home in wheels if os.path.isdir(home))
        versioned = [home for home in files.children("/opt") if home.startswith("/opt/rocm-")]
        versioned.sort(key=lambda home: runtime.numbers(home.rpartition("-")[2]), reverse=True)
        yield from ((home, "a usual folder") for home in ["/opt/rocm", *versioned])

    def probe(self, found: Located, cxx: Compiler) -> Toolchain:
        root = _home(found.command[0])
        header = os.path.join(root, "include", "hip", "hip_version.h")
        text = files.read(header).decode() if os.path.exists(header) else ""
        version = ".".join(re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) (\d+)", text))
        if not version:
            raise Unavailable(f"{root} (from {found.reason}) has no {header}. {self.toolkit_advice}")
        if mismatch := self.runtime_refusal(version):
            raise Unavailable(
                f"ops from {root} ({found.reason}) would be {mismatch}. Point ROCM_HOME at a ROCm of torch's major "
                "version, or set OP_BUILDER_ALLOW_MISMATCH=1."
            )
        compiler = host.identify(found)._replace(family="hip", version=version)
        includes = tuple({os.path.join(root, "include")} - set(cxx.include_dirs))
        return Toolchain(cxx, compiler, root, includes, (os.path.join(root, "lib"),))

    def host_flags(self, toolchain: Toolchain, targets: Targets) -> list[str]:
        return ["-DOP_BUILDER_ROCM", "-D__HIP_PLATFORM_AMD__=1", *super().host_flags(toolchain, targets)]

    def _common(self, toolchain: Toolchain, targets: Targets) -> list[str]:
        root = str(toolchain.root)
        bitcode = [path for tail in _BITCODE if os.path.isdir(path := os.path.join(root, tail))]
        return [
            f"--rocm-path={root}",
            *(f"--rocm-device-lib-path={path}" for path in bitcode[:1]),
            *host.same_standard_library(toolchain.host, root),
            *_offload(targets),
        ]

    def device_flags(self, toolchain: Toolchain, targets: Targets, own: Sequence[str]) -> list[str]:
        undefined = [f"-U__HIP_NO_{name}__" for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS")]
        common = self._common(toolchain, targets)
        return ["-x", "hip", "-fPIC", *common, *undefined, *self.host_flags(toolchain, targets)]

    def linker(self, toolchain: Toolchain, targets: Targets, dlink_flags: Sequence[str]) -> list[str]:
        assert toolchain.device
        if not dlink_flags:
            return list(toolchain.host.command)
        return [*toolchain.device.command, "--hip-link", "-fgpu-rdc", *self._common(toolchain, targets), *dlink_flags]

    def runtime_libraries(self, toolchain: Toolchain, aten: bool, dlink: bool) -> list[str]:
        return ["-lamdhip64", *host.run_path(toolchain.library_dirs)]


ACCELERATOR = ROCm()
