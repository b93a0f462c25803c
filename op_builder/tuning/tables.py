"""Stored winners and heuristics: JSON files in the package's `tuned/NAME` and in the cache's `tuning/NAME`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from op_builder import console, files
from op_builder.builders import describe
from op_builder.builders.base import OpBuilder
from op_builder.plan import OURS
from op_builder.store import cache, locks
from op_builder.store.manifest import Manifest
from op_builder.tuning import heuristic

FORMAT = 1
SHIPPED = "tuned"

Table = dict[str, Any]


def content_of(built: Manifest) -> str:
    """Names an op's code, from its default variant's manifest. That needs no sources."""
    own = {ref: digest for ref, digest in built.inputs.items() if digest and not ref.startswith((f"{OURS}/", "/"))}
    return files.key_of(built.recipe, own)


def _check(table: Table) -> None:
    if not all(isinstance(table[field], kind) for field, kind in (("name", str), ("hardware", dict))):
        raise ValueError("its name or hardware is of the wrong type")
    if "tree" in table:
        heuristic.check(table)
    elif not isinstance(table["content"], str) or not all(
        isinstance(w["choice"], str) for w in table["winners"].values()
    ):
        raise ValueError("a winner is of the wrong type")


def _read(path: str) -> Table | None:
    try:
        table: Table = json.loads(files.read(path))
        if table["format"] != FORMAT:
            console.warn_once(f"{path} has format {table['format']}, and is passed over. Upgrade op-builder to use it.")
            return None
        _check(table)
    except OSError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        fate = "is passed over"
        if path.startswith(cache.path()):
            with suppress(OSError):
                os.rename(path, aside := f"{path}.damaged-{os.urandom(4).hex()}")
                fate = f"was moved to {aside}"
        console.warn_once(f"the tuning table {path} is damaged ({type(error).__name__}: {error}), and {fate}.")
        return None
    return table


def read_all(builder: OpBuilder) -> dict[str, Table]:
    """By path. What was measured here comes before what was imported or shipped."""
    name, home = describe.name_of(builder), describe.home_of(builder)
    paths = sorted(files.children(cache.path("tuning", name)), key=lambda p: os.path.basename(p).startswith("imported"))
    paths += files.children(os.path.join(home, SHIPPED, name)) if home else []
    tables = {path: _read(path) for path in paths if path.endswith(".json")}
    backend = builder._accelerator().name
    return {path: table for path, table in tables.items() if table and table.get("backend") in (backend, None)}


def write(path: str, table: Mapping[str, Any]) -> None:
    files.write(path, json.dumps({"format": FORMAT, **table}, indent=1) + "\n")


def own_path(builder: OpBuilder, kind: str, *identity: object) -> str:
    return cache.path("tuning", describe.name_of(builder), f"{kind}-{files.key_of(*identity)}.json")


def add_winner(builder: OpBuilder, head: Table, bucket: str, result: Mapping[str, Any]) -> None:
    """`head` has the table's name, backend, content and hardware."""
    path = own_path(builder, "winners", head)
    try:
        files.cache_folder("tuning")
        with locks.held(files.key_of(path), "storing a winner"):
            table = _read(path)
            if table or not os.path.exists(path):  # else it could not be moved aside, or is a newer op-builder's
                write(path, {**head, "winners": {**(table or {}).get("winners", {}), bucket: result}})
    except OSError as error:
        console.warn_once(f"the winners of {head['name']} last only as long as this process: {cache.explained(error)}")
