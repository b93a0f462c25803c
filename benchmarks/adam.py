"""FusedAdam against the faster of torch's fused AdamW and DeepSpeed's Adam."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.harness import Result, environment, in_new_process, medians, scratch, seconds


def _optimizer_class(name: str, device: str) -> Any:
    if name == "ours":
        from op_builder import ops

        return ops.FusedAdam
    if name == "torch":
        return partial(torch.optim.AdamW, fused=True)
    from deepspeed.ops import adam

    return adam.FusedAdam if device == "cuda" else adam.DeepSpeedCPUAdam


def _parameters(count: int, size: int, device: str, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    made = [torch.nn.Parameter(torch.randn(size, device=device, dtype=dtype)) for _ in range(count)]
    for parameter in made:
        parameter.grad = torch.randn_like(parameter)
    return made


def _wall_ms(work: Any, device: str, times: int = 1) -> float:
    """With the host's share, which is most of a step over small tensors."""
    wait = torch.get_device_module(device).synchronize
    wait()
    return 1000 * seconds(lambda: ([work() for _ in range(times)], wait())) / times


def first_use(name: str, device: str) -> float:
    """From making the optimizer to the end of its first step. Any optimizer's first use imports Dynamo; not counted."""
    parameters = _parameters(1, 4096, device)
    torch.optim.SGD(parameters)
    if name != "ours":
        _optimizer_class(name, device)
    return _wall_ms(lambda: _optimizer_class(name, device)(parameters).step(), device) / 1000


def steps(device: str) -> list[Result]:
    large = (8, 8 << 20) if device == "cpu" else (32, 8 << 20)
    cases = [(*large, torch.float32, 1), (*large, torch.bfloat16, 1), (2000, 4096, torch.float32, 2)]
    results = []
    for count, size, dtype, target in cases:
        parameters = _parameters(count, size, device, dtype)
        optimizers = {name: _optimizer_class(name, device)(parameters) for name in ("ours", "torch", "DeepSpeed")}
        times = 1 if device == "cpu" else 10
        timings = {name: partial(_wall_ms, each.step, device, times) for name, each in optimizers.items()}
        medians(2, **timings)
        took = medians(15, **timings)
        peer = min(("torch", "DeepSpeed"), key=took.__getitem__)
        what = f"Adam step, {count:,} × {size:,} {str(dtype)[6:]}"
        results.append(
            Result(what, took["ours"], took[peer], "ms", peer, None if (device, target) == ("cpu", 2) else target)
        )
        if device == "cuda" and (count, dtype) == (large[0], torch.float32):
            source, copy = torch.randn(2, count * size * 7 // 2, device=device)  # the 28 bytes a value of a step
            floor = medians(5, copy=partial(_wall_ms, partial(copy.copy_, source), device, times))["copy"]
            results.append(Result(what, took["ours"], floor, "ms", "a copy of as many bytes", 0.9))
    return results


def run(device: str, quick: bool) -> Iterator[Result]:
    with scratch() as top:
        # DeepSpeed's CUDA builder is given the architecture, as the other peers are.
        arch = {"TORCH_CUDA_ARCH_LIST": "{}.{}".format(*torch.cuda.get_device_capability())} if device == "cuda" else {}
        env = environment(top / "cache", DS_ACCELERATOR=device, **arch)

        def cold(name: str) -> float:
            shutil.rmtree(top / "cache", ignore_errors=True)
            os.mkdir(top / "cache")
            return in_new_process(first_use, name, device, env=env)

        took = medians(3, ours=partial(cold, "ours")) | medians(1 if quick else 3, peer=partial(cold, "DeepSpeed"))
        yield Result("Adam, first use", took["ours"], took["peer"], "s", "DeepSpeed", 10)
        yield from (Result(*row) for row in in_new_process(steps, device, env=env))
