"""The CUDA backend. Targets are spelled as torch spells them: 8.6, 9.0a, 12.0f, 8.0+PTX."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from op_builder import files
from op_builder.accelerator import host, nvml, runtime
from op_builder.accelerator.base import Accelerator, Targets, Toolchain, homes, visible
from op_builder.accelerator.host import Compiler, Located

_PTX = "+PTX"
_FAMILIES = {
    "maxwell": ("5.0", "5.2+PTX"),
    "pascal": ("6.0", "6.1+PTX"),
    "volta": ("7.0+PTX",),
    "turing": ("7.5+PTX",),
    "ampere": ("8.0", "8.6+PTX"),
    "ampere+tegra": ("8.7",),
    "ada": ("8.9+PTX",),
    "hopper": ("9.0+PTX",),
    "blackwell": ("10.0", "10.3", "12.0", "12.1+PTX"),
    "blackwell+tegra": ("11.0",),
}
# torch turns these operators off for its own kernels. Undefining them again needs no change to torch.
_HALF_MACROS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
_OWN_TARGET_FLAGS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture")


def _parts(target: str) -> tuple[int, int, str, bool]:
    """(major, minor, suffix, has PTX)"""
    plain = target.removesuffix(_PTX)
    major, minor = plain.rstrip("af").split(".")
    return int(major), int(minor), plain.lstrip("0123456789."), plain != target


def gencode(targets: Targets) -> list[str]:
    flags = []
    for major, minor, suffix, ptx in map(_parts, targets):
        code = f"{major}{minor}{suffix}"
        flags += [f"-gencode=arch=compute_{code},code={kind}_{code}" for kind in ("sm", "compute")[: 1 + ptx]]
    return flags


class CUDA(Accelerator):
    name = "cuda"
    device_types = ("cuda",)
    device_suffixes = (".cu",)
    target_variable = "TORCH_CUDA_ARCH_LIST"
    target_examples = "8.0, 8.6+PTX, 9.0a, sm_90, Hopper"
    shipping_targets = ("7.5", "8.0", "8.6", "9.0+PTX", "10.0", "12.0+PTX")
    torch_extension = "CUDAExtension"
    toolkit_advice = "Install the CUDA toolkit (or `pip install 'cuda-toolkit[nvcc,cudart,cccl]'`), or set CUDA_HOME."
    response_file_flag = "--options-file="
    relocatable_flags = ("-rdc=true",)

    def torch_runtime(self) -> str | None:
        return runtime.torch_built_with("cuda")

    def devices(self) -> Targets:
        torch = sys.modules.get("torch")
        if torch and self.torch_runtime() and torch.cuda.is_initialized():
            found = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
            return self.sorted(f"{major}.{minor}" for major, minor in found)
        gpus = nvml.facts()["gpus"]
        if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":  # CUDA numbers the fastest first
            gpus = sorted(gpus, key=lambda gpu: _parts(gpu[1]), reverse=True)
        return self.sorted(target for _, target in visible(gpus, "CUDA_VISIBLE_DEVICES"))

    def runtime_refusal(self, built_with: str) -> str | None:
        needed = runtime.numbers(built_with)[:1]
        if runtime.numbers(self.torch_runtime() or "") >= needed:
            return None
        driver = nvml.facts()["driver"]
        if driver and runtime.numbers(driver) < needed:
            return f"built with CUDA {built_with}; this driver runs CUDA {driver} at most"
        return None

    def parse_target(self, word: str) -> Targets:
        if word in _FAMILIES:
            return _FAMILIES[word]
        if word.removesuffix("+ptx") in _FAMILIES:
            return _FAMILIES[word.removesuffix("+ptx")]
        match = re.fullmatch(r"(sm_?|compute_?)?([1-9]\d?)\.?(\d)([af]?)(\+ptx|-real|-virtual)?", word)
        if not match or int(match[2]) < 3:
            return ()
        ptx = match[5] in ("+ptx", "-virtual") or (match[1] or "").startswith("compute")
        return (f"{match[2]}.{match[3]}{match[4]}{_PTX * ptx}",)

    def sorted(self, targets: Iterable[str]) -> Targets:
        unique = set(targets)
        return tuple(sorted((target for target in unique if target + _PTX not in unique), key=_parts))

    def runs_on(self, target: str, device: str) -> int:
        (major, minor, suffix, ptx), here = _parts(target), _parts(device)[:2]
        if (major, minor) == here:
            return 3
        if suffix == "a" or (major, minor) > here:
            return 0
        return 2 if major == here[0] else int(ptx and not suffix)

    def includes(self, built: Targets, wanted: Targets) -> bool:
        return all(target in built or target + _PTX in built for target in wanted)

    def targets_here(self, authors: Targets) -> Targets:
        # An author who lists 9.0a needs it on a 9.0 GPU.
        special = {_parts(t)[:2]: t.removesuffix(_PTX) for t in authors if _parts(t)[2]}
        return tuple(special.get(_parts(device)[:2], device) for device in self.devices())

    def is_good_enough(self, built: Targets, wanted: Targets) -> bool:
        return self.includes(built, tuple(target for target in wanted if _parts(target)[2]))

    def _known(self, toolchain: Toolchain) -> list[tuple[int, int]]:
        from op_builder.accelerator import cuda_toolkit

        assert toolchain.device
        found = cuda_toolkit.facts(Located(*toolchain.device[:2]), toolchain.host)
        return [divmod(int(code), 10) for code in found["architectures"]]

    def unsupported(self, toolchain: Toolchain, targets: Targets) -> Targets:
        known = self._known(toolchain)
        first_with = {"": 0, "a": 9, "f": 10}
        return tuple(t for t in targets if _parts(t)[:2] not in known or _parts(t)[0] < first_with[_parts(t)[2]])

    def stand_in(self, toolchain: Toolchain, device: str) -> str | None:
        older = [each for each in self._known(toolchain) if each < _parts(device)[:2]]
        return "{}.{}".format(*max(older)) + _PTX if older else None

    def candidates(self) -> Iterator[Located]:
        def at(home: str, reason: str) -> Located:
            return Located((os.path.join(home, "bin", "nvcc"),), reason)

        yield from filter(None, [host.from_variable("PYTORCH_NVCC")])
        yield from (at(*home) for home in homes("CUDA_HOME", "CUDA_PATH"))
        yield from filter(None, [host.on_path("nvcc")])
        yield from (at(*home) for home in homes("CONDA_PREFIX"))
        for folder in sys.path:
            wheels = files.children(os.path.join(os.path.abspath(folder), "nvidia"))
            yield from (at(home, "pip") for home in reversed(wheels) if re.fullmatch(r"cu\d+", os.path.basename(home)))
        versioned = [home for home in files.children("/usr/local") if home.startswith("/usr/local/cuda-")]
        versioned.sort(key=lambda home: runtime.numbers(home.rpartition("-")[2]), reverse=True)
        yield from (at(home, "a usual folder") for home in ["/usr/local/cuda", *versioned, "/opt/cuda"])

    def probe(self, found: Located, cxx: Compiler) -> Toolchain:
        from op_builder.accelerator import cuda_toolkit

        return cuda_toolkit.toolchain(found, cxx, self.torch_runtime())

    def host_flags(self, toolchain: Toolchain, targets: Targets) -> list[str]:
        return ["-DOP_BUILDER_CUDA", *super().host_flags(toolchain, targets)]

    def _common(self, toolchain: Toolchain, targets: Targets, own: Sequence[str]) -> list[str]:
        from op_builder.accelerator import cuda_toolkit

        given = [*own, *host.split_variable("NVCC_APPEND_FLAGS"), *host.split_variable("NVCC_PREPEND_FLAGS")]
        flags = ["-Xcompiler=-fPIC", *gencode(targets)]
        if not any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in given):
            checked = not any(flag.endswith("-allow-unsupported-compiler") for flag in given)
            flags += ["-ccbin", cuda_toolkit.host_compiler(toolchain, checked)]
        return flags

    def split_targets(self, flags: Sequence[str]) -> tuple[list[str], list[str]]:
        rest: list[str] = []
        words: list[str] = []
        remaining = iter(flags)
        for flag in remaining:
            name, _, value = flag.partition("=")
            if name not in _OWN_TARGET_FLAGS:
                rest.append(flag)
                continue
            value = value or next(remaining, "")
            codes = re.findall(r"(?:sm|compute)_\w+|native", value.rpartition("code=")[2])
            if not codes:  # such as -arch=all or code=lto_90, which only nvcc can spell out
                rest += [name, value]
            words += codes if "code=" in value else [f"{code}+PTX" if code != "native" else code for code in codes]
        return rest, words

    def device_flags(self, toolchain: Toolchain, targets: Targets, own: Sequence[str]) -> list[str]:
        undefined = [f"-U__CUDA_NO_{name}__" for name in _HALF_MACROS if f"-D__CUDA_NO_{name}__" not in own]
        spelled_out = () if any(flag in _OWN_TARGET_FLAGS for flag in own) else targets
        common = self._common(toolchain, spelled_out, own)
        return [*common, "--expt-relaxed-constexpr", *undefined, *self.host_flags(toolchain, targets)]

    def through(self, flags: Iterable[str]) -> list[str]:
        return [f"-Xcompiler={flag}" for flag in flags]

    def mode_flags(self, mode: str, scratch: str) -> list[str]:
        return {
            "debug": ["-g", "-G", "-Xcompiler=-O0"],
            "asan": self.through(host.MODE_FLAGS["asan"]),
            "dump_ir": ["--keep", "--keep-dir", scratch],
            "disable_ptxas_opt": ["-Xptxas=-O0"],
        }.get(mode, [])

    def device_link(self, toolchain: Toolchain, targets: Targets, flags: Sequence[str]) -> list[str] | None:
        assert toolchain.device
        if not flags:
            return None
        own = [flag for flag in flags if flag != "-dlink"]
        folders = [f"-L{folder}" for folder in toolchain.library_dirs]
        return [*toolchain.device.command, "-dlink", *self._common(toolchain, targets, own), *folders, *own]

    def runtime_libraries(self, toolchain: Toolchain, aten: bool, dlink: bool) -> list[str]:
        # With its own copy of the runtime, an op that needs no ATen runs under a torch of any CUDA version.
        static = ["-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,libcudart_static.a"]
        return ["-lcudadevrt"] * dlink + ([] if aten else static)


ACCELERATOR = CUDA()
