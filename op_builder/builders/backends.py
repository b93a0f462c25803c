"""One builder class for each backend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from op_builder import options
from op_builder.accelerator import backend, runtime
from op_builder.accelerator.base import Accelerator
from op_builder.builders.base import OpBuilder


class CPUOpBuilder(OpBuilder):
    """Builds C and C++ sources.

    >>> class Blur(CPUOpBuilder):
    ...     NAME = "blur"
    ...     def sources(self):
    ...         return ["blur.cpp"]
    ...     def default_targets(self):
    ...         return ["baseline", "avx2"]
    """


class ROCmOpBuilder(OpBuilder):
    """Builds `.hip` sources, and `.cu` ones through hipify, with `hipcc_args()`.

    >>> class Blur(ROCmOpBuilder):
    ...     NAME = "blur"
    ...     def sources(self):
    ...         return ["blur.hip"]
    """

    _BACKEND = "rocm"

    def _device_args(self) -> Iterable[str]:
        return self.hipcc_args()


class CUDAOpBuilder(OpBuilder):
    """Builds `.cu` sources with `nvcc_args()`. Under a ROCm torch it hipifies them, and uses `hipcc_args()`.

    >>> class Blur(CUDAOpBuilder):
    ...     NAME = "blur"
    ...     def sources(self):
    ...         return ["blur.cu"]
    """

    _BACKEND = "cuda"

    def _accelerator(self) -> Accelerator:
        stated = options.accelerator
        return backend("rocm" if stated == "rocm" or (stated != "cuda" and runtime.torch_built_with("hip")) else "cuda")

    def _device_args(self) -> Iterable[str]:
        return self.nvcc_args() if self._accelerator().name == "cuda" else self.hipcc_args()


class SYCLOpBuilder(OpBuilder):
    """Builds `.sycl` and `.dp.cpp` sources with icpx and `sycl_args()`, for XPU and CPU tensors.

    >>> class Blur(SYCLOpBuilder):
    ...     NAME = "blur"
    ...     def sources(self):
    ...         return ["blur.sycl"]
    """

    #: Link oneMKL's BLAS and define USE_MKL_GEMM. By default the variable of that name decides.
    USE_MKL_GEMM: bool | None = None

    _BACKEND = "xpu"

    def fixed_aotflags(self) -> Iterable[str]:
        """Flags for compiling and linking when there are ahead-of-time targets."""
        return ["-fsycl-max-parallel-link-jobs=8"]

    def _device_args(self) -> Iterable[str]:
        return self.sycl_args()

    def _backend_args(self) -> Mapping[str, Sequence[str]]:
        found = {"aot_flags": list(self.fixed_aotflags())}
        if options._variable_switch("USE_MKL_GEMM", False) if self.USE_MKL_GEMM is None else self.USE_MKL_GEMM:
            found["defines"] = ["USE_MKL_GEMM", "MKL_ILP64"]
            found["link_flags"] = ["-lmkl_sycl_blas", "-lmkl_intel_ilp64", "-lmkl_sequential", "-lmkl_core"]
        return found


def class_for(name: str) -> type[OpBuilder]:
    """The class in this module that builds for a back end."""
    return next(each for each in OpBuilder.__subclasses__() if each.__module__ == __name__ and name == each._BACKEND)
