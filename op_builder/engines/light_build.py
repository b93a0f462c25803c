"""A build of an ATen op on light headers. It raises `Unfit` if the op needs torch's own."""

from __future__ import annotations

import os
import re
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress

from op_builder import files
from op_builder.accelerator import runtime
from op_builder.accelerator.base import Toolchain
from op_builder.engines import build, context, link_inputs, precompiled
from op_builder.engines.build import Build, Unit
from op_builder.engines.commands import Commands
from op_builder.engines.snapshot import Inputs
from op_builder.engines.supervisor import Failed
from op_builder.engines.torch_flags import TorchFlags
from op_builder.light import blame, fitness, flags, headers, lexer, linking, names, operators
from op_builder.plan import GENERATED, Plan
from op_builder.store import cache, manifest
from op_builder.store.manifest import Entry
from op_builder.store.request import Request

_FOLDER = "light"
_RUNTIME_REF = f"{GENERATED}/op_builder_light/python.cpp"
_FAILED_STEP = re.compile(r"^FAILED: (?:\[code=\d+\] )?(\S+).*\n.*\n((?:(?!\[\d+/\d+\] |ninja: ).*\n)*)", re.MULTILINE)
_BUILDS_RECALLED = 5


class Unfit(Exception):
    """Light headers do not serve the op. `line` is the author's line that they could not compile."""

    def __init__(self, reason: str, missing: str | None = None, line: str | None = None) -> None:
        self.facts = {"served": False, "reason": reason, "missing": missing, "line": line}


def _lacking(name: str, line: str | None = None) -> Unfit:
    return Unfit(f"they lack {name}", name, line)


def _flags_as_code(plan: Plan) -> str:
    words = [*plan.defines, *plan.compile_flags, *plan.environment.get("CXXFLAGS", ())]
    return "\n".join(f"#define {word.removeprefix('-D').replace('=', ' ', 1)}" for word in words if "/" not in word)


def _surely_missing(plan: Plan, texts: Mapping[str, str]) -> str | None:
    return fitness.surely_missing(names.scan(names.unconditional(texts.get(ref, "")) for ref in plan.sources))


def _recall(request: Request, texts: Mapping[str, str]) -> None:
    """Raises if a line that made an earlier version of the op fall back is still there."""
    keys = cache.recent_first(files.children(cache.path("ops", request.plan.name)))[:_BUILDS_RECALLED]
    lines = {line.strip() for text in texts.values() for line in text.split("\n")}
    for folder in (folder for key in keys for folder in files.children(key)):
        with suppress(files.Damaged):
            earlier = manifest.read(folder).manifest
            facts = earlier.optional.get("light_headers", {})
            if facts.get("line") in lines and earlier.local == request.local:
                raise Unfit(facts["reason"], facts["missing"], facts["line"])


