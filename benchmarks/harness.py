"""What the benchmarks share: results, new processes, and timing."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

REPO = Path(__file__).resolve().parent.parent
EXAMPLES = REPO / "examples"
TIMEOUT_SECONDS = 900
_SET_PARENT_DEATH_SIGNAL, _libc = 1, ctypes.CDLL(None)


class Result(NamedTuple):
    """`ours` and `peer` are costs, so a ratio above 1 is a win. A `target` is the least ratio that was aimed for."""

    what: str
    ours: float
    peer: float
    unit: str
    peer_name: str
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.peer / self.ours if self.ours else float("inf")

    def row(self) -> str:
        verdict = (
            "" if self.target is None else f"{self.target:.3g}×, {'met' if self.ratio >= self.target else 'MISSED'}"
        )
        ours, peer = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (self.ours, self.peer))
        ratio = f"{self.ratio:,.0f}×" if self.ratio >= 100 else f"{self.ratio:.3g}×"
        return f"| {self.what} | {ours} {self.unit} | {self.peer_name} | {peer} {self.unit} | {ratio} | {verdict} |"


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="op-builder-benchmark-") as folder:
        yield Path(folder)


def environment(cache: Path, **more: str) -> dict[str, str]:
    """Every tool's cache is in `cache`. No tool gets ccache, and all get their compiled Python files."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("OP_BUILDER_", "PYTHONDONTWRITE"))}
    return {
        **variables,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")])),
        "TORCH_EXTENSIONS_DIR": str(cache),
        "OP_BUILDER_LAUNCHER": "none",
        "TORCH_NO_COMPILER_WRAPPER": "1",
        **more,
    }


def end_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends, however it ends."""
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def start(words: Sequence[str], env: Mapping[str, str] | None = None) -> subprocess.Popen[str]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(words, env=env, text=True, start_new_session=True, preexec_fn=end_with_parent, **pipes)


def finish(process: subprocess.Popen[str]) -> subprocess.CompletedProcess[str]:
    """Raises unless it succeeds in time. Its children, such as a peer's compilers, end with it."""
    try:
        out, err = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise RuntimeError(f"{process.args} failed:\n{out[-2000:]}{err[-4000:]}")
    return subprocess.CompletedProcess(process.args, 0, out, err)


def run(words: Sequence[str], env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    return finish(start(words, env))


def command(function: Callable[..., Any], *args: object) -> list[str]:
    call = (
        f"import json, sys, torch, {function.__module__} as m; print(json.dumps(m.{function.__name__}(*sys.argv[1:])))"
    )
    return [sys.executable, "-c", call, *map(str, args)]


def in_new_process(function: Callable[..., Any], *args: object, env: Mapping[str, str]) -> Any:
    """Call a module's function, with its arguments as text, after `import torch`."""
    return json.loads(run(command(function, *args), env).stdout.splitlines()[-1])


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(repeats: int, **measures: Callable[[], float]) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(repeats)]
    return {name: statistics.median(each[name] for each in rounds) for name in measures}
