"""rms_norm against torch's, and what tuning it gains and costs."""

from __future__ import annotations

import itertools
import os
import random
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from unittest import mock

import torch

from benchmarks import clock
from benchmarks.harness import Result, environment, in_new_process, scratch, seconds
from op_builder import files, ops, options
from op_builder.ops import normalization
from op_builder.tuning import features, learn, workflow
from op_builder.tuning.measure import median_ms


def _inputs(rows: int, width: int, device: str, dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(size, device=device, dtype=dtype) for size in ((rows, width), width))


def _torch_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


_NORMS = {"ours": ops.rms_norm, "eager": _torch_norm}


def _both_ways(norm: Callable[..., torch.Tensor], x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> None:
    torch.autograd.grad(norm(x, weight), (x, weight), grad)


def _one_shape(
    rows: int, width: int, device: str, dtype: torch.dtype, forward_target: float, backward_target: float | None
) -> Iterator[Result]:
    inputs, what = _inputs(rows, width, device, dtype), f"{rows:,} × {width:,} {str(dtype)[6:]}"
    took = clock.microseconds(device, 15, **{name: partial(norm, *inputs) for name, norm in _NORMS.items()})
    yield Result(f"rms_norm, {what}", *took.values(), "µs", "torch, eager", forward_target)
    grad, leaves = torch.randn_like(inputs[0]), [each.requires_grad_() for each in inputs]
    works = {name: partial(_both_ways, norm, *leaves, grad) for name, norm in _NORMS.items()}
    what = f"rms_norm with its backward, {what}"
    yield Result(what, *clock.microseconds(device, 15, **works).values(), "µs", "torch, eager", backward_target)
    if device == "cuda":
        yield Result(f"{what}, kernels only", *map(clock.kernel_microseconds, works.values()), "µs", "torch, eager")


def _grid(quick: bool) -> Iterator[Result]:
    by_clock, ours, peers = [], [], []
    for rows, width in itertools.product((1, 16, 256, 4096, 65536), (128, 512, 2048, 4096, 8192, 16384)):
        x, weight = _inputs(rows, width, "cuda")
        works = {name: partial(norm, x, weight) for name, norm in _NORMS.items()}
        what = f"rms_norm, the worst of 30 shapes ({rows:,} × {width:,})"
        by_clock.append(Result(what, *clock.microseconds("cuda", 5, **works).values(), "µs", "torch, eager", 1))
        if not quick:
            torch.compiler.reset()
            works["compiled"] = partial(torch.compile(_torch_norm, dynamic=False), x, weight)
        own, *others = (1000 * median_ms(work, x.device) for work in works.values())
        ours.append(own)
        peers.append(min(others))
        if rows == 65536 and width in (4096, 16384):
            floor = 1000 * median_ms(partial(torch.empty_like(x).copy_, x), x.device)
            yield Result(f"rms_norm, 65,536 × {width:,} bfloat16, kernel only", own, floor, "µs", "a copy", 0.85)
    yield min(by_clock, key=lambda result: result.ratio)
    what, peer = "rms_norm, geometric mean of 30 shapes", "the faster of eager and compiled"
    means = geometric_mean(each.ours for each in by_clock), geometric_mean(each.peer for each in by_clock)
    yield Result(what, *means, "µs", "torch, eager", 1)
    means = geometric_mean(ours), geometric_mean(peers)
    yield Result(f"{what}, kernel only", *means, "µs", "torch, eager" if quick else peer, 1)


def _heuristic() -> Iterator[Result]:
    """On shapes drawn afresh, which the shipped heuristic was neither trained nor judged on."""
    draw, shapes = random.Random(1), []
    calls = [_inputs(round(2 ** draw.uniform(0, 15)), 8 * round(2 ** draw.uniform(4, 11)), "cuda") for _ in range(40)]
    router = workflow.policy_of(normalization.RmsNormGPU(), (*calls[0], 1e-6))[0]
    contexts = [features.context_of(router.space.features(*call, 1e-6)) for call in calls]
    picks = {str(context): router.known(context, calls[0][0].device)[0] for context in contexts}
    for call, context in zip(calls, contexts, strict=True):
        shapes.append(learn.Shape(context, router.measure((*call, 1e-6), context)))
    single = learn.best_single(shapes, list(router.space.choices))
    for what, choose, target in (
        ("the shipped heuristic", lambda context: picks[str(context)], 1 / 1.03),
        (f"the best single variant ({single})", lambda context: single, None),
    ):
        yield Result(
            f"{what}, 40 new shapes", 100 * (1 + learn.regret(shapes, choose)), 100, "%", "the best variant", target
        )


def tune_once() -> float:
    inputs = _inputs(4096, 4096, "cuda")
    with options.override(autotune=True):
        return seconds(lambda: ops.rms_norm(*inputs).sum().item())


def run(device: str, quick: bool) -> Iterator[Result]:
    if device == "cpu":
        for (rows, width), dtype in itertools.product(((4, 512), (2048, 4096)), (torch.float32, torch.bfloat16)):
            yield from _one_shape(rows, width, device, dtype, 2, 1)
        return
    # Not an override, under which each call of a tuned op takes a longer way.
    with scratch() as top, mock.patch.dict(os.environ, OP_BUILDER_CACHE_DIR=str(top)):
        took = in_new_process(tune_once, env=environment(top, OP_BUILDER_CACHE_DIR=str(top)))
        yield Result("tuning 16 variants from an empty cache", took, 15, "s", "the limit", 1)
        shutil.rmtree(top / files.ROOT_NAME / "tuning")  # or that winner would stand in for the heuristic
        yield from _one_shape(16, 4096, device, torch.bfloat16, 1.1, 1)
        yield from _one_shape(16384, 4096, device, torch.bfloat16, 1, 1.2)
        yield from _grid(quick)
        yield from _heuristic()
