"""One build of a device op: compile for each target, and describe the result."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from op_builder import console, files, options
from op_builder.accelerator import nvrtc, runtime, targets
from op_builder.accelerator.base import Targets, Toolchain
from op_builder.accelerator.host import Compiler
from op_builder.accelerator.nvrtc import Nvrtc
from op_builder.device import archive
from op_builder.device.archive import Code
from op_builder.engines import absent, jobs, notes
from op_builder.engines.compile_inputs import CompileInputs
from op_builder.engines.nvrtc import diagnosis, pool
from op_builder.engines.nvrtc.pool import Reply
from op_builder.engines.nvrtc.program import FILE, PRELUDE, Program, write_stand_ins
from op_builder.engines.snapshot import Inputs, Snapshot, Stamps
from op_builder.engines.supervisor import Failed
from op_builder.plan import GENERATED, HEADERS, OURS, Plan
from op_builder.store import cache
from op_builder.store.manifest import Entry
from op_builder.store.request import Request


def _toolchain(found: Nvrtc, architectures: Sequence[int] = ()) -> Toolchain:
    compiler = Compiler((found.library,), found.reason, "NVRTC", found.version)
    return Toolchain(compiler, compiler, None, found.include_dirs, architectures=tuple(map(str, architectures)))


class _Compilation:
    """What `CompileInputs` asks about a compile. NVRTC searches only the folders that it is given."""

    def __init__(self, plan: Plan, toolchain: Toolchain, workspace: str) -> None:
        self.plan, self.toolchain, self.workspace = plan, toolchain, workspace

    def users_compile_flags(self) -> list[str]:
        from_pip = [f"-isystem{folder}" for folder in self.plan.package_include_dirs]
        return [*self.plan.portable(self.plan.device_flags), *from_pip]

    def search_probes(self) -> list[list[str]]:
        return []

    def linked_path(self, path: str) -> str:
        return path

    def family(self, ref: str) -> str:
        return self.toolchain.host.family


class _Build:
    def __init__(self, request: Request, found: Nvrtc, workspace: str, log: str, stamps: Stamps) -> None:
        self.request, self.plan, self.nvrtc = request, request.plan, found
        self.workspace, self.log = workspace, log
        self.program = Program(self.plan, found)
        self.snapshot = Snapshot(request, stamps)
        self.tracker = CompileInputs(_Compilation(self.plan, _toolchain(found), workspace), self.snapshot)
        self.roots = [*self.plan.sources, f"{OURS}/{PRELUDE}"]
        # Threads do not see the caller's options.
        self.is_verbose, self.deadline = options.verbose, float("inf")
        self.seconds: dict[str, float] = {}

    def write_sources(self) -> None:
        # An editor that follows an error finds them among the notes after the build.
        for folder in (self.workspace, os.path.dirname(self.log)):
            for name, text in self.plan.generated.items():
                files.write(os.path.join(folder, GENERATED, name), text)
        write_stand_ins(self.workspace)

    def possible_targets(self) -> Targets:
        with pool.worker(self.nvrtc) as worker:
            toolchain = _toolchain(self.nvrtc, worker.architectures(self.deadline))
        return targets.within_reach(self.request.accelerator, toolchain, self.plan.targets, self.plan.target_origin)

    def say(self, text: str) -> None:
        with open(self.log, "ab") as log:
            log.write(files.encode(text))
        if self.is_verbose:
            console.write(text)

    def compile(self, target: str) -> Reply:
        jobs.check_cancelled()
        self.say(f"nvrtc {' '.join(self.program.flags(target))} {FILE}\n")
        started = time.monotonic()
        with pool.worker(self.nvrtc) as worker:
            reply = worker.compile(self.program.job(target, self.workspace), self.deadline)
        self.seconds[f"NVRTC for {target}"] = time.monotonic() - started
        self.say(reply.log)
        cache.mark_used(self.workspace)
        if reply.has_failed:
            raise Failed(reply.log)
        return reply

    def compile_on_threads(self, wanted: Targets, count: int) -> list[Reply]:
        """The first error, or Ctrl-C, ends the others."""
        stop = threading.Event()
        with ThreadPoolExecutor(count, initializer=jobs.cancelled.set, initargs=(stop,)) as threads:
            try:
                futures = [threads.submit(self.compile, target) for target in wanted]
                while (state := wait(futures, 0.1, FIRST_EXCEPTION)).not_done:
                    jobs.check_cancelled()
                    for future in state.done:
                        future.result()
                return [future.result() for future in futures]
            finally:
                stop.set()

    def compile_each(self, wanted: Targets) -> list[Reply]:
        with jobs.slots(self.plan.kind, len(wanted)) as taken:
            if options.build_timeout:
                self.deadline = time.monotonic() + options.build_timeout
            if taken == 1:
                return [self.compile(target) for target in wanted]
            return self.compile_on_threads(wanted, taken)

    def inputs(self, replies: Sequence[Reply]) -> Inputs:
        # Each line is indented by its depth. NVRTC's own headers are not files, and have no folder in their names.
        printed = (os.fsdecode(line.lstrip(b" ")) for reply in replies for line in reply.printed.splitlines())
        listed = [path for path in dict.fromkeys(printed) if "/" in path]
        # An NVRTC that lists nothing leaves it to the scanner, which takes in all that could be included.
        is_complete = f"{HEADERS}/{PRELUDE}" in listed
        return absent.merged(self.tracker.of_source(self.roots[0], listed, is_complete, (), self.roots[1:]))

    def run(self) -> Entry:
        expected = self.tracker.expected(*self.roots)
        self.write_sources()
        self.say(f"{FILE} is:\n{self.program.text()}\n")
        wanted = self.possible_targets()
        self.snapshot.start()
        try:
            replies = self.compile_each(wanted)
        except Failed:
            # An error in a file that was being saved is not the author's, nor is one in a cache that was cleared.
            self.snapshot.check(expected)
            os.stat(self.workspace)
            raise
        return self.publish(dict(zip(wanted, replies, strict=True)), self.inputs(replies))

    def publish(self, replies: dict[str, Reply], inputs: Inputs) -> Entry:
        plan, request = self.plan, self.request
        codes = {
            target: Code(
                reply.cubin, reply.ptx if target.endswith("+PTX") else b"", self.program.kernels(reply.symbols)
            )
            for target, reply in replies.items()
        }
        content = archive.encode(codes)
        needs = {"toolkit": self.nvrtc.version, "torch": runtime.STABLE_SINCE}
        compilers = {
            role: {"digest": digest, "name": f"NVRTC {self.nvrtc.version}"}
            for role, digest in (request.compilers or {}).items()
        }
        manifest = request.manifest(content, inputs, tuple(replies), needs, compilers)
        staged = Entry(os.path.join(self.workspace, "entry"), manifest)
        files.write(staged.library, content)
        files.write(os.path.join(staged.folder, "times.json"), json.dumps(self.seconds))
        if "dump_ir" in plan.modes:
            files.write(f"{staged.folder}/ir/{FILE}", self.program.text())
            for target, reply in replies.items():
                files.write(f"{staged.folder}/ir/{target}.ptx", reply.ptx)
                files.write(f"{staged.folder}/ir/{target}.cubin", reply.cubin)
        return Entry(cache.publish(staged.folder, manifest.encode(), "ops", plan.name, request.key), manifest)


def run(request: Request, stamps: Stamps) -> Entry:
    """Build and publish. Raises `Edited` if an input changed meanwhile; pass the same `stamps` to the next attempt."""
    found = nvrtc.require()
    pool.prepare(found)
    with notes.building(request) as (workspace, log):
        try:
            return _Build(request, found, workspace, log, stamps).run()
        except Failed as failure:
            raise diagnosis.explain(request.plan, found, failure, log) from None
