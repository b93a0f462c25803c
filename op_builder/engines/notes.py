"""What each engine starts a build with: a workspace, and a log in the cache's notes, which outlive the build."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from op_builder import console, files
from op_builder.engines.snapshot import Edited
from op_builder.store import cache
from op_builder.store.request import Request


def folder(request: Request) -> str:
    return cache.path("notes", request.plan.name, request.key)


@contextmanager
def building(request: Request) -> Iterator[tuple[str, str]]:
    """Gives the paths of the workspace and of the log."""
    plan = request.plan
    with cache.workspace() as workspace:
        notes = folder(request)
        files.write(log := os.path.join(notes, "build.log"), "")
        unseen = " (no device is visible)" if plan.target_origin == "default" and not request.machine.devices else ""
        console.say(f"building {plan.name!r} for {plan.backend} {' '.join(plan.targets)}{unseen}")
        try:
            yield workspace, log
        except FileNotFoundError as error:
            if os.path.isdir(workspace) and os.path.isdir(notes):
                raise
            raise Edited(error.filename) from None  # the cache was cleared under this build
        finally:
            cache.note_growth(cache.size_of(notes))
