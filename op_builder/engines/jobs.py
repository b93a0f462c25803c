"""How many compilers may run at once, shared by all builds in this process."""

from __future__ import annotations

import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from op_builder import files, options
from op_builder.errors import OpBuilderError
from op_builder.plan import Kind

CGROUPS, PROC = "/sys/fs/cgroup", "/proc"
_BYTES_PER_JOB: dict[Kind, int] = {"aten": 2 << 30, "stable": 1 << 30, "kernel": 1 << 29, "device": 1 << 28}

# Set by whoever runs builds on threads, since Ctrl-C reaches only the main one.
cancelled: ContextVar[threading.Event | None] = ContextVar("op_builder.cancelled", default=None)


def check_cancelled() -> None:
    if (event := cancelled.get()) and event.is_set():
        raise KeyboardInterrupt


def _text(*parts: str) -> str:
    with suppress(OSError):
        return os.fsdecode(files.read(os.path.join(*parts)))
    return ""


def _cgroups() -> list[str]:
    """This process's cgroups, in either version, and their ancestors, whose limits bind it too."""
    found = [CGROUPS]
    for controllers, path in re.findall(r"^\d+:(.*?):(/.*)$", _text(PROC, "self", "cgroup"), re.MULTILINE):
        names = path.strip("/").split("/")
        found += [os.path.join(CGROUPS, controllers, *names[:depth]) for depth in range(len(names) + 1)]
    return found


def _cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups():
        quota = (
            _text(group, "cpu.max") or _text(group, "cpu.cfs_quota_us") + _text(group, "cpu.cfs_period_us")
        ).split()
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def _free_memory() -> float:
    free = [int(kb) * 1024 for kb in re.findall(r"MemAvailable:\s+(\d+)", _text(PROC, "meminfo"))]
    for group in _cgroups():
        limit = (_text(group, "memory.max") or _text(group, "memory.limit_in_bytes")).strip()
        if limit.isdecimal():
            # The page cache gives way under pressure, so only anonymous memory counts as used.
            used = re.findall(r"^(?:anon|total_rss) (\d+)", _text(group, "memory.stat"), re.MULTILINE)
            free.append(int(limit) - sum(map(int, used)))
    return min(free, default=math.inf)


def limit(kind: Kind) -> int:
    if options.parallel_workers:
        return options.parallel_workers
    if stated := os.environ.get("MAX_JOBS", "").strip():
        if not stated.isdecimal() or not int(stated):
            raise OpBuilderError(f"MAX_JOBS is {stated!r}; expected a whole number, 1 or more.")
        return int(stated)
    return max(1, int(min(_cores(), _free_memory() / _BYTES_PER_JOB[kind])))


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.busy, self.changed = 0, threading.Condition()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


@contextmanager
def slots(kind: Kind, wanted: int) -> Iterator[int]:
    """Wait for a free job slot, then take as many as are free and wanted."""
    most = limit(kind)
    with _pool.changed:
        while not _pool.changed.wait_for(lambda: _pool.busy < most, 0.1):
            check_cancelled()
        taken = max(1, min(wanted, most - _pool.busy))
        _pool.busy += taken
    try:
        yield taken
    finally:
        with _pool.changed:
            _pool.busy -= taken
            _pool.changed.notify_all()
