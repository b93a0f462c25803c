"""The host's C and C++ compilers: finding them without a process, and asking them once what they are."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from typing import Any

from op_builder import files
from op_builder.errors import OpBuilderError, Unavailable
from op_builder.record import Record

MODE_FLAGS = {
    "debug": ["-g", "-O0"],
    "asan": ["-g", "-fsanitize=address", "-fno-omit-frame-pointer"],
    "dump_ir": ["-save-temps=obj"],
}
# The first releases with the whole of C++17, which torch's headers and ours need.
_OLDEST = {"gcc": 9, "clang": 9}
# Folders in these are the user's. The compiler would list them among its own.
SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")
_PROBE_SECONDS = 60


class Located(Record):
    command: tuple[str, ...]
    reason: str


class Compiler(Record):
    command: tuple[str, ...]
    reason: str
    family: str
    version: str
    # Programs that do the work behind the command, which may be a wrapper that outlives them.
    parts: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.family} {self.version} ({shlex.join(self.command)})"

    @property
    def major(self) -> int:
        return int(self.version.split(".")[0])


def is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def split_variable(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise OpBuilderError(f"{variable} is {os.environ[variable]!r}, which a shell would refuse: {error}.") from None


def from_variable(variable: str) -> Located | None:
    """The command in a variable such as `CXX="ccache g++"`. Its program may be missing."""
    whole = os.environ.get(variable, "")
    words = [whole] if is_program(whole) else split_variable(variable)
    if not words:
        return None
    found = shutil.which(words[0])
    return Located((os.path.abspath(found) if found else words[0], *words[1:]), variable)


def on_path(*names: str) -> Located | None:
    found = next(filter(None, map(shutil.which, names)), None)
    return Located((os.path.abspath(found),), "PATH") if found else None


def locate_cxx() -> Located | None:
    found = from_variable("CXX") or on_path("c++", "g++", "clang++")
    return found if found and is_program(found.command[0]) else None


def locate_cc() -> Located | None:
    found = from_variable("CC")
    return found if found and is_program(found.command[0]) else None


def environment() -> dict[str, str]:
    """The environment of every tool: UTF-8 text and English messages, whatever the user's locale."""
    variables = {**os.environ, "LC_ALL": "C.UTF-8", "LANGUAGE": ""}
    if "asan" in variables.get("LD_PRELOAD", ""):
        del variables["LD_PRELOAD"]
    return variables


def ask(command: Sequence[str]) -> str:
    """Run a quick tool, and return all that it printed."""
    import subprocess

    variables = {name: value for name, value in environment().items() if name not in SEARCH_VARIABLES}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=variables, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"`{shlex.join(command)}` did not run: {error}") from None
    output = os.fsdecode(done.stdout + done.stderr)
    if done.returncode:
        raise Unavailable(f"`{shlex.join(command)}` failed with status {done.returncode}:\n{output[-2000:].strip()}")
    return output


def programs(command: Sequence[str]) -> list[str]:
    """The files that a command such as `ccache g++ -m64` runs."""
    return [found for word in command if not word.startswith("-") and (found := shutil.which(word))]


def remembered_facts(topic: object, found: Located, probe: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Facts about a compiler, asked again once it, or one of the `parts` among the facts, has changed."""

    def stamps(paths: Sequence[str]) -> str:
        return files.key_of([files.stamp(path) for path in paths])

    def stamped() -> dict[str, Any]:
        facts = probe()
        return {**facts, "stamps": stamps(facts.get("parts", ()))}

    question = topic, found.command, stamps(programs(found.command))
    return files.remembered(question, stamped, lambda facts: facts["stamps"] == stamps(facts.get("parts", ())))


def macros(command: Sequence[str], *flags: str) -> dict[str, str]:
    return _macros_in(ask([*command, *flags, "-x", "c++", "-dM", "-E", os.devnull]))


def _macros_in(output: str) -> dict[str, str]:
    return dict(re.findall(r"^#define (\w+) (.*)$", output, re.MULTILINE))


def identify(found: Located) -> Compiler:
    """Ask a compiler with gcc's command line what it is."""

    def probe() -> dict[str, Any]:
        output = ask([*found.command, "-v", "-x", "c++", "-dM", "-E", os.devnull])
        defined = _macros_in(output)
        if "__clang__" in defined:
            family, names = "clang", ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")
        elif "__GNUC__" in defined:
            family, names = "gcc", ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")
        else:
            raise Unavailable(f"{found.command[0]} (from {found.reason}) is neither gcc nor clang. Set CXX to one.")
        searched = output.partition("#include <...> search starts here:")[2].partition("End of search list.")[0]
        return {
            "family": family,
            "version": ".".join(defined[name] for name in names),
            "parts": re.findall(r'^ "?(/[^"\n]+?)"? (?:-E|-cc1) ', output, re.MULTILINE)[:1],
            "include_dirs": [os.path.realpath(line.strip()) for line in searched.splitlines() if line.strip()],
        }

    facts = remembered_facts("compiler", found, probe)
    return Compiler(*found, facts["family"], facts["version"], tuple(facts["parts"]), tuple(facts["include_dirs"]))


def cxx() -> Compiler:
    found = locate_cxx()
    if found is None:
        stated = os.environ.get("CXX", "").strip()
        where = f"CXX is {stated!r}, which is not a program" if stated else "c++, g++ and clang++ are not on PATH"
        raise Unavailable(f"no C++ compiler: {where}. Install one (`apt install g++`), or set CXX.")
    compiler = identify(found)
    if compiler.major < _OLDEST[compiler.family]:
        raise Unavailable(f"{compiler} is too old. Set CXX to {compiler.family} {_OLDEST[compiler.family]} or newer.")
    return compiler


def same_standard_library(cxx: Compiler, toolkit: str) -> list[str]:
    """Flags that keep a conda toolkit's clang, which has a libstdc++ of its own, on the system compiler's."""
    if not os.path.isdir(os.path.join(toolkit, "conda-meta")) or "/usr/include" not in cxx.include_dirs:
        return []
    return [f"--target={os.uname().machine}-linux-gnu", "--gcc-toolchain=/usr", "--sysroot=/"]


def run_path(folders: Sequence[str]) -> list[str]:
    """Lets a library find its toolkit's runtime under a torch that does not bring one."""
    return [word for folder in folders for word in ("-Xlinker", "-rpath", "-Xlinker", folder)]
