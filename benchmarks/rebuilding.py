"""The daily loop with ATen ops, and DeepSpeed's CPU Adam through its builder and through ours."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import EXAMPLES, Result, environment, in_new_process, medians, scratch
from benchmarks.loading import edit, load_seconds


def load_cpu_adam(through: str) -> float:
    """Importing DeepSpeed takes seconds, which are not counted against its builder."""
    if through == "deepspeed":
        from deepspeed.ops.op_builder import CPUAdamBuilder

        started = time.perf_counter()
        CPUAdamBuilder().load()
        return time.perf_counter() - started

    from importlib.util import find_spec

    started = time.perf_counter()
    from op_builder import deepspeed

    class Moved(deepspeed.CPUOpBuilder):
        NAME, ROOT = "cpu_adam", Path(find_spec("deepspeed").origin).parent / "ops"

        def sources(self) -> list[str]:
            return ["csrc/adam/cpu_adam.cpp", "csrc/adam/cpu_adam_impl.cpp"]

        def include_paths(self) -> list[str]:
            return ["csrc/includes"]

    Moved().load()
    return time.perf_counter() - started


def run(device: str, quick: bool) -> Iterator[Result]:
    if device != "cpu":
        return
    with scratch() as top:
        root, names = Path(shutil.copytree(EXAMPLES / "aten_op", top / "op")), iter(range(100))

        def load(loader: str, folder: Path = root, name: str = "aten_axpy") -> float:
            return load_seconds(top / loader, loader, "cpu", folder, name)

        def edited(loader: str) -> float:
            edit(root / "axpy.cpp")
            return load(loader)

        load("aten")
        first_edit = edited("aten")
        took = medians(1 if quick else 3, ours=partial(edited, "aten"), peer=partial(edited, "cpp_extension"))
        yield Result("ATen op, first edit (makes the header)", first_edit, took["peer"], "s", "cpp_extension")
        yield Result("ATen op, later edits", took["ours"], took["peer"], "s", "cpp_extension", 1.8)
        # Each of torch's rebuilds above was a whole build, which is what a new op, or a touched file, costs it.
        fresh = medians(1 if quick else 3, ours=lambda: load("aten", name=f"new_{next(names)}"))["ours"]
        yield Result("a new ATen op, with the header", fresh, took["peer"], "s", "cpp_extension", 1.8)
        load("aten")
        clone = Path(shutil.copytree(root, top / "clone", copy_function=shutil.copy))
        yield Result("ATen op, touched and in another folder", load("aten", clone), took["peer"], "s", "cpp_extension")

        env = environment(top / "adam", DS_ACCELERATOR="cpu")
        loads = {name: partial(in_new_process, load_cpu_adam, name, env=env) for name in ("ours", "deepspeed")}
        medians(1, **loads)
        warm = medians(5, **loads)
        yield Result("DeepSpeed's CPU Adam, warm", 1000 * warm["ours"], 1000 * warm["deepspeed"], "ms", "DeepSpeed", 50)
