"""Building ops for other machines: every variant that goes in a wheel or a bundle."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from op_builder.accelerator import cpu, targets
from op_builder.builders import describe, parallel
from op_builder.builders.base import OpBuilder
from op_builder.engines.includes import Dependencies
from op_builder.errors import OpBuilderError
from op_builder.loader import resolve
from op_builder.loader.search import Order
from op_builder.plan import GENERATED, OURS
from op_builder.store.manifest import Entry
from op_builder.store.request import Request


class Shipment(NamedTuple):
    builder: OpBuilder
    entries: list[Entry]
    # Paths of tuning tables and heuristics.
    tables: list[str]


def orders(builder: OpBuilder) -> list[Order]:
    """One for each binary."""
    binaries, origin = targets.for_shipping(builder._accelerator(), describe.authors_targets(builder))
    return [describe.order(builder, (each, origin))._replace(takes_shipped=False, to_run=False) for each in binaries]


def source_files(builder: OpBuilder) -> list[str]:
    """Its sources and the headers that they include. This needs neither torch nor a compiler."""
    paths: set[str] = set()
    for plan in (order.describe(None) for order in orders(builder)):
        dependencies = Dependencies(Request(plan), (), {})
        found = {ref for source in plan.sources for ref, digest in dependencies.reach(source).items() if digest}
        paths |= {plan.path(ref) for ref in found if not ref.startswith((OURS, GENERATED))}
    return sorted(paths)


def _portable(order: Order) -> Entry:
    plan = order.describe(None)
    if cpu.is_native([*plan.cxx_flags, *plan.device_flags, *(w for ws in plan.environment.values() for w in ws)]):
        raise OpBuilderError(
            f"{plan.name!r} is built with -march=native (in its flags, or in CFLAGS or CXXFLAGS), which ties it to "
            'this CPU. Drop the flag, and have default_targets() return ["baseline", "avx2", "avx512"].'
        )
    return resolve.entry(order)


def _build_each(groups: Sequence[Sequence[OpBuilder]]) -> list[list[Entry]]:
    tasks = [(index, order) for index, group in enumerate(groups) for builder in group for order in orders(builder)]
    done = parallel.run_all("building", [partial(_portable, order) for _, order in tasks])
    built: list[list[Entry]] = [[] for _ in groups]
    for (index, _), future in zip(tasks, done, strict=True):
        built[index].append(future.result())
    return built


def with_dependencies(builders: Iterable[OpBuilder]) -> list[OpBuilder]:
    found: dict[tuple[str, str], OpBuilder] = {}
    pending = list(builders)
    for builder in pending:
        if (key := (describe.title(builder), repr((builder.name, builder._parameters())))) not in found:
            found[key] = builder
            pending += builder.depends()
    return list(found.values())


def build(builders: Sequence[OpBuilder]) -> list[Shipment]:
    """Tuned variants come second, since which tables apply follows from the default's manifest."""
    own = _build_each([[builder] for builder in builders])
    tuned = [
        builder._tuner.shipping(builder, [entry.manifest for entry in entries]) if builder._tuner else ([], [])
        for builder, entries in zip(builders, own, strict=True)
    ]
    more = _build_each([variants for variants, _ in tuned])
    return [Shipment(b, [*first, *rest], t) for b, first, rest, (_, t) in zip(builders, own, more, tuned, strict=True)]
