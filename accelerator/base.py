"""What shared code may ask of a backend. The defaults suit a GPU whose compiler takes gcc's flags."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from op_builder import files
from op_builder.accelerator import host, runtime
from op_builder.accelerator.host import Compiler, Located
from op_builder.errors import Unavailable
from op_builder.structs import Struct

Targets = tuple[str, ...]
T = TypeVar("T")


class Toolchain(Struct):
    """The compilers that build an op. `device` and `root` are None for the CPU."""

    host: Compiler
    device: Compiler | None = None
    root: str | None = None
    include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    # What a CUDA compiler can build for, such as "90".
    architectures: tuple[str, ...] = ()


class Accelerator:
    """A back end. Another package may subclass this; docs/backends.md says how."""

    name: str
    # Torch's device types that its kernels take. The first is its own; it serves the others if no one else does.
    device_types: tuple[str, ...]
    device_suffixes: tuple[str, ...] = ()
    # The builder's hook that gives the flags for those sources, and the user's variables that add to them.
    flags_hook = ""
    flag_variables: tuple[str, ...] = ()
    # Whether NVRTC's device ops run on it.
    has_device_ops = False
    # Sources with these endings are CUDA that must be translated first.
    hipified_suffixes: tuple[str, ...] = ()
    target_variable: str | None = None
    target_examples: str
    shipping_targets: Targets
    # The class of `torch.utils.cpp_extension` that knows this backend's ATen flags.
    torch_extension = "CppExtension"
    # Whether ATen ops need a torch that was built for this backend.
    aten_needs_own_torch = True
    # What torch's headers must be told about this backend. For ATen ops, torch itself says.
    torch_macros: tuple[str, ...] = ()
    # How torch's `load` treats its device compiler: whether that gets `extra_cflags` too, and its further macros.
    gets_host_flags = False
    torch_load_macros: tuple[str, ...] = ()
    has_light_headers = False
    # Folders among op-builder's headers that wrap the toolkit's own, and so are searched before all others.
    wrapping_headers: tuple[str, ...] = ()
    # By the name of one of op-builder's number types, those of the toolkit and its libraries for the same dtype.
    number_types: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    # Below the toolkit's root, what its compiler runs or reads and no depfile shows.
    helper_files: tuple[str, ...] = ()
    response_file_flag = "@"
    # What `dlink_args()` needs each device source to be compiled with.
    relocatable_flags: tuple[str, ...] = ()
    # Whether it is always the link that makes the code for each target.
    links_for_targets = False

    def __repr__(self) -> str:
        return f"<accelerator {self.name}>"

    def in_effect(self) -> Accelerator:
        """The back end that builds this one's sources here."""
        return self

    # Devices

    def torch_runtime(self) -> str | None:
        """The version of this backend that torch was built with, if any."""
        return None

    def devices(self) -> Targets:
        """The targets of the visible devices."""
        raise NotImplementedError

    def is_available(self) -> bool:
        return bool(self.torch_runtime() and self.devices())

    def runtime_refusal(self, built_with: str) -> str | None:
        """Why a binary from this toolkit version cannot run here."""
        return None

    def driver_refusal(self, built: Targets, built_with: str, any_device: bool) -> str | None:
        """Why the driver cannot finish compiling this code for the devices; with `any_device`, for even one of them."""
        return None

    def hardware(self, device: Any) -> dict[str, Any]:
        """What tuning results are tied to, under AutoHeuristic's names. Only this may create a context."""
        facts = runtime.torch().get_device_module(device).get_device_properties(device)
        shared = getattr(facts, "shared_memory_per_block_optin", 0) or facts.shared_memory_per_block
        return {"device": facts.name, "device_capa": [facts.major, facts.minor], "shared_memory": shared}

    # Targets

    def parse_target(self, word: str) -> Targets:
        """What a lower-case word stands for; nothing if it is not a target of this backend."""
        raise NotImplementedError

    def sort_key(self, target: str) -> Any:
        return target

    def sorted(self, targets: Iterable[str]) -> Targets:
        return tuple(sorted(set(targets), key=self.sort_key))

    def runs_on(self, target: str, device: str) -> int:
        """0 if code for `target` cannot run on `device`; otherwise higher is better."""
        raise NotImplementedError

    def fit(self, built: Targets, device: str) -> int:
        return max((self.runs_on(target, device) for target in built), default=0)

    def includes(self, built: Targets, wanted: Targets) -> bool:
        return set(wanted) <= set(built)

    def is_good_enough(self, built: Targets, wanted: Targets) -> bool:
        """Whether a binary that runs here spares the build for this machine's own targets."""
        return True

    def targets_here(self, authors: Targets) -> Targets:
        """What a build for this machine's own devices should hold, given the author's `default_targets()`."""
        return self.devices()

    def binaries(self, targets: Targets) -> list[Targets]:
        """The target list of each binary that it takes to serve `targets`."""
        return [targets]

    def split_targets(self, flags: Sequence[str]) -> tuple[list[str], list[str]]:
        """The author's device flags without those that name targets, and the targets that they name."""
        return list(flags), []

    def unsupported(self, toolchain: Toolchain, targets: Targets) -> Targets:
        return ()

    def stand_in(self, toolchain: Toolchain, device: str) -> str | None:
        """A target that the compiler knows, for a device that it does not."""
        return None

    # Toolchain

    def candidates(self) -> Iterator[Located]:
        """Where the device compiler may be, best first. Starts no process."""
        return iter(())

    def toolkit_advice(self) -> str:
        """How to get the device compiler."""
        raise NotImplementedError

    def locate(self) -> Located | None:
        return next((found for found in self.candidates() if host.is_program(found.command[0])), None)

    def toolchain(self) -> Toolchain:
        found = self.locate()
        if found is None:
            tried = "".join(f"\n  {place.reason}: no {place.command[0]}" for place in self.candidates())
            raise Unavailable(f"no {self.name} compiler was found.{tried}\n{self.toolkit_advice()}")
        return self.probe(found, host.cxx())

    def probe(self, found: Located, cxx: Compiler) -> Toolchain:
        raise NotImplementedError

    # Flags

    def host_flags(self, toolchain: Toolchain, targets: Targets) -> list[str]:
        """For C and C++ sources."""
        return [flag for folder in toolchain.include_dirs for flag in ("-isystem", folder)]

    def device_flags(self, toolchain: Toolchain, targets: Targets, own: Sequence[str]) -> list[str]:
        """For device sources. `own` holds the author's flags, which come after these."""
        raise NotImplementedError

    def aten_libraries(self) -> tuple[str, ...] | None:
        """Those that ATen ops link beyond the CPU's. None if only `torch_extension` can tell, which takes seconds."""
        return None

    def edits_of_torchs_flags(self, own: Sequence[str]) -> list[str]:
        """Device flags that do what this process has done to the list in torch's `cpp_extension`. `own` follow them."""
        return []

    def named_host_compiler(self, flags: Sequence[str], variables: Mapping[str, Sequence[str]]) -> Located | None:
        """The one that the device compiler's flags and `flag_variables` choose, in place of `CXX`."""
        return None

    def through(self, flags: Iterable[str]) -> list[str]:
        """Host flags, as the device compiler takes them."""
        return list(flags)

    def mode_flags(self, mode: str, scratch: str) -> list[str]:
        """What a build mode adds for device sources."""
        return host.MODE_FLAGS.get(mode, [])

    def is_ahead_of_time(self, targets: Targets) -> bool:
        """Whether `fixed_aotflags()` applies."""
        return False

    def device_link(self, toolchain: Toolchain, targets: Targets, flags: Sequence[str]) -> list[str] | None:
        """The command of a separate device link, if `flags` (the author's `dlink_args()`) call for one."""
        return None

    def linker(self, toolchain: Toolchain, targets: Targets, dlink_flags: Sequence[str]) -> list[str]:
        return list(toolchain.host.command)

    def runtime_libraries(self, toolchain: Toolchain, aten: bool, dlink: bool) -> list[str]:
        return []

    def finished(self, library: bytes, flags: Sequence[str]) -> bytes:
        """The library as it is stored, given what the linker made and the author's device and link flags."""
        return library


