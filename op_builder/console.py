"""What op-builder tells the user while it works. All of it goes to stderr."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from op_builder.errors import OpBuilderWarning

if TYPE_CHECKING:
    from rich.progress import Progress

_warned: set[str] = set()
_bar_in_use = threading.Lock()


def say(line: str) -> None:
    sys.stderr.write(f"op-builder: {line}\n")
    sys.stderr.flush()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, OpBuilderWarning, stacklevel=2)


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total) that draws a bar on a terminal. Nothing is drawn before its first call."""
    if not sys.stderr.isatty() or not _bar_in_use.acquire(blocking=False):
        yield lambda done, total: None
        return
    bars: list[Progress] = []

    def show(done: int, total: int) -> None:
        if not bars:
            from rich import progress as rich
            from rich.console import Console

            columns = rich.TextColumn("{task.description}", markup=False), rich.BarColumn(), rich.MofNCompleteColumn()
            bar = rich.Progress(
                *columns, rich.TimeElapsedColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
            )
            bar.add_task(title, total=total)
            bar.start()
            bars.append(bar)
        bars[0].update(bars[0].task_ids[0], completed=done, total=total)

    try:
        yield show
    finally:
        for bar in bars:
            bar.stop()
        _bar_in_use.release()
