"""From NVRTC's log to an error that says what to do."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from op_builder.accelerator.nvrtc import Nvrtc, pip_command
from op_builder.build.supervisor import Failed
from op_builder.errors import CompileError
from op_builder.plan import Plan

# By pip's name for each package, the headers that it has.
_PACKAGES = {
    "cccl": r"(cub|cuda|thrust|nv)/.*",
    "crt": r"crt/.*",
    "runtime": r"(cuda\w*|mma|cooperative_groups|vector_types|math_constants)\.h|cooperative_groups/.*",
}
_HOST_HEADERS = r"(torch|ATen|c10|pybind11)/.*|(Python|time|unistd|sys/\w+)\.h|[a-z_]+"
# A launch, a call of CUDA's runtime, a function that has no body here, an exception, or cuBLAS.
_HOST_CODE = (
    r'is host code|<<<|"(cuda[A-Z]\w+|exit|fprintf|stderr)" is undefined|Unresolved extern function|of "main"'
    r"|exception handling|cublas_api\.h\(\d+\): error"
)
_NO_HOST_CODE = (
    "A device op's sources hold device code only. Put `#ifndef __CUDACC_RTC__` round what needs the host, and do its "
    "work in launch(). For host code in C++, drop device_kernels(), and nvcc builds a kernel op."
)
_MISSING_NAME = (
    "Include the standard header that has this name, which nvcc may have done unasked. docs/device-ops.md lists the "
    "headers that there are."
)
_OUR_HALF = (
    "A 16-bit dtype from specialize() is op_builder's own type, which converts to and from float. For code that needs "
    "CUDA's, have specialize() give the name '__half' or '__nv_bfloat16'."
)


def _missing_header(name: str, found: Nvrtc) -> str | None:
    for package, pattern in _PACKAGES.items():
        if re.fullmatch(pattern, name) and package not in found.headers:
            return f"{name} is in a package that is not installed. Run `{pip_command(package, found.version)}`."
    if re.fullmatch(r"(cute|cutlass)/.*", name):
        return "Run `pip install --no-deps nvidia-cutlass`, and have pip_packages() return 'nvidia-cutlass'."
    if re.fullmatch(r"curand\w*\.h", name):
        return "Have pip_packages() return 'nvidia-curand', which comes with a CUDA torch."
    if any(os.path.isfile(f"{folder}/cuda/std/{name}") for folder in found.include_dirs):
        return f"NVRTC has no <{name}>, but libcu++ has: use <cuda/std/{name}> and cuda::std."
    if re.fullmatch(_HOST_HEADERS, name):
        return f"<{name}> is for the host. {_NO_HOST_CODE}"
    return None


def _hints(plan: Plan, found: Nvrtc, log: str) -> Iterator[str | None]:
    for name in re.findall(r'(?:cannot|could not) open source file "(.*?)"', log):
        yield _missing_header(name, found)
    if re.search(_HOST_CODE, log):
        yield _NO_HOST_CODE
    for path in dict.fromkeys(re.findall(r"^(.*)\(1\): error: unrecognized token\n *\ufeff", log, re.MULTILINE)):
        yield f"{path} starts with a byte order mark, which NVRTC does not take in a header. Save it without one."
    if 'namespace "std" has no member' in log:
        yield _MISSING_NAME
    if re.search(r'"(_*half|_*nv_bfloat16)2?" is undefined', log):
        yield "Include <cuda_fp16.h> for half, or <cuda_bf16.h> for __nv_bfloat16."
    elif re.search(r'detail::Float16<.*(__half|__nv_bfloat16|const)|function "__h\w+" matches', log):
        yield _OUR_HALF
    for macro in (each.partition("=")[0] for each in plan.defines):
        if re.search(rf"\b(int|unsigned|long|bool|auto|class|typename|\w+_t) +{re.escape(macro)}\b", log):
            yield (
                f"{macro} is one of the op's macros, so nothing else can have that name. Rename one of the two. If the "
                "other is in a package's header, include that before any other code."
            )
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
    from op_builder.build.ninja import diagnosis  # a build that succeeds does without it

    if about_names := _about_names(plan, failure.output):
        failure = Failed(about_names)
    hints = [hint for hint in dict.fromkeys([*_hints(plan, found, failure.output), plan.missing_packages]) if hint]
    return diagnosis.with_hints(plan, failure, log, hints)
