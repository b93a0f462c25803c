"""The CUDA backend. Targets are spelled as torch spells them: 8.6, 9.0a, 12.0f, 8.0+PTX."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType

from op_builder import options
from op_builder.accelerator import backend, cuda_homes, host, nvcc_targets, nvml, runtime
from op_builder.accelerator.base import Accelerator, Targets, Toolchain, visible
from op_builder.accelerator.host import Compiler, Located
from op_builder.errors import Unavailable

_PTX = "+PTX"
_FAMILIES = {
    "kepler": ("3.5+PTX",),
    "kepler+tesla": ("3.7",),
    "maxwell": ("5.0", "5.2+PTX"),
    "maxwell+tegra": ("5.3",),
    "pascal": ("6.0", "6.1+PTX"),
    "volta": ("7.0+PTX",),
    "volta+tegra": ("7.2",),
    "turing": ("7.5+PTX",),
    "ampere": ("8.0", "8.6+PTX"),
    "ampere+tegra": ("8.7",),
    "ada": ("8.9+PTX",),
    "hopper": ("9.0+PTX",),
    "blackwell": ("10.0", "10.3", "12.0", "12.1+PTX"),
    "blackwell+tegra": ("11.0",),
    "rubin": ("10.7+PTX",),
}
# torch turns these operators off for its own kernels. Undefining them again needs no change to torch.
_HALF_MACROS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
_TORCHS_FLAGS = (*(f"-D__CUDA_NO_{name}__" for name in _HALF_MACROS), "--expt-relaxed-constexpr")
# Jetson's GPUs share no machine code with the others of their major version. CUDA 13 renamed 10.1 to 11.0.
_JETSON = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}
_OLDEST_GPU = {12: (5, 0), 13: (7, 5)}
# How well a target serves a device.
_BY_PTX, _BY_OLDER_CUBIN, _EXACTLY = 1, 2, 3


def _parts(target: str) -> tuple[int, int, str, bool]:
    """(major, minor, suffix, has PTX)"""
    plain = target.removesuffix(_PTX)
    major, minor, *_ = (*runtime.numbers(plain.rstrip("af")), 0, 0)
    return major, minor, plain.lstrip("0123456789."), plain != target


def gencode(targets: Targets) -> list[str]:
    flags = []
    for major, minor, suffix, ptx in map(_parts, targets):
        code = f"{major}{minor}{suffix}"
        flags.append(f"-gencode=arch=compute_{code},code=sm_{code}")
        if ptx:
            flags.append(f"-gencode=arch=compute_{code},code=compute_{code}")
    return flags


class CUDA(Accelerator):
    name = "cuda"
    device_types = ("cuda",)
    device_suffixes = (".cu",)
    flags_hook = "nvcc_args"
    flag_variables = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CUDAFE_FLAGS", "PTXAS_FLAGS")
    has_device_ops = has_light_headers = True
    target_variable = "TORCH_CUDA_ARCH_LIST"
    target_examples = "8.0, 8.6+PTX, 9.0a, sm_90, Hopper"
    shipping_targets = ("7.5", "8.0", "8.6", "9.0+PTX", "10.0", "12.0+PTX")
    torch_extension = "CUDAExtension"
    torch_macros = ("USE_CUDA",)
    wrapping_headers = ("op_builder/detail/libcudacxx",)
    number_types = MappingProxyType(
        {
            "half": ("__half", "half", "cutlass::half_t", "cute::half_t"),
            "bfloat16": ("__nv_bfloat16", "nv_bfloat16", "cutlass::bfloat16_t", "cute::bfloat16_t"),
            "float8_e4m3fn": ("__nv_fp8_e4m3", "cutlass::float_e4m3_t"),
            "float8_e5m2": ("__nv_fp8_e5m2", "cutlass::float_e5m2_t"),
        }
    )
    helper_files = (
        *("bin/cudafe++", "bin/fatbinary", "bin/nvcc.profile", "bin/ptxas"),
        *("nvvm/bin/cicc", "nvvm/libdevice/libdevice.10.bc"),
    )
    response_file_flag = "--options-file="
    relocatable_flags = ("-rdc=true",)

    def in_effect(self) -> Accelerator:
        """ROCm takes CUDA's sources."""
        stated = options.accelerator
        return backend("rocm") if stated == "rocm" or (stated != "cuda" and runtime.torch_built_with("hip")) else self

    def torch_runtime(self) -> str | None:
        return runtime.torch_built_with("cuda")

    def devices(self) -> Targets:
        torch = sys.modules.get("torch")
        if torch and self.torch_runtime() and torch.cuda.is_initialized():
            capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
            return self.sorted(f"{major}.{minor}" for major, minor in capabilities)
        gpus = nvml.facts()["gpus"]
        chosen = visible(gpus, "CUDA_VISIBLE_DEVICES")
        is_by_number = not os.environ.get("CUDA_VISIBLE_DEVICES", "").lstrip().startswith("GPU-")
        if chosen and is_by_number and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            chosen = gpus  # CUDA numbers the fastest first, by a measure that only it knows
        found = self.sorted(target for _, target in chosen if target)
        # An old card that drives the screen is of no use to this torch, and its toolkit cannot build for it.
        oldest = _OLDEST_GPU.get(_parts(self.torch_runtime() or "")[0], (0, 0))
        return tuple(target for target in found if _parts(target)[:2] >= oldest) or found

    def runtime_refusal(self, built_with: str) -> str | None:
        needed = runtime.numbers(built_with)[:1]
        if runtime.numbers(self.torch_runtime() or "") >= needed:
            return None
        driver = nvml.facts()["driver"]
        if driver and runtime.numbers(driver) < needed:
            return f"built with CUDA {built_with}; this driver runs CUDA {driver} at most"
        return None

    def driver_refusal(self, built: Targets, built_with: str, any_device: bool) -> str | None:
        """Machine code runs under any driver of its major version. PTX needs one as new as its toolkit."""
        fits = {device: self.fit(built, device) for device in self.devices()}
        by_ptx = [device for device, fit in fits.items() if fit == _BY_PTX]
        if not by_ptx or (any_device and max(fits.values()) > _BY_PTX):
            return None
        driver = nvml.facts()["driver"]
        if not driver or runtime.numbers(driver) >= runtime.numbers(built_with)[:2]:
            return None
        return (
            f"has only PTX for {' '.join(by_ptx)}, from CUDA {built_with}; this driver compiles that of CUDA {driver} "
            "at most"
        )

    def parse_target(self, word: str) -> Targets:
        if word.removesuffix("+ptx") in _FAMILIES:
            return _FAMILIES[word.removesuffix("+ptx")]
        match = re.fullmatch(r"(sm_?|compute_?)?([1-9]\d?)\.?(\d)([af]?)(\+ptx|-real|-virtual)?", word)
        if not match or int(match[2]) < 3:
            return ()
        ptx = match[5] in ("+ptx", "-virtual") or (match[1] or "").startswith("compute")
        target = f"{match[2]}.{match[3]}{match[4]}"
        return (target + _PTX if ptx else target,)

    def sorted(self, targets: Iterable[str]) -> Targets:
        unique = set(targets)
        return tuple(sorted((target for target in unique if target + _PTX not in unique), key=_parts))

    def runs_on(self, target: str, device: str) -> int:
        (major, minor, suffix, ptx), here = _parts(target), _parts(device)[:2]
        if (major, minor) == here or ((major, minor), here) == ((10, 1), (11, 0)):
            return _EXACTLY
        if suffix == "a" or (major, minor) > here:
            return 0
        if major == here[0] and not {(major, minor), here} & _JETSON:
            return _BY_OLDER_CUBIN
        return _BY_PTX if ptx and not suffix else 0

    def includes(self, built: Targets, wanted: Targets) -> bool:
        return all(target in built or target + _PTX in built for target in wanted)

    def targets_here(self, authors: Targets) -> Targets:
        # An author who lists 9.0a needs it on a 9.0 GPU.
        special = {_parts(t)[:2]: t.removesuffix(_PTX) for t in authors if _parts(t)[2]}
        return tuple(special.get(_parts(device)[:2], device) for device in self.devices())

    def is_good_enough(self, built: Targets, wanted: Targets) -> bool:
        return self.includes(built, tuple(target for target in wanted if _parts(target)[2]))

    def _known(self, toolchain: Toolchain) -> list[tuple[int, int]]:
        return [divmod(int(code), 10) for code in toolchain.architectures]

    def unsupported(self, toolchain: Toolchain, targets: Targets) -> Targets:
        known = self._known(toolchain)
        first_with = {"": 0, "a": 9, "f": 10}
        return tuple(t for t in targets if _parts(t)[:2] not in known or _parts(t)[0] < first_with[_parts(t)[2]])

    def stand_in(self, toolchain: Toolchain, device: str) -> str | None:
        older = [each for each in self._known(toolchain) if each < _parts(device)[:2]]
        return "{}.{}".format(*max(older)) + _PTX if older else None

    def candidates(self) -> Iterator[Located]:
        yield from filter(None, [host.from_variable("PYTORCH_NVCC")])
        for folder, reason, _ in cuda_homes.search():
            wrapper = host.on_path("nvcc") if reason == "PATH" else None  # it need not lie in its toolkit
            yield wrapper or Located((os.path.join(folder, "bin", "nvcc"),), reason)

    def toolkit_advice(self) -> str:
        version = self.torch_runtime() or "13.0"
        if runtime.numbers(version) >= (13,):
            way = f"pip install 'cuda-toolkit[nvcc,cudart,cccl]=={version}.*'"
        else:  # before CUDA 13, pip's nvcc package holds only ptxas
            way = f"conda install -c conda-forge cuda-nvcc cuda-version={version}"
        return f"Install the CUDA toolkit (or `{way}`), or set CUDA_HOME."

    def probe(self, found: Located, cxx: Compiler) -> Toolchain:
        from op_builder.accelerator import cuda_toolkit

        return cuda_toolkit.toolchain(found, cxx, self.torch_runtime())

    def host_flags(self, toolchain: Toolchain, targets: Targets) -> list[str]:
        # As in torch, it follows the toolkit's. Naming one of the compiler's own again would break #include_next.
        stated = os.environ.get("CUDA_INC_PATH", "")
        is_added = stated.startswith("/") and os.path.realpath(stated) not in toolchain.host.include_dirs
        return ["-DOP_BUILDER_CUDA", *super().host_flags(toolchain, targets), *(["-isystem", stated] * is_added)]

    def _common(self, toolchain: Toolchain, target_flags: Sequence[str], own: Sequence[str]) -> list[str]:
        from op_builder.accelerator import cuda_toolkit

        given = [*own, *host.split_variable("NVCC_APPEND_FLAGS"), *host.split_variable("NVCC_PREPEND_FLAGS")]
        flags = ["-Xcompiler=-fPIC", *target_flags]
        if not any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in given):
            checked = not any(flag.endswith("-allow-unsupported-compiler") for flag in given)
            flags += ["-ccbin", cuda_toolkit.host_compiler(toolchain, checked)]
        return flags

    def aten_libraries(self) -> tuple[str, ...] | None:
        has_cudnn = os.environ.get("CUDNN_HOME") or os.environ.get("CUDNN_PATH")
        return None if has_cudnn else ("cudart", "c10_cuda", "torch_cuda")

    def edits_of_torchs_flags(self, own: Sequence[str]) -> list[str]:
        listed = getattr(sys.modules.get("torch.utils.cpp_extension"), "COMMON_NVCC_FLAGS", _TORCHS_FLAGS)
        removed = [flag for flag in _TORCHS_FLAGS if flag.startswith("-D") and flag not in (*listed, *own)]
        return [*(f"-U{flag[2:]}" for flag in removed), *(flag for flag in listed if flag not in _TORCHS_FLAGS)]

    def named_host_compiler(self, flags: Sequence[str], variables: Mapping[str, Sequence[str]]) -> Located | None:
        flags = [*variables.get("NVCC_PREPEND_FLAGS", ()), *flags, *variables.get("NVCC_APPEND_FLAGS", ())]
        named = re.findall(r"\0(?:-ccbin|--compiler-bindir)[=\0]([^\0]+)", "\0".join(["", *flags]))
        return host.on_path(named[-1], f"{named[-1]}/gcc") if named else None

    def split_targets(self, flags: Sequence[str]) -> tuple[list[str], list[str]]:
        return nvcc_targets.split(flags)

    def device_flags(self, toolchain: Toolchain, targets: Targets, own: Sequence[str]) -> list[str]:
        undefined = [f"-U__CUDA_NO_{name}__" for name in _HALF_MACROS if f"-D__CUDA_NO_{name}__" not in own]
        if nvcc_targets.DLTO.intersection(own) and len(targets) > 1:
            raise Unavailable(
                f"nvcc takes -dlto for one target only, and this build is for {' '.join(targets)}. Set one target, or "
                "give `-gencode=arch=compute_NN,code=lto_NN` for each in place of -dlto."
            )
        common = self._common(toolchain, nvcc_targets.flags_beside(own, gencode(targets)), own)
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
        common = self._common(toolchain, gencode(targets), own)
        return [*toolchain.device.command, "-dlink", *common, *folders, *own]

    def runtime_libraries(self, toolchain: Toolchain, aten: bool, dlink: bool) -> list[str]:
        # With its own copy of the runtime, an op that needs no ATen runs under a torch of any CUDA version.
        static = ["-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,libcudart_static.a"]
        libraries = [] if aten else static
        return ["-lcudadevrt", *libraries] if dlink else libraries


ACCELERATOR = CUDA()
