"""A seeded soak: processes load, edit and prune one op in one cache, and are killed at random.

Each load that returns must give the code of a source that was current at some moment of the call, and none may hang.
`python -m benchmarks.soak` runs 1,000 loads in 16 processes, with locks working and with locks refused.
"""

from __future__ import annotations

import argparse
import errno
import fcntl
import multiprocessing
import os
import random
import signal
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import NoReturn

import torch

import op_builder
from benchmarks.harness import scratch
from op_builder.store import eviction

HANG_SECONDS = 180
_SOURCE = """#include <op_builder/tensor.h>
#include "version.h"
void versions(op_builder::TensorView out) {{ out.data<int64_t>()[0] = {}, out.data<int64_t>()[1] = kHeader; }}
"""
_TEMPLATES = {"op.cpp": _SOURCE, "version.h": "constexpr int kHeader = {};\n"}


def _version(folder: Path, name: str) -> int:
    before, _, after = _TEMPLATES[name].format("\0").partition("\0")
    return int((folder / name).read_text().removeprefix(before).removesuffix(after))


def _edit(folder: Path, name: str) -> None:
    """Versions only rise, and every edit is backdated."""
    with (folder / "editing").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "next").write_text(_TEMPLATES[name].format(_version(folder, name) + 1))
        os.utime(folder / "next", (0, 0))
        (folder / "next").replace(folder / name)


def _record(folder: Path, event: str) -> None:
    with (folder / "events").open("a") as events:
        events.write(event.replace("\n", " | ") + "\n")


def _refuse_lock(*args: object) -> NoReturn:
    raise OSError(errno.ENOLCK, "No locks available")


def _work(folder: Path, seed: int, locks: bool) -> None:
    draw = random.Random(seed)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if not locks:
        fcntl.lockf = _refuse_lock
    op_builder.options.cache_dir, op_builder.options.launcher = folder / "cache", "none"
    while True:
        signal.alarm(HANG_SECONDS)
        try:
            if (action := draw.random()) < 0.03:
                _edit(folder, draw.choice(list(_TEMPLATES)))
                _record(folder, "edit")
            elif action < 0.06:
                eviction.prune(draw.choice([0, 50_000]))
                _record(folder, "prune")
            else:
                found, before = torch.zeros(2, dtype=torch.int64), [_version(folder, name) for name in _TEMPLATES]
                op_builder.load("soak", folder / "op.cpp", schemas=["versions(Tensor(a!) out) -> ()"]).versions(found)
                after = [_version(folder, name) for name in _TEMPLATES]
                is_current = all(
                    low <= got <= high for low, got, high in zip(before, found.tolist(), after, strict=True)
                )
                _record(folder, "load" if is_current else f"STALE: got {found.tolist()} between {before} and {after}")
        except Exception:
            _record(folder, f"ERROR: {traceback.format_exc()}")
        time.sleep(draw.uniform(0, 0.2))


def soak(processes: int, loads: int, seed: int, locks: bool) -> Counter[str]:
    """The count of each event. Those in capitals are faults."""
    draw, context = random.Random(seed), multiprocessing.get_context("fork")
    with scratch() as folder:
        for name, template in _TEMPLATES.items():
            (folder / name).write_text(template.format(0))
        _record(folder, "start")

        def start() -> multiprocessing.process.BaseProcess:
            worker = context.Process(target=_work, args=(folder, draw.getrandbits(32), locks))
            worker.start()
            return worker

        workers, events = [start() for _ in range(processes)], Counter[str]()
        try:
            while events["load"] < loads and not any(event[0].isupper() for event in events):
                time.sleep(draw.uniform(0, 1))
                for worker in workers:
                    if not worker.is_alive():
                        _record(folder, "HUNG" if worker.exitcode == -signal.SIGALRM else f"DIED: {worker.exitcode}")
                victim = draw.randrange(processes)
                workers[victim].kill()
                workers[victim].join()
                workers[victim] = start()
                _record(folder, "kill")
                events = Counter((folder / "events").read_text().splitlines())
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
            time.sleep(0.5)  # their compilers end with them, and must not write into a folder that is being removed
    return events


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("processes", 16), ("loads", 1000), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, faults = parser.parse_args(), 0
    for locks in (True, False):
        started, events = time.monotonic(), soak(**vars(arguments), locks=locks)
        print(f"locks {'working' if locks else 'refused'}, {time.monotonic() - started:.0f} s: {dict(events)}")
        faults += sum(event[0].isupper() for event in events)
    return int(faults > 0)


if __name__ == "__main__":
    raise SystemExit(main())
