"""Device ops that use CUB and CuTe, beside the same kernels through nvcc.

Each figure comes from a new process with empty caches. On a Hopper GPU a build is timed up to its first call. Without
one only the build is, which needs a CUDA torch all the same.
"""

from __future__ import annotations

import itertools
import os
import runpy
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import median
from typing import Any

import torch

import op_builder
from benchmarks import clock
from benchmarks.harness import EXAMPLES, Result, environment, in_new_process, medians, scratch, seconds

_GEMM = EXAMPLES / "hopper_gemm"
_CUB = """#include <cub/block/block_reduce.cuh>
__global__ void total(const T* x, float* out) {
  using Reduce = cub::BlockReduce<float, 128>;
  __shared__ Reduce::TempStorage room;
  const float sum = Reduce(room).Sum(float(x[threadIdx.x]));
  if (threadIdx.x == 0) *out = sum;
}
"""
# What gemm.py does in Python.
_LAUNCH = """
#include <algorithm>
#include "gemm.cu"

static CUtensorMap map_of(void* data, unsigned rows, unsigned k, unsigned box_rows) {
  static const auto encode = [] {
    void* found;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  const cuuint64_t sizes[] = {k, rows}, strides[] = {2 * k};
  const cuuint32_t box[] = {hopper::kTileK, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

void launch(void* x, void* weight, void* out, int m, int n, int k, void* stream) {
  int processors;
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0);
  cudaFuncSetAttribute(hopper::linear, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(hopper::Shared));
  const int tiles = cute::ceil_div(m, hopper::kTileM * CLUSTER) * cute::ceil_div(n, TILE_N);
  cudaLaunchAttribute cluster = {};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {CLUSTER, 1, 1};
  const cudaLaunchConfig_t config{dim3(std::min(tiles, processors / CLUSTER) * CLUSTER), dim3(384),
                                  sizeof(hopper::Shared), static_cast<cudaStream_t>(stream), &cluster, 1};
  cudaLaunchKernelEx(&config, hopper::linear, map_of(x, m, k, hopper::kTileM), map_of(weight, n, k, TILE_N / CLUSTER),
                     static_cast<__nv_bfloat16*>(out), m, n, k);
}
"""
_FOR_TORCH = """#include <c10/cuda/CUDAStream.h>
void launch(void*, void*, void*, int, int, int, void*);
torch::Tensor linear(torch::Tensor x, torch::Tensor weight) {
  auto out = x.new_empty({x.size(0), weight.size(0)});
  launch(x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.size(0), weight.size(0), x.size(1),
         c10::cuda::getCurrentCUDAStream().stream());
  return out;
}
"""
_FOR_KERNEL_OP = """#include <op_builder/tensor.h>
void linear(op_builder::TensorView x, op_builder::TensorView weight, op_builder::TensorView out) {
  using Element = op_builder::bfloat16;
  launch(x.data<Element>(), weight.data<Element>(), out.data<Element>(), x.size(0), weight.size(0), x.size(1),
         op_builder::stream(x));
}
"""
_SPECIALIZATION_SECONDS = 0.35


def _has_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def _builder(name: str, **hooks: Any) -> Any:
    """A hook that is not a function is what it returns."""
    methods = {key: each if callable(each) else lambda self, each=each: each for key, each in hooks.items()}
    return type(name, (op_builder.CUDAOpBuilder,), {"NAME": name, "ROOT": _GEMM, **methods})


def specializations() -> dict[str, float]:
    total = partial(
        _builder,
        "total",
        generated_sources={"total.cu": _CUB},
        schemas=["total(Tensor x, Tensor(a!) out) -> ()"],
        default_targets="9.0",
        specialize=lambda self, op, x, out: {"T": x.dtype},
        device_kernels=["total"],
        launch=lambda self, op, kernels, x, out: kernels.total(x, out, grid=1, block=128),
    )
    ops = cache(lambda: total()().load())

    def once(dtype: torch.dtype) -> float:
        if not _has_hopper():
            return seconds(total(specializations=[{"T": dtype}])().build)
        x, out = torch.ones(128, dtype=dtype, device="cuda"), torch.zeros(1, device="cuda")
        took = seconds(lambda: (ops().total(x, out), torch.cuda.synchronize()))
        assert out.item() == 128
        return took

    first, *further = map(once, (torch.float32, torch.float64, torch.int32, torch.int16, torch.float16, torch.bfloat16))
    return {"first": first, "further": median(further)}


@cache
def _example() -> dict[str, Any]:
    return runpy.run_path(str(_GEMM / "gemm.py"))


