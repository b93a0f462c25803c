"""Precompiled headers, for the libraries that a device op's sources start with.

They are compiled ahead of the op's macros, but for those that they test. So all variants of an op share them, and a
macro may have the name of one of CUB's template parameters. NVRTC notices no edit to them: the cache must.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Any

from op_builder import files, hashing, options
from op_builder.build import jobs, lexer
from op_builder.build.inputs.compile_inputs import CompileInputs
from op_builder.build.rtc import leading
from op_builder.build.rtc.pool import Job, Reply
from op_builder.build.rtc.program import Head, Program
from op_builder.store import cache, locks, parts
from op_builder.store.request import Request

# These take less time to compile than to fetch.
_QUICK = r"c(?!omplex)[a-z]+|(?!cooperative)\w+\.h|op_builder/.*"
_DIRECTIVE = re.compile(rb"\n[ \t]*#(?:.*\\\r?\n)*.*")
# The directives in which a macro that came earlier makes a difference: conditions, and names that are given a meaning.
_TESTING = re.compile(r"#[ \t]*(?:(?:el)?if(?:n?def)?\b.*|(?:define|undef)[ \t]+\w+(?:[ \t]+\w+\s*$)?)", re.MULTILINE)
_CONDITION = re.compile(r"#[ \t]*(?:el)?if\b(.*)")
_DEFINITION = re.compile(r"#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?(.*)")
_DEFINED = re.compile(r"\bdefined[\s(]+\w+")
# Knowing this spares a first try without them.
_SURELY_TESTED = r"NDEBUG|_*(CCCL|CUB|CUDA|CUTE|CUTLASS|LIBCUDACXX|THRUST)_\w+"
# One takes up to 500 MB. In a smaller cache it would push the ops out.
_SMALLEST_CACHE = 2 * 1000**3
_IN_USE = "using precompiled header file"


def _reached_by_conditions(directives: str) -> set[str]:
    """The names that a condition meets as its macros are expanded, whichever of their definitions holds."""
    named_by: dict[str, set[str]] = defaultdict(set)
    for name, parameters, body in _DEFINITION.findall(directives):
        named_by[name] |= {*lexer.IDENTIFIER.findall(body)} - {*lexer.IDENTIFIER.findall(parameters)}
    conditions = _DEFINED.sub("", "\n".join(_CONDITION.findall(directives)))
    return lexer.reached(lexer.IDENTIFIER.findall(conditions), named_by)


def _tested_in(paths: Iterable[str]) -> list[str]:
    """Only the lines of directives go through the lexer, which would take a second for all of CUB."""
    lines = (line for path in paths for line in _DIRECTIVE.findall(b"\n" + files.read(path)))
    directives = "\n".join(lexer.spliced(os.fsdecode(line)) for line in dict.fromkeys(lines))
    tested = lexer.IDENTIFIER.findall("\n".join(_TESTING.findall(directives)))
    return sorted({*tested, *_reached_by_conditions(directives)})


class Precompiled:
    """For one target. After `prepare`, compile with its `head` and `flags`, and count `listed` among what was read.

    If it has a `reply`, that compile has been done.
    """

    def __init__(self, program: Program, target: str, request: Request, tracker: CompileInputs) -> None:
        self._program, self._target, self._request, self._tracker = program, target, request, tracker
        self._place = "", "", ""
        self.head = Head()
        self.flags: list[str] = []
        self.listed: list[str] = []
        self.reply: Reply | None = None

    def _hides(self, names: Iterable[str]) -> bool:
        """Whether the author has a file by one of these names, which would be taken in place of the library's."""
        folders = self._program.users_folders
        present = {os.path.basename(path) for folder in folders for path in files.children(folder)}
        likely = (name for name in names if name.partition("/")[0] in present)
        return any(os.path.isfile(f"{folder}/{name}") for name in likely for folder in folders)

    def _facts(self, listed: list[str]) -> dict[str, Any] | None:
        """Of the files that a head has read. None if the author has a hand in them."""
        folders, tracker = self._program.library_folders, self._tracker
        names = tracker.ownership.names(listed, folders) | tracker.probed_by_toolchain(listed)
        libraries = tuple(f"{folder}/" for folder in folders)
        if not listed or not all(each.startswith(libraries) for each in listed) or self._hides(names):
            return None
        return {"listed": listed, "names": sorted(names), "tested": _tested_in(listed)}

    def _make(self, head: Head, path: str, can_save: bool, compile: Callable[[Job], Reply]) -> dict[str, Any] | None:
        """Where NVRTC saves nothing the file is empty. The record still says which macros the headers test."""
        flags = [f"--create-pch={path}"] if can_save else []
        reply = compile(self._program.job(self._target, head.text, flags))
        if reply.has_failed or not (facts := self._facts(reply.listed)):
            return None
        if not reply.has_precompiled:
            files.write(path, b"")
        parts.keep(self._place, path, self._tracker.of_ours(reply.listed), **facts)
        return facts

    def _is_first_to_ask(self, key: str) -> bool:
        note = cache.path("probes", f"{key}.wanted")
        is_first = not os.path.exists(note) and not os.path.isdir(cache.path("headers", "nvrtc", key))
        files.write(note, b"")
        return is_first

    def _without(self, names: list[str], head: Head, compile: Callable[[Job], Reply]) -> Reply | None:
        """The whole program at once, which takes half the time. None unless `head` turns out to be the right one."""
        program = self._program
        reply = compile(program.job(self._target, program.text(head), (), program.names()))
        if reply.has_failed:
            return None
        facts = self._facts(list(takewhile(lambda path: not program.includes_after_head(path), reply.listed)))
        return reply if facts and program.head(names, {*head.macros, *facts["tested"]}) == head else None

    def prepare(self, address: int | None, compile: Callable[[Job], Reply]) -> None:
        """`address` is the worker's. If anything is amiss, the sources are compiled as they are written."""
        program = self._program
        names = leading.includes(program.paths, program.users_folders)
        if all(re.fullmatch(_QUICK, name) for name in names):
            return
        can_save = address is not None and not 0 < options.cache_limit < _SMALLEST_CACHE
        head = program.head(names, [name for name in program.macros if re.fullmatch(_SURELY_TESTED, name)])
        key_of = partial(hashing.key_of, self._request.compilers, can_save and address, program.flags(self._target))
        if not program.plan.has_siblings and self._is_first_to_ask(key_of(head.text)):
            self.reply = self._without(names, head, compile)
            if self.reply:
                self.head = head
                return
        while True:
            key = key_of(head.text)
            self._place, path = ("headers", "nvrtc", key), os.path.join(program.workspace, f"{key}.pch")
            with locks.held(key, "precompiling headers", jobs.check_cancelled):
                record = parts.fetch(self._place, self._request, path) or self._make(head, path, can_save, compile)
            if not record or self._hides(record["names"]):
                return
            wider = program.head(names, {*head.macros, *record["tested"]})
            if wider == head:
                break
            head = wider
        self.head, self.listed = head, record["listed"]
        self.flags = [f"--use-pch={path}"] if os.path.getsize(path) else []

    def check(self, reply: Reply) -> None:
        """If NVRTC has passed it over, as when its heap lay elsewhere, the next build makes another."""
        if self.flags and not reply.has_failed and _IN_USE not in reply.log:
            cache.discard(cache.path(*self._place))
