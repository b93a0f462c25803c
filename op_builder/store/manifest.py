"""An entry is a folder with a binary and `manifest.json`, named after the manifest's digest."""

from __future__ import annotations

import json
import os
from typing import Any

from op_builder import files
from op_builder.record import Record

FORMAT = 1
MANIFEST = "manifest.json"


class Damaged(Exception):
    """A stored thing cannot be used. The text says why."""


class Manifest(Record):
    """docs/formats.md describes each field. Wheels and bundles hold this, so a field is never removed or redefined."""

    name: str
    recipe: dict[str, Any]
    local: dict[str, Any]
    abi: dict[str, str]
    inputs: dict[str, str | None]
    wanted: list[str]
    targets: list[str]
    needs: dict[str, Any]
    compilers: dict[str, dict[str, Any]]
    digest: str
    module: str | None
    registers: dict[str, list[str]]

    def encode(self) -> bytes:
        return encode_record(self._asdict())


class Entry(Record):
    folder: str
    manifest: Manifest

    @property
    def library(self) -> str:
        return os.path.join(self.folder, library_name(self.manifest))

    @property
    def label(self) -> str:
        return " ".join([self.manifest.recipe["backend"], *self.manifest.targets])


def library_name(manifest: Manifest) -> str:
    return manifest.name + ("" if "standalone" in manifest.recipe.get("modes", ()) else ".so")


def encode_record(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, indent=1, sort_keys=True).encode()


def entry_name(record: bytes) -> str:
    return files.sha256(record)[:24]


def decode_record(record: bytes, name: str) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(record)
        version = fields["format"]
    except (ValueError, TypeError, KeyError):
        raise Damaged("its manifest is damaged") from None
    if entry_name(record) != name:
        raise Damaged("its manifest is damaged")
    if version != FORMAT:
        raise Damaged(f"its manifest has format {version}, and this op-builder reads {FORMAT}; upgrade op-builder")
    return fields


def decode(record: bytes, name: str) -> Manifest:
    fields = decode_record(record, name)
    if not set(Manifest._fields) <= set(fields) or not str(fields["name"]).isidentifier():
        raise Damaged("its manifest is not that of an op")
    return Manifest(*(fields[field] for field in Manifest._fields))


def record_in(folder: str) -> bytes:
    try:
        return files.read(os.path.join(folder, MANIFEST))
    except OSError as error:
        raise Damaged(f"its manifest cannot be read ({error.strerror})") from None


def read(folder: str) -> Entry:
    return Entry(folder, decode(record_in(folder), os.path.basename(folder)))


def verify(entry: Entry) -> None:
    if files.digest(entry.library) != entry.manifest.digest:
        raise Damaged("its library is missing or damaged")


def verify_installed(entry: Entry) -> None:
    """For a wheel's library, whose bytes `strip` and `auditwheel` change: is it an ELF file, and all there?"""
    try:
        with open(entry.library, "rb") as file:
            header, size = file.read(64), os.fstat(file.fileno()).st_size
    except OSError:
        raise Damaged("its library is missing") from None
    start, each, count = (int.from_bytes(header[a:b], "little") for a, b in ((40, 48), (58, 60), (60, 62)))
    if header[:4] != b"\x7fELF" or size < max(64, start + each * count):
        raise Damaged("its library is damaged")
