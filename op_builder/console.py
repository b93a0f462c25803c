"""What op-builder tells the user while it works. All of it goes to stderr."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from op_builder.errors import OpBuilderWarning

if TYPE_CHECKING:
    from rich.progress import Progress

# What a stderr raises that is None, closed, broken, binary, or a logger's stand-in with only some of the methods.
_STREAM_ERRORS = (AttributeError, OSError, TypeError, ValueError)
_warned: set[str] = set()
_bar_in_use = threading.Lock()


def write(text: str) -> None:
    """No build fails because nobody listens."""
    with suppress(*_STREAM_ERRORS):
        try:
            sys.stderr.write(text)
        except UnicodeEncodeError:
            sys.stderr.write(text.encode("ascii", "backslashreplace").decode())
        sys.stderr.flush()


def say(line: str) -> None:
    write(f"op-builder: {line}\n")


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        with suppress(*_STREAM_ERRORS):
            warnings.warn(message, OpBuilderWarning, stacklevel=2)


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except _STREAM_ERRORS:
        return False


def _new_bar(title: str) -> Progress:
    from rich import progress as rich
    from rich.console import Console

    columns = rich.TextColumn("{task.description}", markup=False), rich.BarColumn(), rich.MofNCompleteColumn()
    bar = rich.Progress(
        *columns, rich.TimeElapsedColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    bar.add_task(title)
    return bar


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total) that draws a bar on a terminal. Nothing is drawn before its first call."""
    if not _is_terminal() or not _bar_in_use.acquire(blocking=False):
        yield lambda done, total: None
        return
    bars: list[Progress] = []

    def show(done: int, total: int) -> None:
        with suppress(*_STREAM_ERRORS):  # a terminal can hang up
            if not bars:
                bars.append(_new_bar(title))
                bars[0].start()
            bars[0].update(bars[0].task_ids[0], completed=done, total=total)

    try:
        yield show
    finally:
        with suppress(*_STREAM_ERRORS):
            for bar in bars:
                bar.stop()
        _bar_in_use.release()
