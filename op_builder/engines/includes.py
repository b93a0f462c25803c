"""Which files a source depends on, and whether they held still while it compiled.

Two views are combined. Following `#include` lines gives each header a ref that says how it was found, and the places
where a new file would take its place. The compiler's depfile says which of them were really read, and adds those
that only the preprocessor can find.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise

from op_builder import files
from op_builder.plan import FILE_FLAGS, GENERATED, INCLUDE_FLAGS, OURS
from op_builder.store.request import Request

Inputs = dict[str, str | None]
Stamps = dict[str, tuple[int, int, int, int] | None]

_INCLUDE = re.compile(rb'(?:#[ \t]*include(?:_next)?|(__has_include)[ \t]*\()[ \t]*(?:"([^"\n\0]+)"|<([^>\n\0]+)>)')


class Edited(Exception):
    """A file changed while it was being compiled. The text is its path."""


def parse_depfile(text: str) -> list[str]:
    """The prerequisites of the first rule in a Makefile as compilers write it."""
    rule = re.split(r":(?:\s|$)", text.replace("\\\n", " "), maxsplit=1)[-1].partition("\n")[0]
    words = re.findall(r"(?:\\[ \t]|[^ \t\r])+", rule)
    return [re.sub(r"\\([ \t#:])", r"\1", word).replace("$$", "$") for word in words]


def following(flags: Sequence[str], names: Sequence[str]) -> list[str]:
    return [value for flag, value in pairwise(flags) if flag in names]


class Dependencies:
    """`owned` folders belong to the toolchain, torch or Python, whose versions stand for their headers.

    `stamps` outlives an attempt, so that a file that turned up late is known from the start of the next one.
    """

    def __init__(self, request: Request, owned: Iterable[str], stamps: Stamps) -> None:
        self._request, self._plan, self._stamps = request, request.plan, stamps
        self._owned = tuple({f"{form(folder)}/" for folder in owned for form in (os.path.normpath, os.path.realpath)})
        self._real = cache(os.path.realpath)
        flags = [*self._plan.cxx_flags, *self._plan.device_flags]
        searched = [*self._plan.include_dirs, *following(flags, INCLUDE_FLAGS)]
        labels = {folder: label for label, folder in self._plan.folders.items()}
        self._search = [*dict.fromkeys(labels[folder] for folder in searched), GENERATED, OURS]
        self._forced = [self._plan.ref(path) for path in following(flags, FILE_FLAGS) if path.startswith("/")]
        self._named: dict[str, dict[str, bool]] = {}
        self._started = time.time_ns() - files.CLOCK_TICK_NS
        for path in list(stamps):
            stamps[path] = files.stamp(path)
        self._noted: set[str] = set()

    def note(self, ref: str) -> str | None:
        """Take a file's stamp and digest, before the compiler reads it."""
        if ref not in self._noted and not ref.startswith(GENERATED):
            self._noted.add(ref)
            self._stamps[self._plan.path(ref)] = files.stamp(self._plan.path(ref))
        return self._request.digest(ref)

    def text(self, ref: str) -> bytes:
        label, _, name = ref.partition("/")
        try:
            return files.encode(self._plan.generated[name]) if label == GENERATED else files.read(self._plan.path(ref))
        except OSError:
            raise Edited(self._plan.path(ref)) from None

    def _named_in(self, ref: str) -> dict[str, bool]:
        """Each place that an include line could mean, and whether it matters just that a file is there."""
        if ref not in self._named:
            found = self._named[ref] = {}
            for is_probe, quoted, angled in _INCLUDE.findall(self.text(ref)):
                name = os.fsdecode(quoted or angled)
                folders = [ref.rpartition("/")[0]] * bool(quoted) + self._search
                for place in [name] if name.startswith("/") else (f"{folder}/{name}" for folder in folders):
                    if self.note(place) or not place.startswith((OURS, GENERATED)):
                        found[place] = found.get(place, False) or bool(is_probe)
        return self._named[ref]

    def reach(self, source: str, read: set[str] | None = None) -> Inputs:
        """What `source` may depend on. Given the real paths that were `read`, other existing files are left out."""
        pending = [source, *self._forced]
        inputs: Inputs = {ref: self.note(ref) for ref in pending}
        followed = set()
        while pending:
            ref = pending.pop()
            real = self._where(ref)
            if not inputs[ref] or real in followed or real.startswith(self._owned):
                continue
            followed.add(real)
            for place, is_probe in self._named_in(ref).items():
                digest = self.note(place)
                if place not in inputs and (read is None or not digest or is_probe or self._where(place) in read):
                    inputs[place] = digest
                    pending.append(place)
        return inputs

    def _where(self, ref: str) -> str:
        return os.path.normpath(ref) if ref.startswith(GENERATED) else self._real(self._plan.path(ref))

    def paths_read(self, paths: Iterable[str], workspace: str) -> set[str]:
        """Real paths, but for the workspace's own files, which stay relative to it."""
        inside = self._real(workspace) + "/"
        # Owned files are kept only as they are written: resolving the thousands that torch brings would take long.
        found = (path if path.startswith(self._owned) else self._real(os.path.join(workspace, path)) for path in paths)
        return {path.removeprefix(inside) for path in found}

    def beyond(self, known: Mapping[str, str | None], read: Iterable[str]) -> Inputs:
        """The files among `read` that following the include lines did not find."""
        have = {self._where(ref) for ref, digest in known.items() if digest}
        real_plan = self._plan._replace(folders={k: self._real(v) for k, v in self._plan.folders.items()})
        others = (path for path in read if path.startswith("/") and not path.startswith(self._owned))
        return {(ref := real_plan.ref(path)): self._request.digest(ref) for path in others if path not in have}

    def check_steady(self, inputs: Mapping[str, str | None]) -> None:
        """Raise `Edited` unless the digests are those of what the compiler read."""
        moved = []
        for ref, digest in inputs.items():
            if ref.startswith(GENERATED):
                continue
            path = self._plan.path(ref)
            is_same, now = files.digest(path) == digest, files.stamp(path)
            if path not in self._stamps:
                is_same = is_same and bool(now and now[1] < self._started)
            if not is_same or (digest and self._stamps.setdefault(path, now) != now):
                moved.append(path)
                self._stamps[path] = now
        if moved:
            raise Edited(moved[0])
