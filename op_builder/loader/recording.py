"""What each process under `op-builder record` notes of the binaries and tuning tables that it uses.

The notes are copies in a folder of the command's, since a program may clear its cache or have several:
`entries/ENTRY`, and `tuning/NAME/DIGEST.json`. Each arrives by a rename, so processes need no lock.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from op_builder import files
from op_builder.errors import OpBuilderError
from op_builder.store import cache, manifest
from op_builder.store.manifest import Entry

VARIABLE = "_OP_BUILDER_RECORDING"
ENTRIES, TUNING = "entries", "tuning"


def _folder() -> str | None:
    """None also in a process that has outlived the command."""
    folder = os.environ.get(VARIABLE)
    return folder if folder and os.path.isdir(folder) else None


@contextmanager
def _noting(name: str, place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if _folder() and not os.path.exists(place):  # else another process was first
            raise OpBuilderError(f"`op-builder record` cannot keep a copy of {name!r}: {error}") from None


def note_binary(entry: Entry) -> None:
    """One that a wheel holds stays there: it may have been stripped, or linked to its neighbours by auditwheel."""
    folder = _folder()
    if not folder or os.path.dirname(os.path.dirname(entry.folder)).endswith(f"/{cache.PREBUILT_FOLDER}"):
        return
    place = os.path.join(folder, ENTRIES, os.path.basename(entry.folder))
    if os.path.exists(place):
        return
    with _noting(entry.manifest.name, place):
        os.mkdir(staged := os.path.join(folder, os.urandom(8).hex()))
        for path in (os.path.join(entry.folder, manifest.MANIFEST), entry.library):
            shutil.copy(path, staged)
        os.rename(staged, place)


def note_table(name: str, table: Mapping[str, Any]) -> None:
    if folder := _folder():
        place = os.path.join(folder, TUNING, name, f"{files.key_of(table)}.json")
        with _noting(name, place):
            files.write(place, json.dumps(table))
