"""One build of a device op: compile for each target, and describe the result."""

from __future__ import annotations

import contextvars
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

from op_builder import console, files, options
from op_builder.accelerator import nvrtc, runtime, targets
from op_builder.accelerator.base import Targets, Toolchain
from op_builder.accelerator.host import Compiler
from op_builder.accelerator.nvrtc import Nvrtc
from op_builder.build import jobs, skeleton
from op_builder.build.inputs import absent
from op_builder.build.inputs.compile_inputs import CompileInputs
from op_builder.build.inputs.snapshot import Inputs, Stamps
from op_builder.build.rtc import diagnosis, pool, variables
from op_builder.build.rtc.pool import Job, Reply, Worker
from op_builder.build.rtc.precompiled import Precompiled
from op_builder.build.rtc.program import FILE, PRELUDE, Program, describing, parameters_in
from op_builder.build.skeleton import LIBRARY, Built
from op_builder.build.supervisor import Failed, Supervisor
from op_builder.plan import HEADERS, OURS, Plan
from op_builder.store import archive, cache
from op_builder.store.archive import Code, Variable
from op_builder.store.manifest import Entry, Manifest
from op_builder.store.request import Request


class _Compiled(NamedTuple):
    code: Code
    text: str
    # The files that NVRTC read.
    listed: list[str]


def _toolchain(found: Nvrtc, plan: Plan, architectures: Sequence[int] = ()) -> Toolchain:
    compiler = Compiler((found.library,), found.reason, "NVRTC", found.version)
    folders = (*found.include_dirs, *plan.package_include_dirs)
    return Toolchain(compiler, compiler, None, folders, architectures=tuple(map(str, architectures)))


class _Compilation:
    """What `CompileInputs` asks about a compile. NVRTC searches only the folders that it is given."""

    def __init__(self, plan: Plan, toolchain: Toolchain, workspace: str) -> None:
        self.plan, self.toolchain, self.workspace = plan, toolchain, workspace

    def users_compile_flags(self) -> list[str]:
        return self.plan.portable(self.plan.device_flags)

    def search_probes(self) -> list[list[str]]:
        return []

    def linked_path(self, path: str) -> str:
        return path

    def family(self, ref: str) -> str:
        return self.toolchain.host.family


