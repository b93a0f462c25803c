"""`op-builder tune`."""

from __future__ import annotations

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from op_builder.cli import shared
from op_builder.errors import Unavailable

if TYPE_CHECKING:
    from op_builder.tuning.learn import Shape


def _plot(path: str, title: str, shapes: Sequence[Shape], choices: Sequence[str]) -> None:
    """Each variant's slowdown on each shape."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise Unavailable("a plot needs matplotlib. Install op-builder with its `tune` extra.") from None

    # Ordered by the last features first, which keeps shapes of one width or dtype together.
    shapes = sorted(shapes, key=lambda shape: [shape.context[name] for name in sorted(shape.context, reverse=True)])
    figure = Figure(figsize=(12, 3 + 0.22 * len(choices)), layout="constrained")
    axes = figure.subplots()
    slowdowns = [[shape.slowdown(choice) for shape in shapes] for choice in choices]
    image = axes.imshow(slowdowns, aspect="auto", cmap="viridis_r", vmin=1, vmax=1.5, interpolation="nearest")
    axes.plot([choices.index(min(shape.times, key=shape.times.__getitem__)) for shape in shapes], "r.", markersize=3)
    ticks = range(0, len(shapes), math.ceil(len(shapes) / 24))
    labels = [" ".join(f"{name}={value}" for name, value in shapes[at].context.items()) for at in ticks]
    axes.set_xticks(ticks, labels, rotation=45, ha="right", fontsize=7, parse_math=False)
    axes.set_yticks(range(len(choices)), choices, fontsize=8, parse_math=False)
    axes.set_title(f"{title}; a dot marks each shape's winner", parse_math=False)
    figure.colorbar(image, label="time / best time", extend="max")
    figure.savefig(path)


def tune(arguments: argparse.Namespace) -> None:
    """Measure a tuned op's variants on its examples, train a heuristic, and report on shapes that were held out."""
    from op_builder.tuning import heuristic, learn, log, workflow

    builder = shared.builder_named(arguments.builder)
    space = workflow.space_of(builder)
    path = arguments.log or f"{space.op}.csv"
    if not arguments.no_collect:
        workflow.collect(builder, path)
    learned = workflow.train(builder, path, output=arguments.output)
    shapes, choices, report = learn.shapes_in(log.read(path).rows), list(space.choices), learned["report"]
    wins = Counter(min(shape.times, key=shape.times.__getitem__) for shape in shapes)
    variants = [
        {
            "choice": choice,
            "wins": wins[choice],
            "dropped": sum(shape.times.get(choice) == math.inf for shape in shapes),
            "regret": learn.regret(shapes, lambda _, choice=choice: choice),  # type: ignore[misc]
        }
        for choice in choices
    ]
    title = f"{space.op} on {heuristic.hardware_name(learned['hardware'])}"
    if arguments.plot:
        _plot(arguments.plot, title, shapes, choices)
    rows = [(each["choice"], each["wins"], each["dropped"], f"{each['regret']:.1%}") for each in variants]
    lines = [
        title,
        shared.table(("variant", "wins", "dropped", "slower than the best"), rows),
        f"On {report['held_out']} held-out shapes, the heuristic is {report['regret']:.1%} slower than the best "
        f"(at worst {report['worst_regret']:.1%}).",
        f"The best single variant, {report['best_single']}, is {report['best_single_regret']:.1%} slower, and "
        f"the default {report['default_regret']:.1%}.",
        f"The log is {path}. The heuristic is in {arguments.output or 'the cache'}.",
    ]
    shared.show(arguments, {"log": path, "variants": variants, **report}, "\n".join(lines))


def add_to(commands: Any) -> None:
    parser = shared.command(commands, "tune", tune)
    parser.add_argument("builder", metavar="BUILDER", help=shared.BUILDER_HELP)
    parser.add_argument("--log", metavar="FILE", help="the log to append to and train on; by default, OP.csv")
    parser.add_argument("--no-collect", action="store_true", help="train on the log as it is, which needs no GPU")
    parser.add_argument("--output", metavar="FILE", help="where to save the heuristic; by default, in the cache")
    parser.add_argument("--plot", metavar="FILE", help="draw the variants over the shapes, as PNG, SVG or PDF")
