"""`autotune`, and what a tuned builder does differently when it is loaded, explained or shipped."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from op_builder import options
from op_builder.accelerator import runtime
from op_builder.builders import describe
from op_builder.builders.base import OpBuilder
from op_builder.errors import OpBuilderError
from op_builder.loader import search
from op_builder.store.manifest import Manifest
from op_builder.store.request import Request
from op_builder.tuning import heuristic, tables
from op_builder.tuning.features import Derived
from op_builder.tuning.space import Macros, Space, choice_of, choices_in, default_in, variant

if TYPE_CHECKING:
    import torch

    from op_builder.binding.operator import Operator
    from op_builder.tuning.router import Router

Builder = TypeVar("Builder", bound=type[OpBuilder])


def device_of(builder: OpBuilder) -> torch.device | None:
    """A device that this builder's kernels can run on here."""
    torch, accelerator = runtime.torch(), builder._accelerator()
    found = (
        accelerator.device_types[0] if accelerator.is_available() else next(iter(accelerator.device_types[1:]), None)
    )
    return torch.empty(0, device=found).device if found else None


class Tuner:
    def __init__(self, space: Space) -> None:
        self.space = space

    def defines(self, builder: OpBuilder) -> Macros:
        return self.space.choices[choice_of(builder) or self.space.default]

    def router(self, builder: OpBuilder, operator: Operator, built: Manifest) -> Router | None:
        from op_builder.binding import schema
        from op_builder.tuning.router import Router

        names = [each.name for each in schema.parse(built.recipe["schemas"])]
        if self.space.op not in names:
            raise OpBuilderError(f"autotune names the op {self.space.op!r}, but the schemas have {', '.join(names)}.")
        if choice_of(builder) or operator.signature.name != self.space.op:
            return None
        return Router(self.space, builder, operator, tables.content_of(built))

    def explain(self, builder: OpBuilder) -> list[str]:
        from op_builder.tuning.router import DECISIONS, fits

        space, order = self.space, describe.order(builder)
        found = search.find(order, Request(order.describe(None)), {})[0]
        content = tables.content_of(found.entry.manifest) if found and found.entry else None
        stored = {path: table for path, table in tables.read_all(builder).items() if table["name"] == space.op}
        device = device_of(builder) if stored else None
        here = builder._accelerator().hardware(device) if device else {}
        lines = [f"{space.op} has {len(space.choices)} variants; its default is {space.default}"]
        for path, table in stored.items():
            source = heuristic.hardware_name(table["hardware"])
            if "tree" in table:
                lines.append(f"  heuristic {path}: {'applies' if fits(table, space, here) else f'is for {source}'}")
            elif table["hardware"] != here or table["content"] != content:
                lines.append(f"  winners {path}: are for {source if table['hardware'] != here else 'other sources'}")
            else:
                for bucket, winner in table["winners"].items():
                    lines.append(f"  stored winner for {bucket}: {winner['choice']}")
                    lines += [f"    dropped {choice}: {why}" for choice, why in winner.get("dropped", {}).items()]
        return lines + [f"  called with {k}, served by {v}" for k, v in DECISIONS.get(type(builder), {}).items()]

    def shipping(self, builder: OpBuilder, built: Sequence[Manifest]) -> tuple[list[OpBuilder], list[str]]:
        contents, paths = {tables.content_of(each) for each in built}, []
        used: set[str] = set()
        for path, table in tables.read_all(builder).items():
            if table["name"] == self.space.op and ("tree" in table or table["content"] in contents):
                paths.append(path)
                winners = (winner["choice"] for winner in table.get("winners", {}).values())
                used |= heuristic.choices(table["tree"]) if "tree" in table else set(winners)
        wanted = [
            each for each in self.space.choices if (options.autotune or each in used) and each != self.space.default
        ]
        return [variant(builder, choice) for choice in wanted], paths


def autotune(
    op: str,
    *,
    space: Mapping[str, Iterable[object]] | Iterable[Macros],
    features: Callable[..., Mapping[str, object]],
    default: Macros | None = None,
    derived: Sequence[Derived] = (),
    precondition: Callable[[Mapping[str, Any]], bool] | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    examples: Callable[[torch.device], Iterable[Sequence[Any]]] | None = None,
    automatic: bool = True,
) -> Callable[[Builder], Builder]:
    """Decorate a kernel op's builder, so that each call of `op` runs the best variant for its arguments.

    `space` gives each macro's values, or lists whole variants; the first is the default. `features` takes the op's
    arguments and names what matters about them. A variant must agree with `reference`, or else with the default.
    `derived` and `precondition` serve the learned heuristic, and `examples` are what `op-builder tune` measures.
    Unless `automatic`, a new shape is measured only under `options.autotune`.

    >>> @autotune("scale", space={"BLOCK": [128, 256, 512]}, features=lambda x, a: {"size": x.numel()})
    ... class Scale(op_builder.CUDAOpBuilder): ...
    """
    choices = choices_in(space)
    chosen = default_in(choices, default)
    tuner = Tuner(
        Space(op, choices, chosen, features, derived, precondition, reference, tolerance, examples, automatic)
    )

    def decorate(builder: Builder) -> Builder:
        if not (isinstance(builder, type) and issubclass(builder, OpBuilder)) or builder.schemas is OpBuilder.schemas:
            raise OpBuilderError(f"autotune decorates the builder class of a kernel op, and {builder!r} is not one.")
        builder._tuner = tuner
        return builder

    return decorate
