"""Keeping loaded libraries from eviction, where the cache is on a network.

A local file lives on while a process has it mapped. A file server forgets it at once when another machine removes it,
and the process gets SIGBUS at its next page fault. So a process holds a shared lock on each entry that it has loaded
from there. It is a `flock`, which a forked child keeps, as it keeps the mapping.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from op_builder.store import cache
from op_builder.store.manifest import MANIFEST

_descriptors: dict[str, int] = {}


def pin(folder: str) -> None:
    """Keep an entry for as long as this process lives. This never waits, and needs no write access."""
    if folder in _descriptors or not cache.is_on_network(folder):
        return
    with suppress(OSError):
        _descriptors[folder] = os.open(os.path.join(folder, MANIFEST), os.O_RDONLY)
        fcntl.flock(_descriptors[folder], fcntl.LOCK_SH | fcntl.LOCK_NB)


@contextmanager
def excluded(folder: str) -> Iterator[bool]:
    """Yields whether nobody has the entry pinned, and keeps it so meanwhile."""
    with ExitStack() as stack:
        is_free = True
        try:
            if cache.is_on_network(folder):
                # NFS gives an exclusive lock only on a file that is open for writing.
                descriptor = os.open(os.path.join(folder, MANIFEST), os.O_RDWR)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            is_free = False
        except OSError:  # it is no entry, or the filesystem has no locks
            pass
        yield is_free
