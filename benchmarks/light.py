"""First builds with light headers, over the extensions of the differential suite, and the cost of a call."""

from __future__ import annotations

import importlib
import os
import statistics
import sys
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import Result, environment, in_new_process, medians, scratch
from tests.light import suite_cpu, suite_cuda
from tests.light.extension import Extension

_PEER = "torch.utils.cpp_extension"
_ALLOCATES = """
torch::Tensor twice(torch::Tensor x) {
  TORCH_CHECK(x.is_contiguous() && x.dim() == 1, "expected a vector");
  auto out = torch::empty({x.size(0)}, x.options());
  const float* from = x.data_ptr<float>();
  float* to = out.data_ptr<float>();
  for (int64_t i = 0; i < x.numel(); ++i) to[i] = 2 * from[i];
  return out;
}"""
# A glance at the source shows that the first needs torch's headers. Only the compilers can tell that of the second.
_FALLING_BACK = {
    "seen at once": 'void bind(py::module m) { struct S {}; py::class_<S>(m, "S"); }',
    "found by compiling": "bool shared(torch::Tensor a, torch::Tensor b) { return a.is_alias_of(b); }",
}
_FALLBACKS = [Extension(how, list, _ALLOCATES + more, functions=("twice",)) for how, more in _FALLING_BACK.items()]
_EXTENSIONS = {each.name: each for each in (*suite_cpu.SUITE, *suite_cuda.SUITE, *_FALLBACKS)}


def build_seconds(loader: str, name: str, folder: str) -> float:
    started = time.perf_counter()
    _EXTENSIONS[name].build(importlib.import_module(loader), Path(folder), "measured")
    return time.perf_counter() - started


def _first_builds(extension: Extension) -> tuple[float, float]:
    """Ours and then torch's, each from an empty cache in a new process."""
    took = []
    for loader in ("op_builder", _PEER):
        variables = {"OP_BUILDER_LIGHT_HEADERS": "1"}
        if extension.cuda and loader == _PEER:  # or its time would include starting CUDA
            variables["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
        with scratch() as folder:
            env = environment(folder / "cache", **variables)
            took.append(in_new_process(build_seconds, loader, extension.name, folder, env=env))
    print(f"  {extension.name}: {took[0]:.2f} s, cpp_extension {took[1]:.1f} s", file=sys.stderr, flush=True)
    return took[0], took[1]


def call_microseconds() -> dict[str, float]:
    """With -O3, where torch's headers inline what light headers call."""
    build = {"cpp_sources": _ALLOCATES, "functions": ["twice"], "extra_cflags": ["-O3"]}
    ours, peer = (importlib.import_module(each).load_inline("twice", **build) for each in ("op_builder", _PEER))
    x = torch.ones(4)

    def timed(module: object) -> float:
        return timeit.timeit("twice(x)", number=10_000, globals={"twice": module.twice, "x": x}) * 100

    return medians(51, ours=partial(timed, ours), peer=partial(timed, peer))


def run(device: str, quick: bool) -> Iterator[Result]:
    suite = suite_cuda.SUITE if device == "cuda" else suite_cpu.SUITE[:: 4 if quick else 1]
    fallbacks = _FALLBACKS if device == "cpu" else []
    # A build runs up to two compilers at once, so this leaves each of them a core.
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2 - 1)) as pool:
        took = list(pool.map(_first_builds, [*fallbacks, *suite]))
    ours, peer = (statistics.median(each) for each in zip(*took[len(fallbacks) :], strict=True))
    yield Result(f"light headers, first build, median of {len(suite)}", ours, peer, "s", "cpp_extension", 8)
    for extension, pair in zip(fallbacks, took, strict=False):
        yield Result(f"light headers, a fallback {extension.name}", *pair, "s", "cpp_extension", 0.8)
    if device == "cpu":
        with scratch() as folder:
            call = in_new_process(call_microseconds, env=environment(folder, OP_BUILDER_LIGHT_HEADERS="1"))
        yield Result("light headers, a call that allocates", call["ours"], call["peer"], "µs", "cpp_extension", 0.8)
