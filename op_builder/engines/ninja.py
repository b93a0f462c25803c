"""Running a build's steps with ninja."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from op_builder import files
from op_builder.accelerator import host
from op_builder.engines.supervisor import Supervisor
from op_builder.errors import Unavailable


class Step(NamedTuple):
    """Every workspace is new, so ninja only orders and runs steps. It never sees a user's path but in a command."""

    output: str
    command: Sequence[str]
    after: Sequence[str] = ()
    # Shell text of our own that follows the command, and that goes before it.
    tail: str = ""
    head: str = ""


def executable() -> str:
    """The ninja from our own dependency, which is found although its environment is not activated."""
    with suppress(ImportError):
        import ninja

        if ninja.BIN_DIR and host.is_program(program := os.path.join(ninja.BIN_DIR, "ninja")):
            return program
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("ninja") or ():
            if file.name == "ninja" and host.is_program(program := str(file.locate())):
                return program
    if found := shutil.which("ninja"):
        return found
    raise Unavailable("ninja is missing. Install it: `pip install ninja`.")


def run(steps: Sequence[Step], supervisor: Supervisor, jobs: int, variables: Mapping[str, str]) -> None:
    from ninja import ninja_syntax

    with open(
        os.path.join(supervisor.workspace, "build.ninja"), "w", encoding="utf-8", errors="surrogateescape"
    ) as out:
        writer = ninja_syntax.Writer(out, width=1 << 30)  # type: ignore[arg-type]
        writer.rule("run", "$text")
        for step in steps:
            text = ninja_syntax.escape(step.head + shlex.join(step.command) + step.tail)
            writer.build([step.output], "run", list(step.after), variables={"text": text})
    supervisor.run([executable(), "-v", f"-j{jobs}"], variables)


def seconds(workspace: str) -> dict[str, float]:
    """How long each step that succeeded took, by its output."""
    with suppress(FileNotFoundError):
        rows = (line.split("\t") for line in files.read(os.path.join(workspace, ".ninja_log")).decode().splitlines())
        return {row[3]: (int(row[1]) - int(row[0])) / 1000 for row in rows if len(row) == 5}
    return {}
