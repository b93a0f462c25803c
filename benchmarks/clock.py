"""Timing calls as a user would: by the wall clock, over many of them, with the host's share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness import medians, seconds

Work = Callable[[], object]
_ROUND_SECONDS = 0.01


def _seconds_each(work: Work, device: str, calls: int) -> float:
    def run() -> None:
        for _ in range(calls):
            work()
        wait()

    wait = torch.get_device_module(device).synchronize
    wait()
    return seconds(run) / calls


def microseconds(device: str, rounds: int, **contenders: Work) -> dict[str, float]:
    """Each one's median time for a call. They take turns, after a warm-up."""
    timings = {}
    for name, work in contenders.items():
        _seconds_each(work, device, 2)
        calls = round(_ROUND_SECONDS / _seconds_each(work, device, 3))
        timings[name] = partial(_seconds_each, work, device, max(calls, 1 if device == "cpu" else 10))
    return {name: 1e6 * took for name, took in medians(rounds, **timings).items()}


def kernel_microseconds(work: Work) -> float:
    """A call's time on the GPU alone, by events. The GPU is kept busy until the host has queued all of it."""
    filler = torch.empty(2**30, dtype=torch.uint8, device="cuda")

    def measure() -> float:
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(100):
            filler.zero_()
        before.record()
        work()
        after.record()
        after.synchronize()
        return 1000 * before.elapsed_time(after)

    return medians(5, kernels=measure)["kernels"]
