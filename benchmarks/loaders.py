"""The same axpy through each loader. These run in new processes, and import their loader within the timing."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import torch

_EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
_KERNEL = """
__global__ void add_scaled(float* y, const float* x, float a, int64_t count) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) y[i] += a * x[i];
}
"""
_ATEN_CUDA = f"""#include <c10/cuda/CUDAStream.h>
{_KERNEL}
void axpy(at::Tensor y, at::Tensor x, double a) {{
  TORCH_CHECK(y.sizes() == x.sizes() && y.is_contiguous() && x.is_contiguous());
  add_scaled<<<(y.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      y.data_ptr<float>(), x.data_ptr<float>(), a, y.numel());
}}"""
_TVM_HEAD = """void axpy(tvm::ffi::TensorView y, tvm::ffi::TensorView x, double a) {
  TVM_FFI_ICHECK(y.numel() == x.numel() && y.IsContiguous() && x.IsContiguous());
  auto *out = static_cast<float*>(y.data_ptr()), *in = static_cast<float*>(x.data_ptr());
"""
_TVM_CPU = _TVM_HEAD + "for (int64_t i = 0, n = y.numel(); i < n; ++i) out[i] += float(a) * in[i];\n}"
_TVM_CUDA = f"""{_KERNEL}{_TVM_HEAD}
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(y.device().device_type, y.device().device_id));
  add_scaled<<<(y.numel() + 255) / 256, 256, 0, stream>>>(out, in, a, y.numel());
}}"""
_STABLE_CUDA = f"""#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
{_KERNEL}
void axpy(torch::stable::Tensor y, torch::stable::Tensor x, double a) {{
  STD_TORCH_CHECK(y.numel() == x.numel() && y.is_contiguous() && x.is_contiguous());
  const torch::stable::accelerator::DeviceGuard guard(y.get_device_index());
  void* stream;
  aoti_torch_get_current_cuda_stream(y.get_device_index(), &stream);
  add_scaled<<<(y.numel() + 255) / 256, 256, 0, static_cast<cudaStream_t>(stream)>>>(
      y.mutable_data_ptr<float>(), x.const_data_ptr<float>(), a, y.numel());
}}
STABLE_TORCH_LIBRARY(stable_axpy, m) {{ m.def("axpy(Tensor(a!) y, Tensor x, float a) -> ()"); }}
STABLE_TORCH_LIBRARY_IMPL(stable_axpy, CUDA, m) {{ m.impl("axpy", TORCH_BOX(&axpy)); }}
"""


def kernel_builder(device: str, root: str = "") -> Any:
    import op_builder

    class Axpy(op_builder.CUDAOpBuilder if device == "cuda" else op_builder.CPUOpBuilder):
        NAME, ROOT = "axpy", root or _EXAMPLES / "kernel_op"

        def sources(self) -> list[str]:
            return ["axpy.cu" if device == "cuda" else "axpy.cpp"]

        def schemas(self) -> list[str]:
            return ["axpy(Tensor(a!) y, Tensor x, float a) -> ()"]

    return Axpy()


def kernel(device: str, root: str = "") -> Any:
    return kernel_builder(device, root).load()


def stable(device: str) -> Any:
    import op_builder

    class Axpy(op_builder.CUDAOpBuilder if device == "cuda" else op_builder.CPUOpBuilder):
        NAME, STABLE_ABI = "stable_axpy", True

        def generated_sources(self) -> dict[str, str]:
            return (
                {"a.cu": _STABLE_CUDA}
                if device == "cuda"
                else {"a.cpp": (_EXAMPLES / "stable_op/axpy.cpp").read_text()}
            )

    return Axpy().load()


def _extension(loader: Any, device: str, root: str, name: str) -> Any:
    if device == "cuda":
        return loader.load_inline(name, "void axpy(at::Tensor, at::Tensor, double);", _ATEN_CUDA, functions=["axpy"])
    return loader.load(name, [os.path.join(root or _EXAMPLES / "aten_op", "axpy.cpp")])


def aten(device: str, root: str = "", name: str = "aten_axpy") -> Any:
    import op_builder

    return _extension(op_builder, device, root, name)


def cpp_extension(device: str, root: str = "", name: str = "aten_axpy") -> Any:
    from torch.utils import cpp_extension

    return _extension(cpp_extension, device, root, name)


def tvm_ffi(device: str) -> Any:
    from tvm_ffi import cpp

    sources = {"cuda_sources": _TVM_CUDA} if device == "cuda" else {"cpp_sources": _TVM_CPU}
    folder = os.path.join(os.environ["TORCH_EXTENSIONS_DIR"], "tvm")
    return cpp.load_inline("axpy", functions=["axpy"], build_directory=folder, **sources)


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def load(loader: str, device: str, *args: str) -> dict[str, float]:
    before, started = _resident_mb(), time.perf_counter()
    ops = globals()[loader](device, *args)
    took, grown = time.perf_counter() - started, _resident_mb() - before
    y = torch.ones(4, device=device)
    ops.axpy(y, torch.ones_like(y), 2.0)
    assert y.tolist() == [3.0] * 4, y
    return {"seconds": took, "megabytes": grown}


def dlopen(path: str) -> float:
    import ctypes

    started = time.perf_counter()
    ctypes.CDLL(path)
    return time.perf_counter() - started
