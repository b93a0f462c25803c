"""`report --check`: build a small kernel op from nothing, load it and, where there is a device, run it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping

from op_builder import options
from op_builder.accelerator import runtime
from op_builder.accelerator.base import Accelerator
from op_builder.builders.base import OpBuilder
from op_builder.store import cache
from op_builder.tuning.tuner import device_of

_ON_GPU = """#include <op_builder/tensor.h>
__global__ void add(float* x) { x[threadIdx.x] += threadIdx.x; }
void probe(op_builder::TensorView x) { add<<<1, 4, 0, op_builder::stream(x)>>>(x.data<float>()); }
"""
_SOURCES = {
    ".cpp": """#include <op_builder/tensor.h>
void probe(op_builder::TensorView x) { for (int i = 0; i < 4; ++i) x.data<float>()[i] += i; }
""",
    ".cu": _ON_GPU,
    ".hip": _ON_GPU,
    ".sycl": """#include <op_builder/sycl.h>
void probe(op_builder::TensorView x) {
  op_builder::stream(x).parallel_for(4, [data = x.data<float>()](sycl::id<1> i) { data[i] += i[0]; });
}
""",
}


class _Probe(OpBuilder):
    def __init__(self, accelerator: Accelerator) -> None:
        # A new name, so that no earlier check in this process stands in for this one.
        super().__init__(f"probe_{os.urandom(4).hex()}")
        self._BACKEND = accelerator.name

    def generated_sources(self) -> Mapping[str, str]:
        suffix = next(iter(self._accelerator().device_suffixes), ".cpp")
        return {f"probe{suffix}": _SOURCES[suffix]}

    def schemas(self) -> Iterable[str]:
        return ["probe(Tensor(a!) x) -> ()"]

    def default_targets(self) -> Iterable[str]:
        return self._accelerator().shipping_targets[:1]


def run(accelerator: Accelerator) -> tuple[bool, str]:
    """Whether it passed, and what was done or went wrong."""
    probe, started = _Probe(accelerator), time.perf_counter()
    try:
        # In a cache of its own within the real one, so that nothing is reused and that disk is what gets tested.
        with (
            cache.workspace() as folder,
            options.override(cache_dir=folder, jit=True, launcher="none", remote_cache=None),
        ):
            device = device_of(accelerator)
            if not device:
                probe.build()
                return True, f"compiled and linked in {time.perf_counter() - started:.1f} s; no device to run on"
            values = runtime.torch().ones(4, device=device)
            probe.jit_load().probe(values)
    except RuntimeError as error:
        return False, str(error).rpartition(" The full log is")[0] or str(error)
    if values.tolist() != [1, 2, 3, 4]:
        return False, f"the probe gave {values.tolist()}; expected [1, 2, 3, 4]"
    return True, f"compiled, loaded and ran on {device} in {time.perf_counter() - started:.1f} s"
