"""apply_token_bitmask_inplace against xgrammar's kernels, with a vocabulary of 128,256."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import clock
from benchmarks.harness import Result, medians
from op_builder import ops
from op_builder.tuning.measure import median_ms

VOCAB = 128_256


def _mask(pattern: str, rows: int, device: str) -> torch.Tensor:
    torch.manual_seed(0)
    words = torch.randint(-(2**31), 2**31, (rows, VOCAB // 32), dtype=torch.int32, device=device)
    if pattern == "random":
        return words
    return words.masked_fill_(torch.rand(words.shape, device=device) > 0.01, 0 if pattern == "few allowed" else -1)


def _xgrammar(device: str) -> Callable[..., None]:
    if device == "cpu":
        import xgrammar

        return partial(xgrammar.apply_token_bitmask_inplace, backend="cpu")
    # Its CUDA kernel, which beats its default Triton one.
    module = Path(find_spec("xgrammar").origin).parent / "kernels" / "apply_token_bitmask_inplace_cuda.py"
    return runpy.run_path(str(module))["apply_token_bitmask_inplace_cuda"]


def run(device: str, quick: bool) -> Iterator[Result]:
    if not find_spec("xgrammar"):
        print("xgrammar is not installed, so the bitmask is not timed.", file=sys.stderr)
        return
    kernels = {"ours": ops.apply_token_bitmask_inplace, "peer": _xgrammar(device)}
    dtype, sizes = (torch.float32, [64]) if device == "cpu" else (torch.bfloat16, [1, 64, 4096])
    for rows in sizes:
        for pattern in ("random", "few allowed", "few banned"):
            logits, mask = torch.randn(rows, VOCAB, device=device, dtype=dtype), _mask(pattern, rows, device)
            results = [logits.clone() for _ in kernels]
            for kernel, result in zip(kernels.values(), results, strict=True):
                kernel(result, mask)
            assert torch.equal(*results)
            works = {name: partial(kernel, logits, mask) for name, kernel in kernels.items()}
            target = 8 if device == "cpu" else 2 if (rows, pattern) == (4096, "few banned") else 1 / 1.05
            what = f"bitmask, {rows} × {str(dtype)[6:]}, {pattern}"
            yield Result(what, *clock.microseconds(device, 7, **works).values(), "µs", "xgrammar", target)
            if device == "cuda":
                took = medians(3, **{name: partial(median_ms, work, logits.device) for name, work in works.items()})
                yield Result(f"{what}, kernel only", 1000 * took["ours"], 1000 * took["peer"], "µs", "xgrammar")
