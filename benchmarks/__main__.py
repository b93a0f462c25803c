from __future__ import annotations

import argparse
import importlib
import json
import os
import platform
from pathlib import Path

import torch

from benchmarks.harness import environment, scratch
from op_builder.accelerator import cpu

SUITES = ("loading", "rebuilding", "bitmask", "adam", "rms_norm", "cluster")


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints a Markdown table of op-builder beside its peers.")
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default, all")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="run each half-minute build once, not three times")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results, for benchmarks.chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")

    with scratch() as cache:
        os.environ.update(environment(cache))
        host = f"{len(os.sched_getaffinity(0))} cores of {cpu.description()['brand']}"
        machine = f"{torch.cuda.get_device_name()}, {host}" if arguments.device == "cuda" else host
        print(f"{machine}; torch {torch.__version__}, Python {platform.python_version()}\n")
        print("| what | op-builder | against | theirs | ratio | target |\n|---|--:|---|--:|--:|---|", flush=True)
        results = []
        for suite in arguments.suites or SUITES:
            for result in importlib.import_module(f"benchmarks.{suite}").run(arguments.device, arguments.quick):
                print(result.row(), flush=True)
                results.append(result)
                if arguments.json:
                    arguments.json.write_text(json.dumps({"machine": machine, "results": results}))


main()
