"""Laying prebuilt ops, their sources and their tuning results out in the packages that ship them."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Sequence

from op_builder import console, files
from op_builder.builders import describe, shipping
from op_builder.builders.base import OpBuilder
from op_builder.errors import OpBuilderError
from op_builder.store import cache, manifest
from op_builder.tuning.tables import SHIPPED
from op_builder.wheels import shim


def package_of(builder: OpBuilder) -> str:
    if "." in (absolute := builder.absolute_name() or ""):
        return absolute.rpartition(".")[0]
    if type(builder).__module__ == "__main__" and not absolute:
        raise OpBuilderError(
            f"{type(builder).__name__} is defined in setup.py, where no installed code can reach it. Move it into the "
            "package, or give it an absolute_name()."
        )
    package = getattr(sys.modules.get(type(builder).__module__), "__package__", None) or ""
    if package and absolute:
        raise OpBuilderError(f"the absolute_name() {absolute} is outside the package. Use {package}.{absolute}.")
    return package


class Layout:
    """`source` and `destination` give a package's folder, from its dotted name. They may be the same."""

    def __init__(self, source: Callable[[str], str], destination: Callable[[str], str]) -> None:
        self._source, self._destination = source, destination
        self.written: list[str] = []

    def _copy(self, source: str, destination: str) -> None:
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        if not (os.path.exists(destination) and os.path.samefile(source, destination)):
            shutil.copy(source, destination)
        self.written.append(destination)

    def add(self, builders: Sequence[OpBuilder], shipments: Sequence[shipping.Shipment]) -> None:
        """The binaries that their packages held before are removed."""
        for builder in builders:
            earlier = os.path.join(self._destination(package_of(builder)), cache.PREBUILT_FOLDER)
            shutil.rmtree(earlier, ignore_errors=True)
            self._add_sources(builder)
        for builder, entries, tables in shipments:
            folder, name = self._destination(package_of(builder)), describe.name_of(builder)
            for entry in entries:
                for source in (os.path.join(entry.folder, manifest.MANIFEST), entry.library):
                    self._copy(source, os.path.join(folder, cache.PREBUILT_FOLDER, name, *source.split("/")[-2:]))
            for table in tables:
                self._copy(table, os.path.join(folder, SHIPPED, name, os.path.basename(table)))

    def _add_sources(self, builder: OpBuilder) -> None:
        """So that a machine that no variant fits can compile, and an import by `absolute_name()` works."""
        top = package_of(builder).partition(".")[0]
        source, destination = self._source(top), self._destination(top)
        paths = [os.path.relpath(path, source) for path in shipping.source_files(builder)]
        inside = [path for path in paths if not path.startswith(os.pardir)]
        for path in inside:
            self._copy(os.path.join(source, path), os.path.join(destination, path))
        if paths and not inside and source != destination:
            name = describe.name_of(builder)
            console.say(f"the sources of {name!r} lie outside {top}, so the wheel cannot compile them")
        if (absolute := builder.absolute_name()) and not describe.has_schemas(builder):
            home, _, module = absolute.rpartition(".")
            path = os.path.join(self._destination(home), f"{module}.py")
            for taken in (path, os.path.join(self._source(home), f"{module}.py")):
                if os.path.exists(taken) and not files.read(taken).startswith(shim.HEADER.encode()):
                    raise OpBuilderError(f"the absolute_name() {absolute} is taken by {taken}. Choose another.")
            files.write(path, shim.text(builder, self._source(home)))
            self.written.append(path)