def _variants() -> list[dict[str, object]]:
    space = _example()["SPACE"]
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


def _gemm(engine: str, macros: dict[str, object]) -> Any:
    """The example's builder without its tuning, or a kernel op with the same kernel."""
    names = ["pip_packages", "default_targets", "schemas", "outputs"]
    names += ["sources", "device_kernels", "launch"] * (engine == "nvrtc")
    hooks = {name: getattr(_example()["Gemm"], name) for name in names}
    if engine == "nvcc":
        hooks |= {"generated_sources": {"op.cu": _LAUNCH + _FOR_KERNEL_OP}, "include_paths": ["."]}
    return _builder(f"gemm_{engine}", defines={"NDEBUG": None, **macros}, **hooks)


def _extension() -> Any:
    """At its best: nvcc sees none of torch's headers, and runs beside the host's compiler."""
    from torch.utils import cpp_extension

    from op_builder.describe import packages

    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0a"
    return cpp_extension.load_inline(
        "gemm",
        cpp_sources=f"#include <torch/extension.h>\n{_FOR_TORCH}",
        cuda_sources=_LAUNCH,
        functions=["linear"],
        no_implicit_headers=True,
        extra_include_paths=[str(_GEMM), *packages.find("nvidia-cutlass").include_dirs],
        extra_cuda_cflags=["-DNDEBUG", *(f"-D{name}={value}" for name, value in _variants()[0].items())],
    )


@cache
def _operands() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    x, weight = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    return x, weight, x @ weight.T


def _to_first_call(load: Callable[[], Any]) -> float:
    (x, weight, wanted), found = _operands(), []
    torch.cuda.synchronize()
    took = seconds(lambda: (found.append(load().linear(x, weight)), torch.cuda.synchronize()))
    torch.testing.assert_close(found[0], wanted, atol=0.05, rtol=0.016)
    return took


def first_call(loader: str) -> float:
    if loader == "cpp_extension":
        return _to_first_call(_extension) if _has_hopper() else seconds(_extension)
    builder = _gemm("nvrtc", _variants()[0])()
    return _to_first_call(builder.load) if _has_hopper() else seconds(builder.build)


def _tuned(engine: str) -> Any:
    tune = op_builder.tuning.autotune("linear", space=_example()["SPACE"], features=_example()["sizes"])
    return tune(_gemm(engine, {}))().load()


def tuning(engine: str) -> float:
    if _has_hopper():
        return _to_first_call(partial(_tuned, engine))
    return seconds(partial(op_builder.build_all, [_gemm(engine, macros)() for macros in _variants()]))


def microseconds() -> dict[str, float]:
    x, weight, _ = _operands()
    calls = {engine: partial(_tuned(engine).linear, x, weight) for engine in ("nvrtc", "nvcc")}
    return clock.microseconds("cuda", 21, torch=partial(torch.matmul, x, weight.T), **calls)


def _cold(function: Callable[..., Any], *args: str) -> Any:
    with scratch() as folder:
        return in_new_process(function, *args, env=environment(folder, CUDA_CACHE_PATH=str(folder / "cuda")))


def run(device: str, quick: bool) -> Iterator[Result]:
    if not torch.version.cuda or (device == "cuda" and not _has_hopper()):
        return
    repeats, end = 1 if quick else 3, "to the first call" if _has_hopper() else "only the build"
    took = _cold(specializations)
    what = f"device op with CUB: each further specialisation, {end} (target: {_SPECIALIZATION_SECONDS} s)"
    yield Result(what, took["further"], took["first"], "s", "the first", took["first"] / _SPECIALIZATION_SECONDS)

    took = medians(repeats, **{name: partial(_cold, first_call, name) for name in ("ours", "cpp_extension")})
    yield Result(f"Hopper GEMM, {end}", took["ours"], took["cpp_extension"], "s", "torch's load_inline", 8)

    took = medians(repeats, **{name: partial(_cold, tuning, name) for name in ("nvrtc", "nvcc")})
    yield Result(f"Hopper GEMM: 16 variants, {end}", took["nvrtc"], took["nvcc"], "s", "a kernel op, through nvcc", 5)

    if _has_hopper():
        took = _cold(microseconds)
        yield Result("Hopper GEMM at 4,096³", took["nvrtc"], took["torch"], "µs", "torch.matmul", 0.8)
        yield Result("Hopper GEMM at 4,096³", took["nvrtc"], took["nvcc"], "µs", "itself, through nvcc", 0.98)
