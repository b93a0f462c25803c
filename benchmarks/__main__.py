from __future__ import annotations

import argparse
import faulthandler
import importlib
import json
import os
import platform
import traceback
from pathlib import Path

import torch

from benchmarks.harness import Result, environment, scratch
from op_builder.accelerator import cpu

# A suite is a module here that has a generator `run(device, quick)` of results.
SUITES = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef run(device" in path.read_text())
_MOST_SECONDS_OF_A_SUITE = 3600


def _run(suite: str, arguments: argparse.Namespace, machine: str) -> None:
    """Each row is printed and saved as it comes, so a run that is cut short loses nothing."""
    faulthandler.dump_traceback_later(_MOST_SECONDS_OF_A_SUITE, exit=True)
    results: list[Result] = []
    for result in importlib.import_module(f"benchmarks.{suite}").run(arguments.device, arguments.quick):
        print(result.row(), flush=True)
        results.append(result)
        saved = {"machine": machine, "results": [each._asdict() for each in results]}
        (arguments.output / f"{suite}-{arguments.device}.json").write_text(json.dumps(saved, indent=1))


def main() -> int:
    parser = argparse.ArgumentParser(description="Prints a Markdown table of op-builder beside its peers.")
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default, all")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="run each half-minute build once, not three times")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="gets a JSON file for each suite")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    arguments.output.mkdir(parents=True, exist_ok=True)

    with scratch() as cache:
        os.environ.update(environment(cache))
        host = f"{len(os.sched_getaffinity(0))} cores of {cpu.description()['brand']}"
        machine = f"{torch.cuda.get_device_name()}, {host}" if arguments.device == "cuda" else host
        machine += f"; torch {torch.__version__}, Python {platform.python_version()}"
        print(f"{machine}\n\n| what | op-builder | against | theirs | ratio | target |\n|---|--:|---|--:|--:|---|")
        failed = False
        for suite in arguments.suites or SUITES:
            try:
                _run(suite, arguments, machine)
            except Exception:
                traceback.print_exc()
                failed = True
    return int(failed)


raise SystemExit(main())
