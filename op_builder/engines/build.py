"""One build: reuse the objects that still hold, compile the rest, link, and describe the result."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from op_builder import console, files
from op_builder.accelerator import cpu, host, runtime
from op_builder.accelerator.base import Toolchain
from op_builder.binding.generate import BINDING, SIGNATURES
from op_builder.engines import (
    absent,
    binary,
    context,
    depfile,
    diagnosis,
    hipify,
    jobs,
    launcher,
    ninja,
    notes,
    precompiled,
)
from op_builder.engines.commands import Commands
from op_builder.engines.compile_inputs import CompileInputs
from op_builder.engines.link_inputs import LinkInputs
from op_builder.engines.ninja import Step
from op_builder.engines.snapshot import Edited, Inputs, Snapshot, Stamps
from op_builder.engines.supervisor import Failed, Supervisor
from op_builder.plan import GENERATED, OURS
from op_builder.store import cache, parts
from op_builder.store.manifest import Entry
from op_builder.store.request import Request

_BINDING_REF = f"{GENERATED}/{BINDING}"
LIBRARY, _DEVICE_LINK, TRACE = "library", "dlink.o", "link.trace"
# The parts of a recipe that no object file depends on.
_LINK_ONLY = ("sources", "generated", "link_flags")
_BY_SOURCE = ("source_flags", "source_targets")
_EMPTY_HEADER = "empty.h"


class Unit(NamedTuple):
    ref: str
    output: str
    place: tuple[str, str, str]


def _compiler_facts(request: Request, toolchain: Toolchain) -> dict[str, dict[str, Any]]:
    compilers = {"C++": toolchain.host, "device": toolchain.device}
    return {
        role: {
            "digest": digest,
            "name": f"{compiler.family} {compiler.version}" if (compiler := compilers.get(role)) else "another one",
            "parts": {path: request.digest(path) for path in (compiler.parts if compiler else ())},
        }
        for role, digest in (request.compilers or {}).items()
    }


class Build:
    def __init__(
        self,
        request: Request,
        toolchain: Toolchain,
        supervisor: Supervisor,
        stamps: Stamps,
        optional: Mapping[str, Any] | None = None,
    ) -> None:
        # Fields for the manifest.
        self.optional = dict(optional or {})
        self.request, self.plan = request, request.plan
        self.supervisor, self.workspace = supervisor, supervisor.workspace
        self.notes = os.path.dirname(supervisor.log)
        self.commands = self.make_commands(toolchain)
        self.snapshot = Snapshot(request, stamps)
        for ref in self.plan.sources:  # before the binding's generator reads them
            self.snapshot.digest(ref)
        self.generated = context.generated(self.plan)
        # A debugger, or an editor that follows an error, finds generated sources among the notes after the build.
        for folder in (self.workspace, self.notes):
            context.write_generated(self.generated, folder)
        self.compilers = _compiler_facts(request, toolchain)
        self.compile_inputs = CompileInputs(self.commands, self.snapshot, self.commands.torch.include_dirs)
        self.link_inputs = LinkInputs(self.commands, self.snapshot)
        self.inputs: Inputs = dict(self.compile_inputs.flag_files)
        torch = runtime.torch_version() if self.plan.kind != "kernel" else None
        self.toolchain_key = files.key_of(self.compilers, request.local, request.abi, torch, self.inputs)
        self.is_hipified = any(ref.endswith(request.accelerator.hipified_suffixes) for ref in self.plan.sources)
        self.is_depfile_contested = depfile.is_contested(self.compile_inputs.arguments.words)
        # By ref: the precompiled header that a source uses, and whether a launcher may have served it from a cache.
        self.precompiled: dict[str, precompiled.Precompiled] = {}
        self.cacheable: dict[str, bool] = {}

    def make_commands(self, toolchain: Toolchain) -> Commands:
        return context.commands(self.plan, toolchain, self.supervisor)

    def path(self, name: str) -> str:
        return os.path.join(self.workspace, name)

    def units(self) -> list[Unit]:
        plan, host_only = self.plan, "host_only" in self.plan.modes
        refs = [ref for ref in plan.sources if not (host_only and self.commands.is_device(ref))]
        if plan.schemas and not host_only:
            refs.append(_BINDING_REF)
        # Of an inline function's copies the linker keeps the first, which must be one that runs wherever the op does.
        refs.sort(key=lambda ref: ref in plan.source_targets)
        shared = self.toolchain_key, self.commands.targets, self.generated.get(SIGNATURES)
        units = []
        for number, ref in enumerate(refs):
            if ref == _BINDING_REF:
                place = "objects", "binding", files.key_of(shared, plan.backend, plan.modes, self.generated[BINDING])
            else:
                unrelated = *_LINK_ONLY, "cxx_flags" if self.commands.is_device(ref) else "device_flags"
                recipe = {field: value for field, value in self.request.recipe.items() if field not in unrelated}
                recipe |= {field: recipe[field].get(ref) for field in _BY_SOURCE if field in recipe}
                key = files.key_of(shared, recipe, self.is_hipified, ref, self.snapshot.digest(ref))
                place = "objects", plan.name, key
            stem = re.sub(r"[^\w.]", "_", os.path.basename(ref), flags=re.ASCII)[:80]
            units.append(Unit(ref, f"objects/{number}/{stem}.o", place))
            files.make_folder(self.path(f"objects/{number}"))
        return units

    def reuse(self, unit: Unit) -> bool:
        record = "dump_ir" not in self.plan.modes and parts.fetch(unit.place, self.request, self.path(unit.output))
        if record:
            self.inputs |= record["inputs"]
        return bool(record)

    def precompile(self, units: Sequence[Unit]) -> list[precompiled.Precompiled]:
        """Fetch the precompiled headers that are at hand. Returns those that are worth making now."""
        missing = []
        if self.is_hipified or not precompiled.is_possible(self.commands, self.compile_inputs):
            return []
        headers = {
            unit.ref: precompiled.first_header(self.snapshot.text(unit.ref))
            for unit in units
            if not self.commands.is_device(unit.ref)
            and unit.ref not in (*self.plan.source_flags, *self.plan.source_targets)
        }
        for name in filter(None, set(headers.values())):
            header = precompiled.Precompiled(name, self.commands, self.request, self.toolchain_key)
            if not header.fetch():
                missing.append(header)
            elif header.flags_for_use():
                self.precompiled |= {ref: header for ref in headers if headers[ref] == name}
        # Making one costs more than a compile, so it waits until an op is built a second time.
        return missing if files.children(cache.path("ops", self.plan.name)) else []

    def command(self, unit: Unit, action: str, output: str) -> list[str]:
        made, source, is_device = self.commands, self.plan.path(unit.ref), self.commands.is_device(unit.ref)
        command = made.binding() if unit.ref == _BINDING_REF else made.compiler(unit.ref, os.path.dirname(unit.output))
        if self.is_hipified and unit.ref != _BINDING_REF:
            command, source = hipify.redirected(command, self.workspace), hipify.copy_of(source)
        if "debug" in self.plan.modes and "," not in self.workspace + self.notes:
            mapping = [f"-fdebug-prefix-map={self.workspace}={self.notes}"]
            command += self.request.accelerator.through(mapping) if is_device else mapping
        family, programs = made.family(unit.ref), host.count_programs(command)
        if header := self.precompiled.get(unit.ref):
            command += header.flags_for_use()
        elif family != "nvcc":
            # Only the first header can come precompiled. A user's own .gch would hide its headers, old or new.
            command[programs:programs] = ["-include", _EMPTY_HEADER]
        if self.compile_inputs.has_system_folders:
            command += made.as_spelled(unit.ref)
        if action == "-c":
            command += depfile.flags(family, f"{output}.d", self.is_depfile_contested)
        command += [action, made.device_source(source) if is_device else source, "-o", output]
        flag = self.request.accelerator.response_file_flag if is_device else "@"
        return made.shortened(command, programs, output, flag)

    def step(self, unit: Unit, expected: Inputs) -> Step:
        command = self.command(unit, "-c", unit.output)
        # Launchers cache neither intermediate files nor the use of a precompiled header.
        is_launched = unit.ref not in self.precompiled and "dump_ir" not in self.plan.modes
        is_cacheable = self.cacheable[unit.ref] = is_launched and not (
            self.commands.is_device(unit.ref)
            or self.is_depfile_contested
            or self.compile_inputs.mentions_assembler_files([*expected, *self.snapshot.earlier])
        )
        if is_launched and host.count_programs(command) == 1:
            command = [*launcher.command(is_cacheable), *command]
        return Step(unit.output, command, head="" if is_cacheable else launcher.WITHOUT_CCACHE)

    def link_steps(self, units: Sequence[Unit], compiled: Sequence[Unit]) -> list[Step]:
        objects, after = [unit.output for unit in units], [unit.output for unit in compiled]
        steps = []
        if command := self.commands.device_link(objects, _DEVICE_LINK):
            steps.append(Step(_DEVICE_LINK, command, after))
            objects, after = [*objects, _DEVICE_LINK], [_DEVICE_LINK]
        return [*steps, Step(LIBRARY, self.commands.link(objects or ["-lc"], LIBRARY), after, f" >{TRACE}")]

    def inputs_of(self, unit: Unit) -> Inputs:
        """The inputs of an object that was just compiled."""
        listed, tracker = depfile.read(self.path(f"{unit.output}.d")), self.compile_inputs
        if unit.ref == _BINDING_REF:
            return tracker.of_ours(listed)
        header = self.precompiled.get(unit.ref)
        is_complete = not self.commands.is_device(unit.ref) and not self.is_hipified
        inputs = tracker.of_source(unit.ref, listed, is_complete, header.names if header else ())
        if tracker.mentions_assembler_files(inputs):
            if self.cacheable[unit.ref]:
                raise self.snapshot.retry_knowing([ref for ref in inputs if inputs[ref]])
            action = "--cuda" if self.commands.family(unit.ref) == "nvcc" else "-E"  # nvcc's -E is a device pass
            self.supervisor.run(self.command(unit, action, f"{unit.output}.i"), {"CCACHE_DISABLE": "1"})
            inputs |= tracker.of_assembly(os.fsdecode(files.read(self.path(f"{unit.output}.i"))), inputs)
        return inputs | header.inputs if header else inputs

    def keep_objects(self, compiled: Sequence[Unit]) -> None:
        """Also after a failure, so that mending one source does not compile the others again."""
        done = ninja.seconds(self.workspace)
        self.snapshot.check(self.compile_inputs.flag_files)
        edited = None
        for unit in compiled:
            try:
                if unit.output in done:
                    inputs = self.inputs_of(unit)
                    self.inputs |= inputs
                    parts.keep(unit.place, self.path(unit.output), inputs)
            except Edited as error:  # go on, so that the next attempt knows the inputs of all the sources
                edited = error
        if edited:
            raise edited

    def run(self) -> Entry:
        plan, units, snapshot = self.plan, self.units(), self.snapshot
        compiled = [unit for unit in units if not self.reuse(unit)]
        expected = {u.ref: self.compile_inputs.expected(u.ref) for u in compiled if u.ref != _BINDING_REF}
        all_expected = {ref: digest for inputs in expected.values() for ref, digest in inputs.items()}
        snapshot.start()
        if self.is_hipified and expected:
            own = [ref for ref, digest in all_expected.items() if digest and not ref.startswith(OURS)]
            hipify.translate({plan.path(ref): snapshot.text(ref) for ref in own}, self.supervisor)
        files.write(self.path(_EMPTY_HEADER), "")
        headers = self.precompile(compiled)
        steps = [header.step() for header in headers]
        steps += [self.step(unit, expected.get(unit.ref, {})) for unit in compiled]
        try:
            with jobs.slots(plan.kind, len(steps)) as taken:
                steps += self.link_steps(units, compiled)
                ninja.run(steps, self.supervisor, taken, launcher.variables(self.toolchain_key))
        except Failed:
            # An error in a file that was being saved is not the author's.
            snapshot.check(all_expected)
            with suppress(OSError):
                self.keep_objects(compiled)
            raise
        self.keep_objects(compiled)
        for header in headers:
            header.keep(self.compile_inputs)
        self.inputs |= self.link_inputs.of_trace(os.fsdecode(files.read(self.path(TRACE))))
        return self.publish(units, absent.merged(self.inputs))

    def needs(self, library: bytes) -> dict[str, Any]:
        plan, toolchain = self.plan, self.commands.toolchain
        needs: dict[str, Any] = dict(binary.system_needs(library))
        flags = [*self.commands.cxx_flags(), *plan.device_flags, *plan.environment.get("CFLAGS", ())]
        # With targets of its own, a source is the author's to call only where it runs.
        flags += [flag for ref, own in plan.source_flags.items() if ref not in plan.source_targets for flag in own]
        if features := cpu.features_needed(toolchain.host, [*toolchain.host.command[1:], *flags]):
            needs["cpu"] = features
        if toolchain.device:
            needs["toolkit"] = toolchain.device.version
        if plan.kind != "aten":
            needs["torch"] = runtime.STABLE_SINCE
        return needs

    def publish(self, units: Sequence[Unit], inputs: Inputs) -> Entry:
        plan, request, linked = self.plan, self.request, files.read(self.path(LIBRARY))
        flags = [*plan.device_flags, *plan.dlink_flags, *plan.link_flags, *plan.aot_flags]
        library = binary.without_unique_symbols(request.accelerator.finished(linked, flags))
        if library is not linked:
            with open(self.path(LIBRARY), "wb") as file:
                file.write(library)
        # A kernel op has no module, and registers nothing when it is loaded.
        objects = [] if plan.kind == "kernel" else [self.path(unit.output) for unit in units]
        symbols = binary.symbol_names([self.path(LIBRARY), *objects]) if objects else b""
        registers = binary.registrations(symbols)
        optional = {"operators": binary.operators(library)} if "fragment" in registers else {}
        if plan.packages:
            optional["libraries"] = binary.needed_libraries(library)
        manifest = request.manifest(library, inputs, self.commands.targets, self.needs(library), self.compilers)
        manifest = manifest._replace(
            module=binary.python_module(symbols, plan.module),
            registers=registers,
            optional=self.optional | optional,
        )
        staged = Entry(self.path("entry"), manifest)
        took = ninja.seconds(self.workspace)
        names = {unit.output: unit.ref for unit in units} | {_DEVICE_LINK: "device link", LIBRARY: "link"}
        times = {names.get(output, "precompiled header"): seconds for output, seconds in took.items()}
        files.write(os.path.join(staged.folder, "times.json"), json.dumps(times))
        os.rename(self.path(LIBRARY), staged.library)
        if "dump_ir" in plan.modes:
            shutil.copytree(
                self.path("objects"),
                f"{staged.folder}/ir",
                ignore=shutil.ignore_patterns("*.o", "*.d", "*.o.i", "*.entry"),
            )
        return Entry(cache.publish(staged.folder, manifest.encode(), "ops", plan.name, request.key), manifest)


def run(
    request: Request, stamps: Stamps, make: Callable[[Request, Toolchain, Supervisor, Stamps], Build] = Build
) -> Entry:
    """Build and publish. Raises `Edited` if an input changed meanwhile; pass the same `stamps` to the next attempt."""
    plan, toolchain, remarks = request.plan, context.toolchain(request.plan), []
    with notes.building(request) as (workspace, log):
        try:
            build = make(request, toolchain, Supervisor(f"building {plan.name}", workspace, log), stamps)
            if remark := context.older_standard(build.commands):
                remarks.append(remark)
                console.say(remark)
            return build.run()
        except Failed as failure:
            if plan.missing_packages:
                remarks.append(plan.missing_packages)
            raise diagnosis.explain(plan, failure, log, remarks) from None