def homes(*variables: str) -> Iterator[tuple[str, str]]:
    """(folder, reason) for each folder in these variables, which people also fill with `:` lists."""
    for variable in variables:
        for folder in os.environ.get(variable, "").split(os.pathsep):
            if folder.strip():
                yield os.path.abspath(os.path.expanduser(folder.strip())), variable


def newest_first(parent: str, prefix: str) -> list[str]:
    """Folders such as `/opt/rocm-6.4`."""
    found = [folder for folder in files.children(parent) if folder.startswith(f"{parent}/{prefix}")]
    return sorted(found, key=lambda folder: runtime.numbers(folder.rpartition("-")[2]), reverse=True)


def visible(devices: Sequence[tuple[str, T]], variable: str) -> list[tuple[str, T]]:
    """The (id, device) pairs that a `*_VISIBLE_DEVICES` variable leaves. Its list ends at the first bad entry."""
    if variable not in os.environ:
        return list(devices)
    chosen: list[tuple[str, T]] = []
    for word in (word.strip() for word in os.environ[variable].split(",")):
        if word.startswith("MIG-"):
            return list(devices)
        if number := re.match(r"\+?\d{1,9}", word):  # as strtoul reads it
            found = list(devices[int(number[0]) :][:1])
        else:
            found = [device for device in devices if word.startswith("GPU-") and device[0].startswith(word)]
        if not found:
            break
        chosen += found
    return chosen
