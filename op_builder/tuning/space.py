"""What an author declares about a tuned op."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from op_builder.builders.base import OpBuilder
from op_builder.errors import OpBuilderError
from op_builder.tuning.features import Derived

if TYPE_CHECKING:
    import torch

Macros = Mapping[str, object]
MOST_VARIANTS = 4096


class Space(NamedTuple):
    op: str
    # Each variant's macros by its name, which is what logs and tables call a choice.
    choices: Mapping[str, Macros]
    default: str
    features: Callable[..., Mapping[str, object]]
    derived: Sequence[Derived]
    precondition: Callable[[Mapping[str, Any]], bool] | None
    reference: Callable[..., Any] | None
    tolerance: float | None
    examples: Callable[[torch.device], Iterable[Sequence[Any]]] | None
    automatic: bool


def _name(macros: Macros) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(macros.items()))


def choices_in(space: Mapping[str, Iterable[object]] | Iterable[Macros]) -> dict[str, Macros]:
    if isinstance(space, Mapping):
        columns = {key: [v] if isinstance(v, str) or not isinstance(v, Iterable) else v for key, v in space.items()}
        space = (dict(zip(columns, values, strict=True)) for values in itertools.product(*columns.values()))
    variants = list(itertools.islice(space, MOST_VARIANTS + 1))
    if not 0 < len(variants) <= MOST_VARIANTS or not all(isinstance(each, Mapping) and each for each in variants):
        raise OpBuilderError(
            f'a tuning space is {{"BLOCK": [64, 128], ...}} or a list of such dicts of single values, with 1 to '
            f"{MOST_VARIANTS} variants."
        )
    return {_name(macros): dict(macros) for macros in variants}


def default_in(choices: Mapping[str, Macros], default: Macros | None) -> str:
    name = next(iter(choices)) if default is None else _name(default)
    if name not in choices:
        raise OpBuilderError(f"the default {name} is not in the tuning space, which has {'; '.join(choices)}.")
    return name


def choice_of(builder: OpBuilder) -> str | None:
    """None for the author's own builder, which stands for the whole space."""
    return vars(builder).get("_choice")


def variant(builder: OpBuilder, choice: str, namespace: str | None = None) -> OpBuilder:
    made = copy.copy(builder)
    vars(made).update(_choice=choice, NAMESPACE=namespace or builder.NAMESPACE)
    return made
