"""Running ninja or a worker: in a session of its own, with a log, a progress bar and a deadline."""

from __future__ import annotations

import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from op_builder import console, files, options
from op_builder.accelerator import host
from op_builder.engines import jobs
from op_builder.store import cache

# The shell becomes the command. Beside it a watcher waits on a pipe that closes if Python dies, even by SIGKILL,
# and then tells ninja, which passes the signal on to its compilers.
_WATCHED = 'exec 3<&0; (read -r _ <&3; kill -TERM $$) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_BAR_AFTER_SECONDS = 1.5
STATUS = "[%f/%t] "


class Failed(Exception):
    def __init__(self, output: str, timed_out: bool = False) -> None:
        self.output, self.timed_out = output, timed_out


def _end_session(leader: int) -> None:
    """ninja gives each compiler a process group of its own, so only the session holds them all."""
    for _ in range(100):
        members = []
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                state, _, _, session = files.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[:4]
                if int(session) == leader and state != b"Z":
                    members.append(int(pid))
                    os.kill(int(pid), signal.SIGKILL)
        if not members:
            return
        time.sleep(0.01)


class Supervisor:
    """All the commands of one build share its workspace, its log and its `build_timeout`."""

    def __init__(self, title: str, workspace: str, log: str) -> None:
        self.title, self.workspace, self.log = title, workspace, log
        self.seconds_left = options.build_timeout or float("inf")

    def run(self, command: Sequence[str], variables: Mapping[str, str], folder: str = "") -> None:
        """Raises `Failed` unless the command succeeds in time. However this ends, none of its processes is left."""
        started, output = time.monotonic(), bytearray()
        with ExitStack() as stack:
            log = stack.enter_context(open(self.log, "ab", buffering=0))
            show = stack.enter_context(console.progress(self.title))
            selector = stack.enter_context(selectors.DefaultSelector())
            process = stack.enter_context(
                subprocess.Popen(
                    ["/bin/sh", "-c", _WATCHED, "op-builder", *command],
                    cwd=os.path.join(self.workspace, folder),
                    env={**host.environment(), "NINJA_STATUS": STATUS, "MAKEFLAGS": "", **variables},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            )
            try:
                assert process.stdout
                selector.register(process.stdout, selectors.EVENT_READ)
                done, total = 0, 1
                while True:
                    if selector.select(0.1):
                        if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                            break
                        output += chunk
                        log.write(chunk)
                        if options.verbose:
                            sys.stderr.write(chunk.decode(errors="replace"))
                        for counts in re.findall(rb"^\[(\d+)/(\d+)\] ", chunk, re.MULTILINE):
                            done, total = map(int, counts)
                    jobs.check_cancelled()
                    cache.mark_used(self.workspace)
                    if (elapsed := time.monotonic() - started) > self.seconds_left:
                        raise Failed(output.decode(errors="replace"), timed_out=True)
                    if elapsed > _BAR_AFTER_SECONDS:
                        show(done, total)
                if process.wait():
                    raise Failed(output.decode(errors="replace"))
            except BaseException:
                _end_session(process.pid)
                raise
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the watcher
                self.seconds_left -= time.monotonic() - started

    def run_worker(self, module: str, folder: str, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        """Run a module of this package in a Python that imports what this one does."""
        ours = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        search = os.pathsep.join([*(os.path.abspath(entry) for entry in sys.path), ours])
        command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
        self.run(command, {"PYTHONPATH": search, "PYTHONUTF8": "1", **variables}, folder)