class _Build(skeleton.Build):
    def __init__(self, request: Request, found: Nvrtc, stamps: Stamps, supervisor: Supervisor) -> None:
        super().__init__(request, supervisor, stamps)
        self.nvrtc, self.program = found, Program(self.plan, found, self.workspace)
        self.tracker = CompileInputs(
            _Compilation(self.plan, _toolchain(found, self.plan), self.workspace), self.snapshot
        )
        self.roots = [*self.plan.sources, f"{OURS}/{PRELUDE}"]
        self.expected = self.tracker.expected(*self.roots)
        self.deadline = float("inf")
        self.seconds: dict[str, float] = {}
        self.compiled: dict[str, _Compiled] = {}

    def possible_targets(self) -> Targets:
        with pool.worker(self.nvrtc) as worker:
            toolchain = _toolchain(self.nvrtc, self.plan, worker.architectures(self.deadline))
        return targets.within_reach(self.request.accelerator, toolchain, self.plan.targets, self.plan.target_origin)

    def say(self, text: str) -> None:
        with open(self.log, "ab") as log:
            log.write(files.encode(text))
        if options.verbose:
            console.write(text)

    def run_job(self, worker: Worker, job: Job) -> Reply:
        jobs.check_cancelled()
        reply = worker.compile(job, self.deadline)
        cache.mark_used(self.workspace)
        return reply

    def variables(self, worker: Worker, target: str, headers: Precompiled, ptx: bytes) -> dict[str, Variable]:
        """Their types take a second compile, which has no kernel's name and stops at PTX."""
        symbols = variables.candidates(ptx, lambda pattern: self.tracker.mentions(pattern, self.expected))
        text = self.program.text(headers.head)
        while symbols:
            job = self.program.job(target, text, headers.flags, list(map(describing, symbols)))
            virtual = [job.flags[0].replace(b"=sm_", b"=compute_"), *job.flags[1:]]
            reply = self.run_job(worker, job._replace(flags=virtual))
            if not reply.has_failed:
                types = zip(symbols, map(parameters_in, reply.symbols), strict=True)
                return {name: Variable(symbols[name], found[0]) for name, found in types if found}
            # Some cannot be named from outside, such as a private member.
            nameable = {name: symbol for name, symbol in symbols.items() if describing(name) not in reply.log}
            symbols = nameable if nameable != symbols else {}
        return {}

    def compile(self, target: str) -> _Compiled:
        program, started = self.program, time.monotonic()
        headers = Precompiled(program, target, self.request, self.tracker)
        with pool.worker(self.nvrtc) as worker:
            worker.architectures(self.deadline)
            headers.prepare(worker.address, partial(self.run_job, worker))
            text = program.text(headers.head)
            self.say(f"nvrtc {' '.join([*program.flags(target), *headers.flags])} {FILE}, which is:\n{text}\n")
            reply = headers.reply or self.run_job(worker, program.job(target, text, headers.flags, program.names()))
            found = self.variables(worker, target, headers, reply.ptx)
        self.seconds[f"NVRTC for {target}"] = time.monotonic() - started
        self.say(reply.log)
        headers.check(reply)
        if reply.has_failed:
            raise Failed(reply.log)
        code = Code(reply.cubin, reply.ptx, program.kernels(reply.symbols), found)
        return _Compiled(code, text, [*headers.listed, *reply.listed])

    def compile_each(self, wanted: Targets) -> list[_Compiled]:
        """The first error, or Ctrl-C, ends the others."""
        stop = threading.Event()
        # The threads need the caller's options.
        context = contextvars.copy_context()
        context.run(jobs.cancelled.set, stop)
        with ThreadPoolExecutor(len(wanted)) as threads:
            try:
                futures = [threads.submit(context.copy().run, self.compile_in_turn, target) for target in wanted]
                while (state := wait(futures, 0.1, FIRST_EXCEPTION)).not_done:
                    jobs.check_cancelled()
                    for future in state.done:
                        future.result()
                return [future.result() for future in futures]
            finally:
                stop.set()

    def compile_in_turn(self, target: str) -> _Compiled:
        with jobs.turn(jobs.Job(jobs.USUAL[self.plan.kind], jobs.most())):
            self.deadline = min(self.deadline, time.monotonic() + (options.build_timeout or float("inf")))
            return self.compile(target)

    def inputs(self) -> Inputs:
        listed = list(dict.fromkeys(path for each in self.compiled.values() for path in each.listed))
        # An NVRTC that lists nothing leaves it to the scanner, which takes in all that could be included.
        is_complete = f"{HEADERS}/{PRELUDE}" in listed
        return absent.merged(self.tracker.of_source(self.roots[0], listed, is_complete, (), self.roots[1:]))

    def make(self) -> Built:
        self.write_generated(self.plan.generated)
        wanted = self.possible_targets()
        self.snapshot.start()
        try:
            self.compiled = dict(zip(wanted, self.compile_each(wanted), strict=True))
        except Failed:
            # An error in a file that was being saved is not the author's, nor is one in a cache that was cleared.
            self.snapshot.check(self.expected)
            os.stat(self.workspace)
            raise
        return Built(self.manifest(self.inputs()), self.seconds)

    def manifest(self, inputs: Inputs) -> Manifest:
        request, codes = self.request, {target: each.code for target, each in self.compiled.items()}
        files.write(self.path(LIBRARY), content := archive.encode(codes))
        needs = {"toolkit": self.nvrtc.version, "torch": runtime.STABLE_SINCE}
        compilers = {
            role: {"digest": digest, "name": f"NVRTC {self.nvrtc.version}"}
            for role, digest in (request.compilers or {}).items()
        }
        return request.manifest(content, inputs, tuple(codes), needs, compilers)

    def keep_intermediates(self, folder: str) -> None:
        for target, each in self.compiled.items():
            files.write(f"{folder}/{FILE}", each.text)
            files.write(f"{folder}/{target}.ptx", each.code.ptx)
            files.write(f"{folder}/{target}.cubin", each.code.cubin)


def run(request: Request, stamps: Stamps) -> Entry:
    found = nvrtc.require()
    pool.prepare(found)
    return skeleton.run(
        request, partial(_Build, request, found, stamps), partial(diagnosis.explain, request.plan, found)
    )