class LightBuild(Build):
    def make_commands(self, toolchain: Toolchain) -> Commands:
        if not (told := flags.of_torch()):
            raise Unfit("they do not know this torch's flags")
        # Hidden, so that no inline function of ours is ever taken for torch's of the same name.
        ours = "-isystem", _FOLDER, "-fvisibility-inlines-hidden"
        torch = TorchFlags(
            (*told.host, *ours),
            (*told.device, *ours[:2], *self.request.accelerator.through(ours[2:])),
            (sysconfig.get_path("include", scheme="posix_prefix"),),
            (*linking.flags(), *(["-lcudart"] if toolchain.device else [])),
        )
        return context.commands(self.plan, toolchain, self.supervisor, torch)

    def write_headers(self) -> None:
        """Raises `Unfit` where compiling would be in vain, or could give another op than torch's headers do."""
        expected = (self.compile_inputs.expected(source) for source in self.plan.sources)
        refs = [ref for inputs in expected for ref, digest in inputs.items() if digest]
        self.texts = {ref: self.snapshot.text(ref).decode(errors="replace") for ref in refs}
        self.names = names.scan([*self.texts.values(), _flags_as_code(self.plan)])
        if missing := _surely_missing(self.plan, self.texts):
            raise _lacking(missing)
        if "PYBIND11_MODULE" not in self.names.used:
            raise Unfit("it has no PYBIND11_MODULE")
        for folder in (*self.plan.include_dirs, *self.compile_inputs.outside):
            if any(os.path.isdir(os.path.join(folder, name)) for name in ("ATen", "c10", "pybind11")):
                raise Unfit(f"it takes torch's or pybind11's headers from {folder}")
        if any(header.startswith("cudnn") for header in self.names.headers):  # torch has its own ways to find it
            raise _lacking("cuDNN")
        _recall(self.request, self.texts)
        generated = headers.generate(self.names, runtime.torch_folder("include"))
        if tested := fitness.tested_in_vain(self.names, generated):
            raise Unfit(f"it asks the preprocessor about {tested}", tested)
        for name, text in generated.items():
            files.write(self.path(f"{_FOLDER}/{name}"), text)
        shutil.copytree(headers.RUNTIME, self.path(os.path.dirname(_RUNTIME_REF)), copy_function=shutil.copyfile)

    def units(self) -> list[Unit]:
        key = files.key_of(self.compilers, self.request.local, self.request.abi)
        os.makedirs(self.path("objects/light"))
        python = Unit(_RUNTIME_REF, "objects/light/python.o", ("objects", "binding", key))
        self.all_units = [*super().units(), python]
        return self.all_units

    def precompile(self, units: Sequence[Unit]) -> list[precompiled.Precompiled]:
        return []

    def command(self, unit: Unit, action: str, output: str) -> list[str]:
        if unit.ref != _RUNTIME_REF:
            return super().command(unit, action, output)
        python = [word for folder in self.commands.torch.include_dirs for word in ("-isystem", folder)]
        own = ["-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-w", *python]
        own += self.plan.environment.get("CXXFLAGS", ())
        return [*self.commands.toolchain.host.command, *own, action, unit.ref, "-o", output]

    def inputs_of(self, unit: Unit) -> Inputs:
        return {} if unit.ref == _RUNTIME_REF else super().inputs_of(unit)

    def preprocessed(self, unit: Unit, folders: Sequence[str]) -> blame.Preprocessed:
        """With these folders in the place of the light one."""
        command = self.command(unit, "-E", output := f"{unit.output}.i")
        at = command.index(_FOLDER)
        command[at - 1 : at + 1] = [word for each in folders for word in ("-isystem", self.commands.plain_path(each))]
        with_macros = self.request.accelerator.through(["-dD"]) if self.commands.is_device(unit.ref) else ["-dD"]
        self.supervisor.run([*command, *with_macros], {"CCACHE_DISABLE": "1"})
        text = files.read(self.path(output)).decode(errors="replace")
        return blame.Preprocessed(text, lambda path: self.text_at(path) is not None)

    def text_at(self, path: str) -> str | None:
        """That of the author's file which a compiler calls `path`."""
        return self.by_path.get(os.path.normpath(self.commands.linked_path(path)))

    def is_authors(self, unit: Unit, error: blame.Error) -> bool:
        source, name = self.text_at(error.path), error.missing
        if source is None or not (name or error.is_syntax):
            return False
        include = runtime.torch_folder("include")
        torchs = [include, os.path.join(include, "torch/csrc/api/include")]
        if error.header:
            return not any(os.path.exists(os.path.join(folder, error.header)) for folder in torchs)
        if name and not error.undeclared and operators.is_in_tensor(name, include):  # the usual case, told sooner
            return False
        try:
            real = self.preprocessed(unit, torchs)
            code = lexer.code("\n".join([*self.texts.values(), _flags_as_code(self.plan)]))
            return blame.is_authors(error, source, code, self.preprocessed(unit, [_FOLDER]), real)
        except (Failed, ValueError):  # or its flags are in a response file
            return False

    def diagnosed(self, failure: Failed) -> Failed | Unfit:
        self.by_path = {os.path.normpath(self.plan.path(ref)): text for ref, text in self.texts.items()}
        units = {unit.output: unit for unit in self.all_units}
        steps = ((units.get(output), blame.first_error(text)) for output, text in _FAILED_STEP.findall(failure.output))
        errors = [(unit, error) for unit, error in steps if unit and error]
        if own := next((error for unit, error in errors if self.is_authors(unit, error)), None):
            return Failed(own.text)
        if not errors:
            return Unfit("it does not compile or link with them")
        error = errors[0][1]
        lines = (self.text_at(error.path) or "").split("\n")
        line = "".join(lines[error.line - 1 : error.line]).strip()
        if error.missing:
            return _lacking(error.missing, line if error.missing in line else None)
        return Unfit(f"it does not compile with them: {error.message[:200]}")

    def run(self) -> Entry:
        self.toolchain_key = files.key_of(self.toolchain_key, "light")
        self.optional["light_headers"] = {"served": True}
        self.write_headers()
        try:
            return super().run()
        except Failed as failure:
            raise failure if failure.timed_out else self.diagnosed(failure) from None

    def publish(self, units: Sequence[Unit], inputs: Inputs) -> Entry:
        if symbol := linking.missing_symbol(self.path(build.LIBRARY)):
            raise Unfit(f"this torch does not export {symbol}", symbol)
        if self.commands.users_link_flags():
            theirs = {
                os.path.realpath(runtime.torch_folder("lib")),
                *map(os.path.realpath, self.commands.toolchain.library_dirs),
            }
            traced = link_inputs.traced_files(os.fsdecode(files.read(self.path(build.TRACE))))
            if other := linking.built_on_torch(p for p in traced if os.path.realpath(os.path.dirname(p)) not in theirs):
                raise Unfit(f"it links {os.path.basename(other)}, which was built on torch's own")
        return super().publish(units, inputs)
