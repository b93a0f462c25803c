"""rms_norm against torch's, and what tuning it gains and costs."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import torch

from benchmarks.harness import Result, environment, in_new_process, medians, scratch, seconds
from op_builder import ops, options
from op_builder.ops import normalization
from op_builder.tuning import features, learn, workflow
from op_builder.tuning.measure import median_ms


def _inputs(rows: int, width: int, device: str, dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(size, device=device, dtype=dtype) for size in ((rows, width), width))


def _torch_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def _on_gpu() -> Iterator[Result]:
    ours, peers = [], []
    for rows, width in itertools.product((1, 16, 256, 4096, 65536), (128, 512, 2048, 4096, 8192, 16384)):
        x, weight = _inputs(rows, width, "cuda")
        torch.compiler.reset()
        norms = {"ours": ops.rms_norm, "eager": _torch_norm, "compiled": torch.compile(_torch_norm, dynamic=False)}
        took = {name: 1000 * median_ms(partial(norm, x, weight), x.device) for name, norm in norms.items()}
        ours.append(took["ours"])
        peers.append(min(took["eager"], took["compiled"]))
        if rows == 65536 and width in (4096, 16384):
            floor = 1000 * median_ms(partial(torch.empty_like(x).copy_, x), x.device)
            yield Result(f"rms_norm, 65,536 × {width:,} bfloat16", took["ours"], floor, "µs", "a copy", 0.85)
    what = "rms_norm, geometric mean of 30 shapes"
    yield Result(what, geometric_mean(ours), geometric_mean(peers), "µs", "the faster of eager and compiled", 1)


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
    if device == "cuda":
        with scratch() as top:
            took = in_new_process(tune_once, env=environment(top))
            yield Result("tuning 16 variants from an empty cache", took, 15, "s", "the limit", 1)
            # In another cache, or that winner would stand in for the heuristic.
            with options.override(cache_dir=top / "untuned"):
                yield from _on_gpu()
                yield from _heuristic()
    else:
        for (rows, width), dtype in itertools.product(((16, 4096), (2048, 4096)), (torch.float32, torch.bfloat16)):
            x, weight = _inputs(rows, width, device, dtype)
            norms = {"ours": ops.rms_norm, "peer": _torch_norm}
            took = medians(
                3, **{name: partial(median_ms, partial(norm, x, weight), x.device) for name, norm in norms.items()}
            )
            what = f"rms_norm, {rows:,} × {width:,} {str(dtype)[6:]}"
            yield Result(what, 1000 * took["ours"], 1000 * took["peer"], "µs", "torch, eager", 2)
