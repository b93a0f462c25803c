"""A seeded soak: threads of many processes load, call, specialise, edit and prune one op, and are killed at random.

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
import threading
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import NoReturn

import torch

import op_builder
from benchmarks.harness import end_with_parent, scratch
from op_builder.live.variants import Outdated
from op_builder.store import eviction

HANG_SECONDS = 180
# Whatever the number of loads, about this many edits fall among them, and half as many prunes.
_EDITS, _THREADS = 20, 3
_SOURCE = """#include <op_builder/tensor.h>
#include "version.h"
void versions(op_builder::TensorView out) {{
  int64_t* found = out.data<int64_t>();
  found[0] = {}, found[1] = kHeader, found[2] = SIZE;
}}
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


def _builder(folder: Path, is_specialised: bool) -> op_builder.OpBuilder:
    class Plain(op_builder.CPUOpBuilder):
        ROOT = folder

        def sources(self) -> list[str]:
            return ["op.cpp"]

        def schemas(self) -> list[str]:
            return ["versions(Tensor(a!) out) -> ()"]

        def defines(self) -> dict[str, object]:
            return {"SIZE": 3}

    class Specialised(Plain):
        def specialize(self, op: str, out: torch.Tensor) -> dict[str, object]:
            return {"SIZE": len(out)}

    return Specialised("specialised") if is_specialised else Plain("plain")


def _load_and_call(folder: Path, draw: random.Random) -> str:
    """Other threads reload the op between these calls. Each must be of its own set, and no older than the load."""
    builder = _builder(folder, is_specialised := draw.random() < 0.3)
    before = [_version(folder, name) for name in _TEMPLATES]
    ops = op_builder.lazy(builder) if draw.random() < 0.2 else builder.load()
    for call in (ops.versions, ops.versions.op, ops.versions):
        found = torch.zeros(draw.choice([3, 4]) if is_specialised else 3, dtype=torch.int64)
        try:
            call(found)
        except Outdated:
            return "refused a set after an edit"
        *versions, size = found[:3].tolist()
        after = [_version(folder, name) for name in _TEMPLATES]
        is_current = all(low <= got <= high for low, got, high in zip(before, versions, after, strict=True))
        if not is_current or size != len(found):
            return f"WRONG: got {found.tolist()} between {before} and {after}"
    return "load"


def _keep_working(folder: Path, draw: random.Random, change_rate: float) -> None:
    while True:
        deadline = threading.Timer(HANG_SECONDS, os.kill, (os.getpid(), signal.SIGALRM))
        deadline.start()
        try:
            if (action := draw.random()) < change_rate:
                _edit(folder, draw.choice(list(_TEMPLATES)))
                _record(folder, "edit")
            elif action < 1.5 * change_rate:
                eviction.prune(draw.choice([0, 50_000]))
                _record(folder, "prune")
            else:
                _record(folder, _load_and_call(folder, draw))
        except Exception:
            _record(folder, f"ERROR: {traceback.format_exc()}")
        deadline.cancel()


def _work(folder: Path, seed: int, locks: bool, change_rate: float) -> None:
    end_with_parent()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if not locks:
        fcntl.lockf = _refuse_lock
    op_builder.options.cache_dir, op_builder.options.launcher = folder / "cache", "none"
    for number in range(1, _THREADS):
        threading.Thread(target=_keep_working, args=(folder, random.Random(seed + number), change_rate)).start()
    _keep_working(folder, random.Random(seed), change_rate)


def soak(processes: int, loads: int, seed: int, locks: bool) -> Counter[str]:
    """The count of each event. Those in capitals are faults."""
    draw, context = random.Random(seed), multiprocessing.get_context("fork")
    with scratch() as folder:
        for name, template in _TEMPLATES.items():
            (folder / name).write_text(template.format(0))
        _record(folder, "start")

        def start() -> multiprocessing.process.BaseProcess:
            worker = context.Process(
                target=_work, args=(folder, draw.getrandbits(32), locks, min(_EDITS / loads, 0.03))
            )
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
