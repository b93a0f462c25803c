"""From an order to a binary on disk, and to a library in this process."""

from __future__ import annotations

import os
from collections.abc import Mapping

from op_builder import console
from op_builder.errors import Unavailable
from op_builder.loader import process, search
from op_builder.loader.process import Library
from op_builder.loader.search import Order, Verdict
from op_builder.plan import Plan
from op_builder.store.manifest import Entry
from op_builder.store.request import Request


def _verdict(order: Order, plan: Plan, failed: Mapping[str, str]) -> tuple[Verdict, Entry]:
    request = Request(plan)
    found, refused = search.find(order, request, failed)
    if not found:
        from op_builder.loader import miss

        found = miss.obtain(order, request, refused, failed)
    assert found.entry
    if "dump_ir" in plan.modes:
        console.say(f"the intermediate files of {plan.name!r} are in {found.folder}/ir")
    return found, found.entry


def entry(order: Order) -> Entry:
    return _verdict(order, order.describe(None), {})[1]


def library(order: Order, plan: Plan, shares_symbols: bool) -> Library:
    failed: dict[str, str] = {}
    while True:
        found, chosen = _verdict(order, plan, failed)
        is_shipped = found.origin in (search.PREBUILT, search.BUNDLE)
        try:
            return process.open_library(chosen, plan, is_shipped, shares_symbols)
        except process.NotOpened as error:
            if is_shipped:
                failed[chosen.manifest.digest] = f"does not load: {error}"
            elif os.path.exists(chosen.library):  # else it was pruned a moment ago, and is built again
                raise Unavailable(f"{plan.name!r} was built, but does not load: {error}{error.advice}") from None
