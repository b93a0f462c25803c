"""One build: reuse the objects that still hold, compile the rest, link, and describe the result."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from op_builder import console, files
from op_builder.accelerator import cpu, host, runtime
from op_builder.accelerator.base import Toolchain
from op_builder.binding.generate import BINDING, SIGNATURES
from op_builder.engines import binary, commands, diagnosis, hipify, jobs, ninja, precompiled, setting
from op_builder.engines.includes import Dependencies, Edited, Inputs, Stamps, parse_depfile
from op_builder.engines.ninja import Step
from op_builder.engines.supervisor import Failed, Supervisor
from op_builder.plan import GENERATED, LINK_INPUTS, OURS
from op_builder.store import cache, parts
from op_builder.store.manifest import Entry, Manifest
from op_builder.store.request import Request

_BINDING_REF = f"{GENERATED}/{BINDING}"
_LIBRARY, _DEVICE_LINK, _TRACE = "library", "dlink.o", "link.trace"
# The parts of a recipe that no object file depends on.
_LINK_ONLY = ("sources", "generated", "link_flags")
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")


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


class _Build:
    def __init__(self, request: Request, toolchain: Toolchain, supervisor: Supervisor, stamps: Stamps) -> None:
        self.request, self.plan, self.supervisor, self.workspace = (
            request,
            request.plan,
            supervisor,
            supervisor.workspace,
        )
        self.notes = os.path.dirname(supervisor.log)
        self.commands = setting.commands(self.plan, toolchain, supervisor)
        self.generated = setting.write_generated(self.plan, self.workspace)
        self.compilers = _compiler_facts(request, toolchain)
        owned = [*self.commands.torch.include_dirs, *toolchain.include_dirs, *toolchain.host.include_dirs]
        owned += toolchain.device.include_dirs if toolchain.device else ()
        owned += [*toolchain.library_dirs, *_SYSTEM_LIBRARIES]
        # The compiler searches /usr/local/include by itself, but what lies there is the user's.
        self.dependencies = Dependencies(request, set(owned) - {"/usr/local/include"}, stamps)
        torch = runtime.torch_version() if self.plan.kind != "kernel" else None
        self.toolchain_key = files.key_of(self.compilers, request.local, request.abi, torch)
        self.is_hipified = any(ref.endswith(request.accelerator.hipified_suffixes) for ref in self.plan.sources)
        self.inputs: Inputs = {}

    def path(self, name: str) -> str:
        return os.path.join(self.workspace, name)

    def units(self) -> list[Unit]:
        plan, host_only = self.plan, "host_only" in self.plan.modes
        refs = [ref for ref in plan.sources if not (host_only and self.commands.is_device(ref))]
        shared = self.toolchain_key, self.commands.targets, self.generated.get(SIGNATURES)
        units = []
        for number, ref in enumerate([*refs, *[_BINDING_REF] * bool(plan.schemas and not host_only)]):
            if ref == _BINDING_REF:
                place = "objects", "binding", files.key_of(shared, plan.backend, plan.modes, self.generated[BINDING])
            else:
                unrelated = *_LINK_ONLY, "cxx_flags" if self.commands.is_device(ref) else "device_flags"
                recipe = {field: value for field, value in self.request.recipe.items() if field not in unrelated}
                key = files.key_of(shared, recipe, self.is_hipified, ref, self.dependencies.note(ref))
                place = "objects", plan.name, key
            stem = re.sub(r"[^\w.]", "_", os.path.basename(ref), flags=re.ASCII)[:80]
            units.append(Unit(ref, f"objects/{number}/{stem}.o", place))
            os.makedirs(self.path(f"objects/{number}"))
        return units

    def reuse(self, unit: Unit) -> bool:
        record = "dump_ir" not in self.plan.modes and parts.fetch(unit.place, self.request, self.path(unit.output))
        if record:
            self.inputs |= record["inputs"]
        return bool(record)

    def precompile(self, units: Sequence[Unit]) -> tuple[dict[str, list[str]], list[precompiled.Precompiled]]:
        """Flags by ref for the precompiled headers at hand, and those that are worth making now."""
        flags: dict[str, list[str]] = {}
        missing = []
        if self.is_hipified or not precompiled.is_possible(self.commands):
            return flags, []
        headers = {
            unit.ref: precompiled.first_header(self.dependencies.text(unit.ref))
            for unit in units
            if not self.commands.is_device(unit.ref)
        }
        for name in filter(None, set(headers.values())):
            header = precompiled.Precompiled(name, self.commands, self.request, self.toolchain_key)
            if header.fetch():
                flags |= {ref: header.flags_for_use() for ref in headers if headers[ref] == name}
            else:
                missing.append(header)
        # Making one costs more than a compile, so it waits until an op is built a second time.
        return flags, missing if files.children(cache.path("ops", self.plan.name)) else []

    def step(self, unit: Unit, precompiled_flags: Sequence[str]) -> Step:
        made, source = self.commands, self.plan.path(unit.ref)
        command = made.binding() if unit.ref == _BINDING_REF else made.compiler(unit.ref, os.path.dirname(unit.output))
        if self.is_hipified and unit.ref != _BINDING_REF:
            command, source = hipify.redirected(command, self.workspace), hipify.copy_of(source)
        flag = "@"
        if made.is_device(unit.ref):
            source, flag = made.device_source(source), self.request.accelerator.response_file_flag
        if "debug" in self.plan.modes and "," not in self.workspace + self.notes:
            mapping = [f"-fdebug-prefix-map={self.workspace}={self.notes}"]
            command += self.request.accelerator.through(mapping) if made.is_device(unit.ref) else mapping
        programs = next(index for index, word in enumerate(command) if word.startswith("-"))
        command += [*precompiled_flags, "-MD", "-MF", f"{unit.output}.d", "-c", source, "-o", unit.output]
        # Launchers cache neither intermediate files nor the use of a precompiled header.
        is_launched = not precompiled_flags and "dump_ir" not in self.plan.modes
        launcher = commands.launcher() if is_launched and len(host.programs(command[:programs])) == 1 else []
        return Step(unit.output, [*launcher, *made.shortened(command, programs, unit.output, flag)])

    def link_steps(self, units: Sequence[Unit], compiled: Sequence[Unit]) -> list[Step]:
        objects, after = [unit.output for unit in units], [unit.output for unit in compiled]
        steps = []
        if command := self.commands.device_link(objects, _DEVICE_LINK):
            steps.append(Step(_DEVICE_LINK, command, after))
            objects, after = [*objects, _DEVICE_LINK], [_DEVICE_LINK]
        return [*steps, Step(_LIBRARY, self.commands.link(objects or ["-lc"], _LIBRARY), after, f" >{_TRACE}")]

    def settle(self, unit: Unit) -> Inputs:
        """The inputs of an object that was just compiled."""
        listed = parse_depfile(os.fsdecode(files.read(self.path(f"{unit.output}.d"))))
        read = self.dependencies.paths_read(listed, self.workspace)
        if unit.ref == _BINDING_REF:
            return self.dependencies.beyond({}, read)
        # A depfile may leave out what only the device pass includes, and knows only the copies that hipify made.
        is_complete = not self.commands.is_device(unit.ref) and not self.is_hipified
        inputs = self.dependencies.reach(unit.ref, read if is_complete else None)
        return inputs | self.dependencies.beyond(inputs, read)

    def keep_objects(self, compiled: Sequence[Unit]) -> None:
        """Also after a failure, so that mending one source does not compile the others again."""
        done = ninja.seconds(self.workspace)
        settled = {unit: self.settle(unit) for unit in compiled if unit.output in done}
        fresh = {ref: digest for inputs in settled.values() for ref, digest in inputs.items()}
        self.dependencies.check_steady(fresh)
        self.inputs |= fresh
        for unit, inputs in settled.items():
            parts.keep(unit.place, self.path(unit.output), inputs)

    def link_inputs(self) -> Inputs:
        traced = re.findall(r"^\(?(.*?\.[ao])(?:[()].*)?$", os.fsdecode(files.read(self.path(_TRACE))), re.MULTILINE)
        scripts = re.findall(
            r"(?:^@|-script[=,]|-list[=,]|-T,?)(/[^,\n]+)", "\n".join(self.plan.link_flags), re.MULTILINE
        )
        # The start-up objects of a compiler that lives outside /usr are not the author's.
        own = (path for path in traced if not re.search(r"/lib(64)?/(gcc|clang)/|/sysroot/", path))
        read = self.dependencies.paths_read([*own, *scripts], self.workspace)
        inputs = self.dependencies.beyond({}, filter(os.path.exists, read))
        self.dependencies.check_steady(inputs)
        return inputs

    def run(self) -> Entry:
        plan, units = self.plan, self.units()
        compiled = [unit for unit in units if not self.reuse(unit)]
        reached = {r: d for u in compiled if u.ref != _BINDING_REF for r, d in self.dependencies.reach(u.ref).items()}
        for flag in plan.link_flags:
            if flag.startswith("/") and flag.endswith(LINK_INPUTS):
                self.dependencies.note(plan.ref(flag))
        if self.is_hipified and reached:
            own = [ref for ref, digest in reached.items() if digest and not ref.startswith(OURS)]
            hipify.translate({plan.path(ref): self.dependencies.text(ref) for ref in own}, self.supervisor)
        header_flags, headers = self.precompile(compiled)
        steps = [header.step() for header in headers]
        steps += [self.step(unit, header_flags.get(unit.ref, [])) for unit in compiled]
        try:
            with jobs.slots(plan.kind, len(steps)) as taken:
                ninja.run([*steps, *self.link_steps(units, compiled)], self.supervisor, taken)
        except Failed:
            # An error in a file that was being saved is not the author's.
            self.dependencies.check_steady(reached)
            with suppress(OSError):
                self.keep_objects(compiled)
            raise
        self.keep_objects(compiled)
        for header in headers:
            header.keep()
        return self.publish(units, self.inputs | self.link_inputs())

    def needs(self, library: bytes) -> dict[str, Any]:
        plan, toolchain = self.plan, self.commands.toolchain
        needs: dict[str, Any] = dict(binary.system_needs(library))
        flags = [*self.commands.cxx_flags(), *plan.device_flags, *plan.environment.get("CFLAGS", ())]
        if features := cpu.features_needed(toolchain.host, [*toolchain.host.command[1:], *flags]):
            needs["cpu"] = features
        if toolchain.device:
            needs["toolkit"] = toolchain.device.version
        if plan.kind != "aten":
            needs["torch"] = runtime.STABLE_SINCE
        return needs

    def publish(self, units: Sequence[Unit], inputs: Inputs) -> Entry:
        plan, request, linked = self.plan, self.request, files.read(self.path(_LIBRARY))
        flags = [*plan.device_flags, *plan.dlink_flags, *plan.link_flags, *plan.aot_flags]
        if (library := request.accelerator.finished(linked, flags)) is not linked:
            with open(self.path(_LIBRARY), "wb") as file:
                file.write(library)
        is_static = plan.kind != "kernel"
        manifest = Manifest(
            name=plan.name,
            recipe=request.recipe,
            local=request.local,
            abi=request.abi,
            inputs=inputs,
            wanted=list(plan.targets),
            targets=list(self.commands.targets),
            needs=self.needs(library),
            compilers=self.compilers,
            digest=files.sha256(library),
            module=binary.python_module(library, plan.module) if is_static else None,
            registers=binary.registrations(map(self.path, [_LIBRARY, *(u.output for u in units)] * is_static)),
        )
        staged = Entry(self.path("entry"), manifest)
        took = ninja.seconds(self.workspace)
        names = {unit.output: unit.ref for unit in units} | {_DEVICE_LINK: "device link", _LIBRARY: "link"}
        times = {names.get(output, "precompiled header"): seconds for output, seconds in took.items()}
        files.write(os.path.join(staged.folder, "times.json"), json.dumps(times))
        os.rename(self.path(_LIBRARY), staged.library)
        if "dump_ir" in plan.modes:
            shutil.copytree(
                self.path("objects"), f"{staged.folder}/ir", ignore=shutil.ignore_patterns("*.o", "*.d", "*.entry")
            )
        return Entry(cache.publish(staged.folder, manifest.encode(), "ops", plan.name, request.key), manifest)


def notes_folder(request: Request) -> str:
    return cache.path("notes", request.plan.name, request.key)


def run(request: Request, stamps: Stamps) -> Entry:
    """Build and publish. Raises `Edited` if an input changed meanwhile; pass the same `stamps` to the next attempt."""
    plan, toolchain, remarks = request.plan, setting.toolchain(request.plan), []
    with cache.workspace() as workspace:
        notes = files.cache_folder("notes", plan.name, request.key)
        # A debugger, or an editor that follows an error, finds generated sources here after the build.
        setting.write_generated(plan, notes)
        log = os.path.join(notes, "build.log")
        files.write(log, "")
        unseen = " (no device is visible)" * (plan.target_origin == "default" and not request.machine.devices)
        console.say(f"building {plan.name!r} for {plan.backend} {' '.join(plan.targets)}{unseen}")
        try:
            build = _Build(request, toolchain, Supervisor(f"building {plan.name}", workspace, log), stamps)
            if remark := setting.older_standard(build.commands):
                remarks.append(remark)
                console.say(remark)
            return build.run()
        except Failed as failure:
            raise diagnosis.explain(plan, failure, log, remarks) from None
        except FileNotFoundError as error:
            if os.path.isdir(workspace) and os.path.isdir(notes):
                raise
            raise Edited(error.filename) from None  # the cache was cleared under this build
        finally:
            cache.note_growth(cache.size_of(notes))
