"""Several builds at once, under one job limit."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import TypeVar

from op_builder import console
from op_builder.engines import jobs

T = TypeVar("T")


def run_all(title: str, tasks: Sequence[Callable[[], T]]) -> list[Future[T]]:
    """Run every task to its end, with the caller's options. Ctrl-C ends them all."""
    cancelled = threading.Event()

    def run(task: Callable[[], T]) -> T:
        jobs.cancelled.set(cancelled)
        jobs.check_cancelled()
        return task()

    with ThreadPoolExecutor(jobs.limit("kernel")) as pool, console.progress(title) as show:
        try:
            futures = [pool.submit(contextvars.copy_context().run, run, task) for task in tasks]
            for done, _ in enumerate(as_completed(futures), 1):
                show(done, len(futures))
        except BaseException:
            cancelled.set()
            raise
    return futures
