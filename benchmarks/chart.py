"""Draws the results that `python -m benchmarks --json FILE` saved: `python -m benchmarks.chart OUT.svg FILE...`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import Result

# Floors and limits are not rivals.
_NOT_PEERS = ("the limit", "the best variant", "10 entries", "100 files", "our warm load")


def main(output: str, *saved: str) -> None:
    runs: dict[str, list[Result]] = {}
    for path in saved:
        run = json.loads(Path(path).read_text())
        results = (Result(*row) for row in run["results"])
        runs.setdefault(run["machine"], []).extend(each for each in results if each.peer_name not in _NOT_PEERS)
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9, 1 + 0.2 * sum(map(len, runs.values()))), layout="constrained")
    panels = figure.subplots(len(runs), squeeze=False, sharex=True, height_ratios=list(map(len, runs.values())))[:, 0]
    for axes, (machine, results) in zip(panels, runs.items(), strict=True):
        labels = [f"{each.what} / {each.peer_name.replace('`', '')}" for each in results]
        colours = ["tab:blue" if each.ratio >= 1 else "tab:orange" for each in results]
        bars = axes.barh(labels, [each.ratio - 1 for each in results], left=1, color=colours)
        axes.bar_label(
            bars, [f"{each.ratio:,.{2 if each.ratio < 10 else 0}f}×" for each in results], fontsize=7, padding=2
        )
        axes.set(xscale="log", xlim=(0.004, 10_000), ylim=(len(results) - 0.3, -0.7))
        axes.set_title(machine, fontsize=9)
        axes.tick_params(labelsize=7)
    panels[-1].set_xlabel("the other's time / op-builder's: right of 1 is a win", fontsize=8)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
