"""Fitting a shallow decision tree to a log, and judging it on shapes that it has not seen."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from op_builder.errors import OpBuilderError, Unavailable
from op_builder.tuning import features, heuristic
from op_builder.tuning.features import Context, Derived
from op_builder.tuning.log import Row

FEWEST_SHAPES = 8
_DEPTHS, _FOLDS = range(1, 8), 4
# The tree is fitted to each choice's log slowdown, capped here so that hopeless choices do not steer the splits.
_CAP = math.log(1.3)
# A leaf is unsure if its choice lost to the default by more than this on a shape that it was trained on.
_SAFE = 1.15
# The slowdown that a wrong or failing choice counts as in a report.
_FAILURE = 100.0


class Shape(NamedTuple):
    context: Context
    times: Mapping[str, float]

    def slowdown(self, choice: str) -> float:
        return min(self.times.get(choice, math.inf) / min(self.times.values()), _FAILURE)


def shapes_in(rows: Sequence[Row]) -> list[Shape]:
    """Each distinct context, with the median time of each choice. A choice that failed once has failed."""
    found: dict[tuple[Any, ...], dict[str, list[float]]] = {}
    for row in rows:
        found.setdefault(tuple(sorted(row.context.items())), {}).setdefault(row.choice, []).append(row.feedback)
    shapes = [
        Shape(dict(key), {choice: math.inf if math.inf in t else statistics.median(t) for choice, t in times.items()})
        for key, times in found.items()
    ]
    return [shape for shape in shapes if min(shape.times.values()) < math.inf]


def regret(shapes: Sequence[Shape], choose: Callable[[Context], str]) -> float:
    """How much slower than the best variant, as a geometric mean: 0.02 is 2%."""
    return statistics.geometric_mean(shape.slowdown(choose(shape.context)) for shape in shapes) - 1


def best_single(shapes: Sequence[Shape], choices: Sequence[str]) -> str:
    return min(choices, key=lambda choice: sum(math.log(shape.slowdown(choice)) for shape in shapes))


def _tree(shapes: Sequence[Shape], choices: Sequence[str], default: str, depth: int) -> dict[str, Any]:
    try:
        from sklearn.tree import DecisionTreeRegressor
    except ModuleNotFoundError:
        raise Unavailable("training needs scikit-learn. Install op-builder with its `tune` extra.") from None

    # A numerical feature is one column, and a categorical one is a column for each of its values.
    columns = sorted({(k, v if isinstance(v, str) else None) for s in shapes for k, v in s.context.items()}, key=str)
    table = [
        [s.context[name] if value is None else s.context[name] == value for name, value in columns] for s in shapes
    ]
    losses = [[min(math.log(shape.slowdown(choice)), _CAP) for choice in choices] for shape in shapes]
    model = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=2, random_state=0).fit(table, losses)
    fitted, leaves = model.tree_, model.apply(table)

    def node(index: int) -> dict[str, Any]:
        if fitted.children_left[index] < 0:
            own = [shape for shape, leaf in zip(shapes, leaves, strict=True) if leaf == index]
            choice = best_single(own, choices)
            is_safe = all(shape.slowdown(choice) <= min(_SAFE * shape.slowdown(default), _FAILURE - 1) for shape in own)
            return {"choice": choice if is_safe else None}
        low, high = node(fitted.children_left[index]), node(fitted.children_right[index])
        name, value = columns[fitted.feature[index]]
        if low == high:
            return low
        if value is None:
            return {"feature": name, "at_most": float(fitted.threshold[index]), "yes": low, "no": high}
        return {"feature": name, "is": value, "yes": high, "no": low}

    return node(0)


def _chooser(tree: Mapping[str, Any], default: str, limits: Mapping[str, Any]) -> Callable[[Context], str]:
    return lambda context: heuristic.predict({**limits, "tree": tree}, context) or default


def fit(logged: Sequence[Shape], default: str | None, derived: Sequence[Derived]) -> dict[str, Any]:
    """The fields of a heuristic. A seeded quarter of the shapes is held out of everything but its report."""
    if len(logged) < FEWEST_SHAPES:
        raise OpBuilderError(f"the log has {len(logged)} different shapes; training needs {FEWEST_SHAPES} or more.")
    choices = sorted({choice for shape in logged for choice in shape.times})
    shapes = sorted((shape._replace(context=features.extended(shape.context, derived)) for shape in logged), key=str)
    random.Random(0).shuffle(shapes)
    held_out, seen = shapes[: len(shapes) // 4], shapes[len(shapes) // 4 :]
    single = best_single(seen, choices)
    fallback = default or single
    values = {name: sorted({shape.context[name] for shape in seen}) for name in logged[0].context}
    limits = {
        "ranges": {name: [v[0], v[-1]] for name, v in values.items() if not isinstance(v[0], str)},
        "categories": {name: v for name, v in values.items() if isinstance(v[0], str)},
    }

    def cross_validated(depth: int) -> float:
        rests = ([s for i, s in enumerate(seen) if i % _FOLDS != fold] for fold in range(_FOLDS))
        trees = (_tree(rest, choices, fallback, depth) for rest in rests)
        return sum(regret(seen[fold::_FOLDS], _chooser(tree, fallback, limits)) for fold, tree in enumerate(trees))

    tree = _tree(seen, choices, fallback, min(_DEPTHS, key=cross_validated))
    choose = _chooser(tree, fallback, limits)
    report = {
        "trained_on": len(seen),
        "held_out": len(held_out),
        "regret": regret(held_out, choose),
        "worst_regret": max(shape.slowdown(choose(shape.context)) for shape in held_out) - 1,
        "best_single": single,
        "best_single_regret": regret(held_out, lambda _: single),
        "default_regret": regret(held_out, lambda _: fallback),
    }
    rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in report.items()}
    return {"choices": choices, "report": rounded, **limits, "tree": tree}
