"""From NVRTC's log to an error that says what to do."""

from __future__ import annotations

import re
from collections.abc import Iterator

from op_builder.accelerator.nvrtc import Nvrtc, pip_command
from op_builder.engines.supervisor import Failed
from op_builder.errors import CompileError
from op_builder.plan import Plan

# By pip's name for each package, the headers that it has.
_PACKAGES = {
    "cccl": r"(cub|cuda|thrust|nv)/.*",
    "crt": r"crt/.*",
    "runtime": r"(cuda\w*|mma|cooperative_groups|vector_types|math_constants)\.h|cooperative_groups/.*",
}
_HOST_HEADERS = r"(torch|ATen|c10|pybind11)/.*|Python\.h"
_HOST_CODE = r"host (function|variable)s are not allowed|__host__ function is not allowed|is host code"
_NO_HOST_CODE = (
    "A device op's sources hold device code only. Mark each function __global__ or __device__, and move what runs on "
    "the host to launch(). For host code in C++, drop device_kernels(), and nvcc builds a kernel op."
)


def _missing_header(name: str, found: Nvrtc) -> str | None:
    for package, pattern in _PACKAGES.items():
        if re.fullmatch(pattern, name) and package not in found.headers:
            return f"{name} is in a package that is not installed. Run `{pip_command(package, found.version)}`."
    if re.fullmatch(_HOST_HEADERS, name):
        return _NO_HOST_CODE
    if re.fullmatch(r"[a-z_]+", name):
        more = "" if "cccl" in found.headers else f" (`{pip_command('cccl', found.version)}`)"
        return f"NVRTC has no C++ standard library. libcu++{more} has much of it: try <cuda/std/{name}>."
    return None


def _hints(found: Nvrtc, log: str) -> Iterator[str | None]:
    for name in re.findall(r'(?:cannot|could not) open source file "(.*?)"', log):
        yield _missing_header(name, found)
    if re.search(_HOST_CODE, log):
        yield _NO_HOST_CODE
    if re.search(r"unrecognized option|invalid value for", log):
        yield "NVRTC takes fewer flags than nvcc. Remove that one from nvcc_args()."


def _about_names(plan: Plan, log: str) -> str | None:
    """NVRTC reports on the kernels' names as on lines of a file that it made up. An error in a source comes first."""
    first = re.search(r"^(.*?)\(\d+\): (?:\w+ )?error: (.*)", log, re.MULTILINE)
    quoted = re.search(r"#pragma nv_mangled_name (?:&op_builder::.*?describe\((.*)\)\)>|(.*))", log)
    if not first or first[1] != "__nv_name_map" or not quoted:
        return None
    cpp = (quoted[1] or quoted[2]).strip()
    name = next((name for name, each in plan.device_kernels.items() if each == cpp), cpp)
    cause = f" ({first[2]})" if "undefined" in first[2] else ""
    return (
        f"error: device_kernels() gives {name!r} the name {cpp!r}, which is not one __global__ function of the "
        f"sources{cause}.\nCheck its spelling and namespace. A template needs its arguments, as in 'axpy<float>', or "
        "'axpy<T>' with a T from specialize()."
    )


def explain(plan: Plan, found: Nvrtc, failure: Failed, log: str) -> CompileError:
    from op_builder.engines import diagnosis  # a build that succeeds does without it

    if about_names := _about_names(plan, failure.output):
        failure = Failed(about_names)
    hints = [hint for hint in dict.fromkeys([*_hints(found, failure.output), plan.missing_packages]) if hint]
    return diagnosis.with_hints(plan, failure, log, hints)
