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
    """The time that a call's kernels take on the GPU, by the profiler, without the gaps between them."""
    work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(10):
            work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.events() if not event.is_user_annotation) / 10
