"""The remote cache: `URL/1/NAME/KEY/ENTRY.json` and `.bin`, on anything that fsspec can open."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from op_builder import console, files, options
from op_builder.store import cache, manifest
from op_builder.store.manifest import Entry, Manifest
from op_builder.store.request import Request

T = TypeVar("T")

_given_up: set[str] = set()


def _bounded(doing: str, request: Request, work: Callable[[Any, str], T]) -> T | None:
    """Run `work(filesystem, folder)`. The first failure or timeout ends this process's use of the remote."""
    url = options.remote_cache
    if not url or url in _given_up:
        return None
    shown = url.rpartition("@")[2]  # without a password
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            filesystem, root = fsspec.core.url_to_fs(url)
            outcome.set_result(
                work(filesystem, f"{root.rstrip('/')}/{manifest.FORMAT}/{request.plan.name}/{request.key}")
            )
        except Exception as error:  # each fsspec backend has errors of its own
            outcome.set_exception(error)

    import fsspec

    try:
        # Importing a client can take seconds, which are not the remote's fault.
        fsspec.get_filesystem_class(fsspec.core.split_protocol(url.rpartition("::")[2])[0])
        # A daemon thread, since a call that hangs must not keep the process from ending.
        threading.Thread(target=run, daemon=True).start()
        if wait([outcome], options.remote_timeout or None).done:
            return outcome.result()
        problem = f"no answer within {options.remote_timeout:g} s (remote_timeout)"
    except Exception as error:
        problem = str(error) or type(error).__name__
    _given_up.add(url)
    console.warn_once(f"{doing} the remote cache {shown} failed: {problem}. This process goes on without it.")
    return None


def fetch(request: Request, suits: Callable[[Manifest], bool]) -> Entry | None:
    def download(filesystem: Any, folder: str) -> tuple[list[str], tuple[Manifest, bytes] | None]:
        filesystem.invalidate_cache(folder)
        damaged = []
        try:
            records = [path for path in filesystem.ls(folder, detail=False) if path.endswith(".json")]
        except FileNotFoundError:
            records = []
        for path in sorted(records):
            stem = path.removesuffix(".json")
            try:
                described = manifest.decode(filesystem.cat_file(path), os.path.basename(stem))
                if suits(described):
                    library = filesystem.cat_file(stem + ".bin")
                    if files.sha256(library) == described.digest:
                        return [], (described, library)
                    damaged.append(stem)
            except (manifest.Damaged, FileNotFoundError):
                damaged.append(stem)
        return damaged, None

    damaged, found = _bounded("reading", request, download) or ([], None)
    if damaged:
        console.warn_once(f"the remote cache's entry {damaged[0]} is damaged, and was not used.")
    return cache.install(*found, request.key) if found else None


def push(request: Request, entry: Entry) -> None:
    def upload(filesystem: Any, folder: str) -> None:
        stem = f"{folder}/{os.path.basename(entry.folder)}"
        # An object store has no folders, and there `makedirs` would create a bucket.
        if "file" in filesystem.protocol or "sftp" in filesystem.protocol:
            filesystem.makedirs(folder, exist_ok=True)
        filesystem.put_file(entry.library, stem + ".bin")
        filesystem.pipe_file(stem + ".json", entry.manifest.encode())  # last: readers go by the manifest

    if options.remote_push:
        _bounded("writing to", request, upload)
