"""Locks that spare duplicate builds. No result depends on them, so one that fails or is held too long is passed by.

They are POSIX record locks: the kernel frees them when their process dies, NFS honours them, and unlike `flock`
a forked child does not inherit them. They belong to a process, so its threads take a plain lock first.
"""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from op_builder import console, files, options

_POLL_SECONDS = 0.02
_threads: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_threads.clear)


def _try(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


@contextmanager
def held(key: str, what: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    deadline = time.monotonic() + (options.build_timeout or float("inf"))
    with ExitStack() as stack:
        in_process = _threads.setdefault(key, threading.Lock())
        while not in_process.acquire(timeout=_POLL_SECONDS):
            on_wait()
        stack.callback(in_process.release)
        with suppress(OSError):
            descriptor = files.opener(os.path.join(files.cache_folder("locks"), key), os.O_RDWR | os.O_CREAT)
            stack.callback(os.close, descriptor)
            announced = b""
            while not _try(descriptor) and time.monotonic() < deadline:
                if not announced and (announced := os.pread(descriptor, 300, 0).strip()):
                    console.say(f"waiting for {os.fsdecode(announced)}, which is {what}")
                on_wait()
                time.sleep(_POLL_SECONDS)
            os.pwrite(descriptor, os.fsencode(f"process {os.getpid()} on {os.uname().nodename}".ljust(300)), 0)
        yield
