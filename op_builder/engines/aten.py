"""Building an ATen op: on light headers if they are asked for and serve, and otherwise on torch's own."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import partial

from op_builder import console, files
from op_builder.accelerator import runtime
from op_builder.engines import build, includes
from op_builder.engines.light_build import LightBuild, Unfit
from op_builder.engines.snapshot import Edited, Snapshot, Stamps
from op_builder.light import fitness, headers, names
from op_builder.store import cache
from op_builder.store.manifest import Entry
from op_builder.store.request import Request

_SLOW_SECONDS = 10


def _suggest(request: Request) -> None:
    """Says once for each cache that the option is there."""
    marker = cache.path("probes", "light-headers-suggested")
    if os.path.exists(marker) or fitness.objection_to_plan(request.plan):
        return
    snapshot = Snapshot(request, {})
    refs = [ref for ref, digest in includes.own_files(request).items() if digest]
    named = names.scan(snapshot.text(ref).decode(errors="replace") for ref in refs)
    if "PYBIND11_MODULE" not in named.used:
        return
    if not fitness.probably_missing(named, headers.generate(named, runtime.torch_folder("include"))):
        console.say(f"{request.plan.name!r} would probably build several times faster with OP_BUILDER_LIGHT_HEADERS=1")
        files.write(marker, "")


def run(request: Request, stamps: Stamps) -> Entry:
    plan, started = request.plan, time.monotonic()
    if not plan.light_headers:
        entry = build.run(request, stamps)
        if time.monotonic() - started > _SLOW_SECONDS:
            with suppress(OSError, Edited):
                _suggest(request)
        return entry
    try:
        if reason := fitness.objection_to_plan(plan):
            raise Unfit(reason)
        return build.run(request, stamps, LightBuild)
    except Unfit as unfit:
        facts = unfit.facts
    console.say(f"light headers do not serve {plan.name!r}, since {facts['reason']}")
    return build.run(request, stamps, partial(build.Build, optional={"light_headers": facts}))
