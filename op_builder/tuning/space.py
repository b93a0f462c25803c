"""What an author declares about a tuned op."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from op_builder.errors import OpBuilderError
from op_builder.spec import Macros
from op_builder.tuning.features import Derived

if TYPE_CHECKING:
    import torch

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
    for name in {name for macros in variants for name in macros}:
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise OpBuilderError(f"{name!r} in a tuning space is not the name of a macro.")
    if broken := [text for text in map(_name, variants) if not text.isprintable()]:
        raise OpBuilderError(f"{broken[0]!r} in a tuning space holds a line break or NUL, which no command can.")
    return {_name(macros): dict(macros) for macros in variants}


def default_in(choices: Mapping[str, Macros], default: Macros | None) -> str:
    name = next(iter(choices)) if default is None else _name(default)
    if name not in choices:
        raise OpBuilderError(f"the default {name} is not in the tuning space, which has {'; '.join(choices)}.")
    return name
