"""FusedAdam against torch's fused AdamW and DeepSpeed's Adam."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import clock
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


def first_use(name: str, device: str) -> float:
    """From making the optimizer to the end of its first step. Any optimizer's first use imports Dynamo; not counted."""
    parameters = _parameters(1, 4096, device)
    torch.optim.SGD(parameters)
    if name != "ours":
        _optimizer_class(name, device)
    return seconds(lambda: (_optimizer_class(name, device)(parameters).step(), parameters[0][0].item()))


def steps(device: str) -> list[Result]:
    peers = ("torch", "DeepSpeed") if find_spec("deepspeed") else ("torch",)
    large = (8, 8 << 20) if device == "cpu" else (32, 8 << 20)
    cases = [(*large, torch.float32), (*large, torch.bfloat16), (2000, 4096, torch.float32)]
    results = []
    for count, size, dtype in cases:
        parameters = _parameters(count, size, device, dtype)
        works = {name: _optimizer_class(name, device)(parameters).step for name in ("ours", *peers)}
        what, is_large = f"Adam step, {count:,} × {size:,} {str(dtype)[6:]}", count == large[0]
        if device == "cuda" and is_large and dtype == torch.float32:
            source, copy = torch.randn(2, count * size * 7 // 2, device=device)  # the 28 bytes a value of a step
            works["a copy of as many bytes"] = partial(copy.copy_, source)
        took = {name: each / 1000 for name, each in clock.microseconds(device, 11, **works).items()}
        targets = {"torch": 4 if device == "cuda" and not is_large else 1, "a copy of as many bytes": 0.9}
        results += [Result(what, took["ours"], took[name], "ms", name, targets.get(name, 1)) for name in list(took)[1:]]
        if device == "cuda" and not is_large:
            kernels = (clock.kernel_microseconds(works[name]) / 1000 for name in ("ours", "torch"))
            results.append(Result(f"{what}, kernels only", *kernels, "ms", "torch"))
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

        if not find_spec("deepspeed"):
            print("DeepSpeed is not installed, so Adam is timed against torch alone.", file=sys.stderr)
            yield from steps(device)
            return
        took = medians(3, ours=partial(cold, "ours")) | medians(1 if quick else 3, peer=partial(cold, "DeepSpeed"))
        yield Result("Adam, first use", took["ours"], took["peer"], "s", "DeepSpeed", 10)
        yield from (Result(*row) for row in in_new_process(steps, device, env=env))
